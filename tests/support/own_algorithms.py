"""Algorithms as users would write them, faults included."""

import copy
import random
import time
from collections import deque

import numpy as np
import torch

from dqn_core.algorithms import DQN, SAC, TD3, BaseAlgorithm, Optimizer, Options, QNetwork, Update, epsilon_greedy

ALGORITHMS = __name__


class Unchanged(DQN):
    def td_target(self, batch):
        return super().td_target(batch)

    def loss(self, batch, q, target):
        return super().loss(batch, q, target) + 0 * q.sum()


class UnchangedAndCaptured(Unchanged):
    capture = True


class Penalised(DQN):
    """Its weight is a Python number that changes, which a capture would freeze."""

    class Options(Options):
        weight: float = 0.1

    def loss(self, batch, q, target):
        self.log_metric("weight", weight := self.options.weight * self.updates)
        return super().loss(batch, q, target) + weight * (q + torch.randn_like(q)).square().mean()


class Frozen(Penalised):
    capture = True


class FrozenUntilLater(DQN):
    capture = True

    def loss(self, batch, q, target):
        return super().loss(batch, q, target) + (self.updates > 5000) * q.square().mean()


class FrozenInAList(DQN):
    capture = True

    def update(self, batch, step):
        self.steps = [step]
        return super().update(batch, step)

    def loss(self, batch, q, target):
        return super().loss(batch, q, target) + (self.steps[0] > 5000) * q.square().mean()


class FrozenPeriod(DQN):
    capture = True

    def loss(self, batch, q, target):
        return super().loss(batch, q, target) + (self.updates % 100 == 0) * q.square().mean()


class _Penalty:
    weight = 0.0

    def __call__(self, q):
        return self.weight * q.square().mean()


class FrozenForAWhile(DQN):
    """Its weight changes only in updates that the trial does not make."""

    capture = True

    def __init__(self, network, setup):
        super().__init__(network, setup)
        self.penalty, network.scale, self.shift = _Penalty(), 1.0, torch.zeros(())

    def update(self, batch, step):
        if 20 < self.updates < 30:
            owner = {"weight": self.penalty, "scale": self.online, "shift": self}[name := self.options["changes"]]
            setattr(owner, name, getattr(owner, name) + 1)
        return super().update(batch, step)

    def loss(self, batch, q, target):
        return super().loss(batch, q, target + self.shift) * self.online.scale + self.penalty(q)


class FollowsASchedule(FrozenForAWhile):
    """The right way: a tensor that changes in place. Setting a number to what it was is no change."""

    def update(self, batch, step):
        self.shift.fill_(step / 100)
        self.penalty.weight = float("0")
        return DQN.update(self, batch, step)

    def state(self):
        return {**super().state(), "shift": self.shift}

    def load_state(self, state):
        super().load_state(state)
        self.shift, self.penalty.weight = state["shift"], 0.0


class KeepsScratchValues(DQN):
    """Its captured code reads attributes that it has set itself."""

    capture = True
    kept = None

    def __init__(self, network, setup):
        super().__init__(network, setup)
        self.penalty, network.scale = _Penalty(), 1.0

    def td_target(self, batch):
        self.kept, self.penalty.weight, self.online.scale = self.next_q(batch), 0.1, 2.0
        return super().td_target(batch)

    def loss(self, batch, q, target):
        self.gap = q - self.kept
        penalty = self.online.scale * self.penalty(self.gap)
        self.kept, self.online.scale = None, 1.0
        del self.gap, self.penalty.weight
        return super().loss(batch, q, target) + penalty


class CapturedOnTheBase(BaseAlgorithm):
    capture = True

    @classmethod
    def build_network(cls, setup):
        return QNetwork(setup.spec, setup.spaces)

    def __init__(self, network, setup):
        super().__init__(network, setup)
        self.optimizers["q"] = Optimizer(network.parameters(), self.spec.optimizer)

    def act(self, inputs, step, rng):
        return self.acting_network.act(inputs)

    def update(self, batch, step):
        return self.run_update(self.learn, batch, step)

    def learn(self, batch):
        target = batch.reward + batch.discount * self.target.value(batch.next_inputs)
        loss = (batch.taken(self.online(batch.inputs)) - target).square().mean()
        self.optimizers["q"].minimize(loss)
        self.log_metric("loss", loss)


class MinimizesWithTorch(CapturedOnTheBase):
    def __init__(self, network, setup):
        super().__init__(network, setup)
        self.optimizers["q"] = torch.optim.Adam(network.parameters())


class StepsWithTorch(MinimizesWithTorch):
    def learn(self, batch):
        self.online(batch.inputs).square().mean().backward()
        self.optimizers["q"].step()


class _Normalised(QNetwork):
    def __init__(self, spec, spaces):
        super().__init__(spec, spaces)
        self.norm = torch.nn.BatchNorm1d(self.actions)

    def forward(self, inputs, levels=None):
        q = self.norm(super().forward(inputs))
        return q * (q.var(1, keepdim=True) + 1).rsqrt()


class WithBatchNorm(DQN):
    capture = True

    @classmethod
    def build_network(cls, setup):
        return _Normalised(setup.spec, setup.spaces)


class WithoutAKernel(DQN):
    capture = True

    def loss(self, batch, q, target):
        return super().loss(batch, q, target) + q.cumsum(1).mean()


class ActsWithoutAKernel(DQN):
    capture = True

    def __init__(self, network, setup):
        super().__init__(network, setup)
        self.choose = self.captured(lambda inputs: self.acting_network(inputs).cumsum(1).argmax(1))

    def act(self, inputs, step, rng):
        return self.choose(inputs)


class OverrunsATable(DQN):
    capture = True

    def update(self, batch, step):
        batch.extra["row"] = torch.full_like(batch.action[:, None], 50 if self.updates == 20 else 0)
        return super().update(batch, step)

    def td_target(self, batch):
        return super().td_target(batch) * torch.ones(len(batch.reward), 10).gather(1, batch.extra["row"])[:, 0]


class Breaks(DQN):
    def td_target(self, batch):
        breakpoint()
        return super().td_target(batch)


class SkipsAnUpdate(DQN):
    def update(self, batch, step):
        update = super().update(batch, step)
        return None if self.updates in (20, 21) else update


class WaitsToLearn(DQN):
    def update(self, batch, step):
        return super().update(batch, step) if step > 10_000 else None


class WaitsAndIsCaptured(DQN):
    capture = True

    def update(self, batch, step):
        return super().update(batch, step) if step > 130 else None


class Augmented(DQN):
    def prepare(self, batch):
        batch.inputs = {name: values + 0.01 * torch.randn_like(values) for name, values in batch.inputs.items()}
        return super().prepare(batch)


class DrawsAtEpisodeEnds(DQN):
    def __init__(self, network, setup):
        super().__init__(network, setup)
        self.bonus = 0.0

    def end_episode(self, index):
        self.bonus = float(torch.rand(()))

    def td_target(self, batch):
        return super().td_target(batch) + self.bonus

    def state(self):
        return {**super().state(), "bonus": self.bonus}

    def load_state(self, state):
        super().load_state(state)
        self.bonus = state["bonus"]


class ForgetsWhatItDrew(DrawsAtEpisodeEnds):
    """No result shows the loss, and the next episode's end overwrites it."""

    td_target, load_state = DQN.td_target, DQN.load_state


class _DropsOut(QNetwork):
    def forward(self, inputs, levels=None):
        return torch.nn.functional.dropout(super().forward(inputs), 0.1)


class WithDropout(DQN):
    @classmethod
    def build_network(cls, setup):
        return _DropsOut(setup.spec, setup.spaces)


class IdleOptimizer(DQN):
    def __init__(self, network, setup):
        super().__init__(network, setup)
        self.optimizers["aux"] = Optimizer([torch.zeros(1, requires_grad=True)], setup.spec.optimizer)


class MisspeltOverride(DQN):
    def td_targets(self, batch):
        return batch.reward


class HasAHelper(DQN):
    def next_qs(self, batch):
        return self.next_q(batch)

    def td_target(self, batch):
        return batch.reward + (lambda: self.next_qs(batch))().amax(1)


class ReturnsNothing(DQN):
    def td_target(self, batch):
        super().td_target(batch)


class GreedyTd3(TD3):
    def actor_loss(self, batch):
        return -self.online.q_values(batch.inputs, self.online.unit_actions(batch.inputs)).amax(0).mean()


class MeanSac(SAC):
    def actor_loss(self, batch):
        return -self.online.value(batch.inputs).mean()


class OnTheBase(BaseAlgorithm):
    @classmethod
    def build_network(cls, setup):
        return QNetwork(setup.spec, setup.spaces)

    def __init__(self, network, setup):
        super().__init__(network, setup)
        self.optimizers["q"] = torch.optim.RMSprop(network.parameters())

    def act(self, inputs, step, rng):
        greedy = self.acting_network.act(inputs).numpy()
        return epsilon_greedy(lambda: greedy, self.spaces.action, len(greedy), 0.3, rng)

    def update(self, batch, step):
        target = batch.reward + batch.discount * self.target.value(batch.next_inputs)
        self.optimizers["q"].zero_grad()
        (batch.taken(self.online(batch.inputs)) - target).square().mean().backward()
        self.optimizers["q"].step()


class Plain:
    """It inherits nothing, and keeps state of many types."""

    @classmethod
    def build_network(cls, setup):
        return QNetwork(setup.spec, setup.spaces)

    def __init__(self, network, setup):
        self.network, self.target = network, copy.deepcopy(network)
        self.optimizer = Optimizer(network.parameters(), setup.spec.optimizer)
        self.rng, self.visits, self.started = np.random.default_rng(setup.spec.seed), {}, time.perf_counter()

    def act(self, inputs, step, rng):
        actions = self.network(inputs).softmax(1).multinomial(1)[:, 0]
        self.visits[int(actions[0]), "first"] = self.visits.get((int(actions[0]), "first"), np.int64(0)) + 1
        return actions

    def update(self, batch, step):
        target = batch.reward + batch.discount * self.target.value(batch.next_inputs).detach() + self.rng.normal(0, 0.1)
        self.latest_errors = batch.taken(self.network(batch.inputs)) - target
        self.optimizer.minimize(batch.mean(self.latest_errors.square()), step)
        return Update(self.latest_errors, {"visits": float(sum(self.visits.values()))})

    def state(self):
        parts = {"target": self.target.state_dict(), "optimizer": self.optimizer.state_dict()}
        return {**parts, "rng": self.rng.bit_generator.state, "visits": self.visits}

    def load_state(self, state):
        self.target.load_state_dict(state["target"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.rng.bit_generator.state, self.visits = state["rng"], state["visits"]


class NoUpdate(Plain):
    update = None


class NoAct(BaseAlgorithm):
    build_network = OnTheBase.build_network
    update = OnTheBase.update


class ForgetsItsTarget(Plain):
    def load_state(self, state):
        super().load_state({**state, "target": self.target.state_dict()})


class ForgetsItsOptimizer(OnTheBase):
    def load_state(self, state):
        fresh = self.optimizers["q"].state_dict()
        super().load_state({**state, "optimizers": {"q": fresh}})


class ForgetsACounter(DQN):
    """The count matters only long after the trial has ended."""

    count = 0

    def td_target(self, batch):
        self.count += 1
        return super().td_target(batch) * (0.5 if self.count > 10_000 else 1)


class SavesADeque(DQN):
    def state(self):
        return {**super().state(), "recent": [deque()]}


class Unseeded(DQN):
    def td_target(self, batch):
        return super().td_target(batch) + random.random()


class CountsInPrepare(DQN):
    def prepare(self, batch):
        self.updates += 1
        return super().prepare(batch)


class Broadcasts(DQN):
    def td_target(self, batch):
        return super().td_target(batch)[:, None]


class ActsOutOfRange(DQN):
    def act(self, inputs, step, rng):
        return super().act(inputs, step, rng) + 2


class Misspells(DQN):
    def td_target(self, batch):
        return batch.rewards


class ReturnsAModule(DQN):
    @classmethod
    def build_network(cls, setup):
        return torch.nn.Linear(4, 2)


class FailsLate(DQN):
    def td_target(self, batch):
        return super().td_target(batch) * (1 / (self.updates < 60))


class TrainsACopy(Plain):
    def __init__(self, network, setup):
        super().__init__(copy.deepcopy(network), setup)

    def state(self):
        return {**super().state(), "network": self.network.state_dict()}

    def load_state(self, state):
        super().load_state(state)
        self.network.load_state_dict(state["network"])


def not_a_class():
    pass
