"""A simulator that only a policy with a memory can solve."""

import gymnasium as gym
import numpy as np

CUE = f"{__name__}:Cue-v0"


class Cue(gym.Env):
    """The first observation shows a sign, and the last step pays 1 for repeating it. Half of the episodes are cut by a
    time limit. With `masked`, a third action is legal at every other step."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, lengths=(3, 9), continuous=False, masked=False, side=None, render_mode=None):
        self.lengths, self.continuous, self.side, self.render_mode = lengths, continuous, side, render_mode
        self.action_space = gym.spaces.Box(-2, 4, (1,)) if continuous else gym.spaces.Discrete(2 + masked, start=1)
        self.observation_space = gym.spaces.Box(0, 255, (side, side), np.uint8) if side else gym.spaces.Box(-1, 1, (2,))
        if masked:
            self.action_masks = lambda: np.array([1, 1, self.left % 2], bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.left = self.np_random.choice([-1, 1]), self.np_random.integers(*self.lengths)
        return self._seen(self.sign), {}

    def step(self, action):
        self.left -= 1
        guess = np.sign(action[0] - 1) if self.continuous else 2 * action - 3
        is_cut = not self.left and self.np_random.random() < 0.5
        return self._seen(0), float(not self.left and guess == self.sign), not (self.left or is_cut), is_cut, {}

    def render(self):
        return np.full((8, 8, 3), self.left, np.uint8)

    def _seen(self, sign):
        if self.side:
            return np.full(self.observation_space.shape, 128 + 100 * sign, np.uint8)
        return np.array([sign, self.np_random.uniform(-1, 1)], np.float32)


gym.register("Cue-v0", Cue)
