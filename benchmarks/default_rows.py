"""The rows of `bench defaults`: for each, all that its spec says, and the score that it should reach."""

from typing import NamedTuple

BIT_FLIP = "benchmarks.simulators:BitFlip15-v0"
BLIND_PENDULUM = "benchmarks.simulators:PendulumWithoutVelocity-v0"
FETCH_REACH = "gymnasium_robotics:FetchReach-v4"
REPEAT_FIRST = "popgym:popgym-RepeatFirstEasy-v0"


class Row(NamedTuple):
    env_id: str
    goal: float | None
    """The mean return, or with hindsight the success rate. None stands for within a tenth of the logged controller."""
    steps: int | None = None
    kind: str | None = None
    section: str | None = None
    """A dotted key that the spec sets to `{}`."""
    log: str | None = None
    """The problem of `bench offline` whose log is learned from. The spec then names no simulator."""
    mujoco: bool = False
    """Whether the row has three seeds, and is judged by their mean. Others need four seeds of five."""

    @property
    def seeds(self):
        return range(3 if self.mujoco else 5)

    @property
    def has_goals(self):
        return self.section == "replay.hindsight"

    @property
    def settings(self):
        """The whole spec, as dotted keys."""
        source = {"init.replay": "log.npz", "init.offline": True} if self.log else {"env.id": self.env_id}
        stated = {key: value for key, value in (("agent.kind", self.kind), ("stop.steps", self.steps)) if value}
        return source | stated | ({self.section: {}} if self.section else {})


ROWS = {
    "cartpole": Row("CartPole-v1", 475),
    "acrobot": Row("Acrobot-v1", -100),
    "pendulum": Row("Pendulum-v1", -200),
    "inverted-pendulum": Row("InvertedPendulum-v5", 950, mujoco=True),
    "lunarlander": Row("LunarLander-v3", 200, 300_000),
    "halfcheetah": Row("HalfCheetah-v5", 5000, 100_000, "sac", mujoco=True),
    #
    "ppo-cartpole": Row("CartPole-v1", 475, 100_000, "ppo"),
    "ppo-acrobot": Row("Acrobot-v1", -100, 100_000, "ppo"),
    "ppo-pendulum": Row("Pendulum-v1", -200, 100_000, "ppo"),
    "ppo-lunarlander": Row("LunarLander-v3", 200, 300_000, "ppo"),
    "ppo-hopper": Row("Hopper-v5", 2000, 1_000_000, "ppo", mujoco=True),
    #
    "repeat-first-dqn": Row(REPEAT_FIRST, 0.9, 50_000, "dqn", "network.recurrent"),
    "repeat-first-ppo": Row(REPEAT_FIRST, 0.9, 200_000, "ppo", "network.recurrent"),
    "blind-pendulum": Row(BLIND_PENDULUM, -250, 20_000, "sac", "network.recurrent"),
    #
    "bit-flip": Row(BIT_FLIP, 0.9, 30_000, section="replay.hindsight"),
    "fetch-reach": Row(FETCH_REACH, 0.9, 10_000, section="replay.hindsight", mujoco=True),
    #
    "offline-cartpole": Row("CartPole-v1", None, log="cartpole"),
    "offline-pendulum": Row("Pendulum-v1", None, log="pendulum"),
}
