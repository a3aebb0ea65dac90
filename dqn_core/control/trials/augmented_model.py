"""A plant as LQR sees it: linearised, with its delays as further states, and each signal as a row of numbers."""

import numpy as np

from dqn_core.control.plants.env import PlantEnv


class AugmentedModel:
    """A linear model whose rows and matrices multiply `[state, action, 1]`, so that constants need no care.

    The state is the plant's, then each input's earlier actions, then each delayed output's earlier values.
    """

    def __init__(self, env: PlantEnv) -> None:
        a, b, c, d = env.linearize()
        states, inputs = b.shape
        point = env.operating_point()
        state_names, named = [*env.state_names, *env.delay_states], len(env.state_names)
        x0, u0 = (np.array([point[name] for name in names]) for names in (state_names, env.input_names))
        x1, y0 = env.response_at_operating_point()
        x1 = np.concatenate([x1, x0[named:]])

        lengths = [states, *(delay + 1 for delay in env.input_delays), *env.output_delays]
        self.size = sum(lengths)
        x, *histories, u, one = np.split(np.eye(self.size + inputs + 1), np.cumsum([*lengths, inputs]))
        actions, readings = histories[:inputs], histories[inputs:]
        action_lines = [np.vstack(pair) for pair in zip(u, actions, strict=True)]  # newest first, as below
        applied, last_applied = (np.array([line[age] for line in action_lines]) for age in (-2, -1))
        y = c @ x + d @ last_applied + np.outer(y0 - c @ x0 - d @ u0, one)
        output_lines = [np.vstack(pair) for pair in zip(y, readings, strict=True)]
        next_x = a @ x + b @ applied + np.outer(x1 - a @ x0 - b @ u0, one)

        self.transition = np.vstack([next_x, *(line[:-1] for line in (*action_lines, *output_lines))])
        """The matrix that gives the next state."""
        self.measurement = np.array([line[-1] for line in output_lines])
        """The matrix that gives the sensors' readings, without their noise."""
        self.input_effect = x[:, : self.size].T @ b
        """How a disturbance that adds to the inputs moves the state."""
        self.signals = dict(zip([*env.state_names, *env.output_names], [*x[:named], *y], strict=True))
        for name, line in zip(env.input_names, action_lines, strict=True):
            self.signals |= {name: line[0], f"{name}_change": line[0] - line[1]}
        lines = [*actions, *output_lines]
        initial = env.initial_point()
        self._initial = np.array([initial[name] for name in state_names]) @ x[:, : self.size]
        self._at_rest = np.vstack(lines)
        self._line_lengths = list(map(len, lines))

    def state_at_rest(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The state that explains an episode's first readings, and is nearest to the plant's nominal initial one.
        Each episode is a row."""
        rows, values = self._at_rest[:, : self.size], np.hstack([inputs, outputs]).repeat(self._line_lengths, 1)
        unexplained = values - self._at_rest[:, -1] - rows @ self._initial
        return np.asarray(self._initial + np.linalg.lstsq(rows, unexplained.T)[0].T)
