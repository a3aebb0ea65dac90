"""The built-in values of `agent.kind`, and the keys that only some of them read. A spec is checked without torch."""

from collections.abc import Callable
from typing import NamedTuple

from dqn_core.own_code.references import resolve


class Kind(NamedTuple):
    reference: str
    discrete: bool
    """Whether its actions are discrete, or else a Box."""
    target: str
    """Its default `agent.target.kind`."""
    keys: tuple[str, ...]
    """The keys that it reads and that some other kind does not."""


_OF_DDPG = ("actor_optimizer", "agent.noise", "agent.behavior_cloning")
_OF_DQN = (
    "agent.conservative",
    "agent.double",
    "agent.munchausen",
    "agent.epsilon",
    "network.dueling",
    "network.noisy",
)

KINDS = {
    "dqn": Kind("dqn_core.algorithms.dqn:DQN", True, "hard", _OF_DQN),
    "ddpg": Kind("dqn_core.algorithms.ddpg:DDPG", False, "soft", _OF_DDPG),
    "td3": Kind("dqn_core.algorithms.td3:TD3", False, "soft", (*_OF_DDPG, "agent.td3")),
    "sac": Kind("dqn_core.algorithms.sac:SAC", False, "soft", ("actor_optimizer", "agent.sac")),
}
_BY_REFERENCE = {kind.reference: kind for kind in KINDS.values()}


def built_in_kind(name: str) -> Kind | None:
    """The kind of that name, or the one that a user's `module:Class` descends from, which imports the module."""
    if name in KINDS:
        return KINDS[name]
    bases = (f"{base.__module__}:{base.__name__}" for base in getattr(resolve(name, "agent.kind"), "__mro__", ()))
    return next((_BY_REFERENCE[base] for base in bases if base in _BY_REFERENCE), None)


def names_of(test: Callable[[Kind], bool]) -> str:
    """The kinds that pass, such as `ddpg, td3 or sac`."""
    *others, last = (name for name, kind in KINDS.items() if test(kind))
    return f"{', '.join(others)} or {last}" if others else last


def readers_of(key: str) -> str:
    return names_of(lambda kind: key in kind.keys)
