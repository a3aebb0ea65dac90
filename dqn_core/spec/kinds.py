"""The table of built-in algorithms. It is apart from their code, so that a spec is checked without torch."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from dqn_core.own_code.references import resolve


class Kind(NamedTuple):
    """What a spec must know of an algorithm. Its class names this row as `agent_kind`, for subclasses and copies."""

    reference: str
    actions: tuple[Literal["discrete", "box"], ...]
    """The action spaces that it takes."""
    keys: tuple[str, ...]
    """The keys that it reads and that some other kind does not."""
    defaults: tuple[str, ...] = ()
    """Its files in `spec/defaults`, most basic first. They fill what a new spec leaves unset."""
    on_policy: bool = False
    """Whether it learns from the round just collected, and from nothing older."""
    simulates: bool = False
    """Whether its experience plays a plant by itself, so that a run has no environments and stores no steps."""


_OF_ACTOR_CRITICS = ("controller", "actor_optimizer", "agent.critics", "network.critic_hidden")
_OF_DDPG = (*_OF_ACTOR_CRITICS, "agent.noise", "agent.behavior_cloning")
_OF_DQN = (
    "agent.conservative",
    "agent.double",
    "agent.munchausen",
    "agent.epsilon",
    "network.dueling",
    "network.noisy",
)
_OF_PPO = ("controller", "agent.ppo", "network.critic_hidden")
_OF_BPTT = ("controller", "agent.behavior_cloning")
_OF_SAC = (*_OF_ACTOR_CRITICS, "agent.sac", "agent.behavior_cloning")


def _off_policy_files(*own: str) -> tuple[str, ...]:
    return ("scaling", "off-policy", "images", *own, "recurrent", "hindsight", "offline", "controller")


KINDS = {
    "dqn": Kind("dqn_core.algorithms.dqn:DQN", ("discrete",), _OF_DQN, _off_policy_files("dqn")),
    "ddpg": Kind("dqn_core.algorithms.ddpg:DDPG", ("box",), _OF_DDPG, _off_policy_files("actor-critic", "ddpg")),
    "td3": Kind(
        "dqn_core.algorithms.td3:TD3",
        ("box",),
        (*_OF_DDPG, "agent.td3"),
        _off_policy_files("actor-critic", "ddpg", "td3"),
    ),
    "sac": Kind("dqn_core.algorithms.sac:SAC", ("box",), _OF_SAC, _off_policy_files("actor-critic", "sac")),
    "ppo": Kind(
        "dqn_core.algorithms.ppo:PPO",
        ("discrete", "box"),
        _OF_PPO,
        ("scaling", "images", "ppo", "controller"),
        on_policy=True,
    ),
    "bptt": Kind("dqn_core.algorithms.bptt:BPTT", ("box",), _OF_BPTT, ("bptt",), simulates=True),
}


def kind_of(name: str) -> Kind | None:
    """The row of that name, or the `agent_kind` of a user's `module:Class`, which imports the module."""
    return KINDS.get(name) or getattr(resolve(name, "agent.kind"), "agent_kind", None)


def listed(words: list[str], conjunction: str = "or") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else words[0]


def names_of(test: Callable[[Kind], bool]) -> str:
    """The names of the kinds that pass `test`, such as `ddpg, td3 or sac`."""
    return listed([name for name, kind in KINDS.items() if test(kind)])


def readers_of(key: str) -> str:
    return names_of(lambda kind: key in kind.keys)
