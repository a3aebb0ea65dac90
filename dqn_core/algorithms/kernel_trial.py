"""Finding out, before the first step, whether an algorithm's updates will run on native kernels."""

from dataclasses import replace

import numpy as np

from dqn_core.algorithms.base import BaseAlgorithm
from dqn_core.algorithms.build import algorithm_class, build_network, is_built_in, make_setup
from dqn_core.algorithms.random_data import in_trial, random_transitions, with_trial_batches
from dqn_core.algorithms.user import UserAlgorithm
from dqn_core.capture.native.jit import may_execute
from dqn_core.envs.spaces import Spaces
from dqn_core.spec.model import Spec

_UPDATES = 2  # TD3 and its kin take turns between two programs
_LATE_ROUND = 10**7  # a class may wait before it learns


def can_run_natively(spec: Spec, spaces: Spaces, *, was_native: bool = False) -> bool:
    """Whether this process may run compiled code, and every operation of the updates has a native kernel.

    The second is taken for granted if the run `was_native` before. A notice gives the cause of a no.
    """
    if not was_native and spec.network.conv == "impala":  # its pooling has no kernel, and a trial would take long
        return False
    if not may_execute():
        return False
    is_known = was_native or (is_built_in(spec) and not spaces.masked)  # the tests have made this trial
    return is_known or _updates_compile(spec, spaces)


def _updates_compile(spec: Spec, spaces: Spaces) -> bool:
    """Make a few updates on random transitions. The run reuses the code that they compile."""
    spec = with_trial_batches(spec)
    setup, network = replace(make_setup(spec, spaces), kernels="native"), build_network(spec, spaces)
    step = spec.round_steps * _LATE_ROUND
    with in_trial(spec.agent.kind):
        algorithm = UserAlgorithm(algorithm_class(spec), network, setup, is_trial=True)
        if not isinstance(algorithm.wrapped, BaseAlgorithm):
            return False
        algorithm.begin_round(step)
        transitions = algorithm.prepare(random_transitions(setup, network, _UPDATES, np.random.default_rng(0)))
        captured = algorithm.wrapped.captured_functions
        of_prepare = {each: set(each.programs) for each in captured}
        for batch in transitions.split(spec.train.batch_size):
            algorithm.update(batch, step)
    of_updates = [each for each in captured if set(each.programs) != of_prepare.get(each, set())]
    return bool(of_updates) and not any(each.fell_back for each in of_updates)
