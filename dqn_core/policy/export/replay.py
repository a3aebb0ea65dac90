"""The readings and actions with which a test program checks a port of the controller.

A replay is an open loop, in which a controller that feeds back its own actions may amplify rounding. So copies with
slightly disturbed weights play along, and where one departs, the replay starts the controller anew. A right port then
passes, with a tolerance that a wrong one does not meet.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dqn_core.networks.tensors import weights_of
from dqn_core.policy.export.release import TrialEpisode
from dqn_core.policy.policy import Policy

MAX_SAMPLES = 5000
"""The most samples that a test program holds, so that it fits the flash of a small target."""

_DISTURBANCE = 1e-6  # of each weight: some times what a float's arithmetic rounds away
_TOLERANCE = 2e-4  # of an input's largest value, or of its range if that is less
_LEAST_USE = 0.05  # of an input's range, with which the rounding of a squashed action grows


class Replay(NamedTuple):
    measured: np.ndarray
    actions: np.ndarray
    starts: dict[int, np.ndarray]
    """Where the actuators stand, by each sample before which the controller is reset."""
    tolerances: np.ndarray


def replay_of(policy: Policy, episode: TrialEpisode) -> Replay:
    readings, inputs = episode.measured.astype(np.float32), episode.inputs.astype(np.float32)
    controllers = [each.controller() for each in (policy, *_disturbed(policy))]
    assert controllers[0].conditioning
    low, high = np.array([(limits.min, limits.max) for limits in controllers[0].conditioning.inputs]).T
    ceiling = _TOLERANCE * (high - low) + _DISTURBANCE * np.maximum(abs(low), abs(high))
    kept, actions, starts = list[np.ndarray](), list[np.ndarray](), dict[int, np.ndarray]()
    tolerances, is_fresh = _TOLERANCE * _LEAST_USE * (high - low), True
    for measured in readings:
        for starts_anew in (True,) if is_fresh else (False, True):
            for controller in controllers if starts_anew else ():
                controller.reset(inputs=inputs)
            action, *others = (controller.step(measured) for controller in controllers)
            tolerances = np.maximum(tolerances, np.minimum(_TOLERANCE * abs(action), ceiling))
            if not (is_fresh := bool((abs(others - action) > tolerances / 2).any())):
                starts |= {len(kept): inputs} if starts_anew else {}
                kept.append(measured)
                actions.append(inputs := action.astype(np.float32))
                break
    return Replay(np.array(kept), np.array(actions), starts, tolerances)


def _disturbed(policy: Policy) -> Iterator[Policy]:
    """Copies in pairs whose weights are moved opposite ways, so that one of each crosses a limit that is near."""
    rng, weights = np.random.default_rng(0), weights_of(policy.network)
    for _ in range(2):
        trained = (name for name, _ in policy.network.named_parameters() if name in weights)
        changes = {name: _DISTURBANCE * weights[name] * rng.choice([-1, 1], weights[name].shape) for name in trained}
        for sign in (1, -1):
            moved = {name: (weights[name] + sign * change).astype(np.float32) for name, change in changes.items()}
            yield Policy(policy.spec, policy.spaces, weights | moved)
