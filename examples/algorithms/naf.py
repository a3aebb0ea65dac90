"""A whole algorithm, in plain torch: Q-learning for continuous actions with normalised advantage functions
(Gu et al. 2016), here with a diagonal curvature."""

import copy

import torch
from torch.nn import functional as F

from dqn_core.algorithms import Options, PolicyNetwork, Tower, Update


class NafNetwork(PolicyNetwork):
    """Q(s, a) = V(s) − Σ curvature(s) (a − μ(s))², so the best action is μ(s), and its value V(s)."""

    def __init__(self, spec, spaces):
        super().__init__(spec, spaces)
        low, high = torch.tensor(spaces.action.low).float(), torch.tensor(spaces.action.high).float()
        self.register_buffer("centre", (high + low) / 2)
        self.register_buffer("radius", (high - low) / 2)
        self.state_value = Tower(self.preprocess, spec.network, 1)
        self.advantage = Tower(self.preprocess, spec.network, 2 * len(low))

    def act(self, inputs):
        best, _ = self.advantage(inputs).chunk(2, 1)
        return self.centre + self.radius * best.tanh()

    def value(self, inputs):
        return self.state_value(inputs).squeeze(1)

    def q(self, inputs, actions):
        best, curvature = self.advantage(inputs).chunk(2, 1)
        distance = (actions - self.centre) / self.radius - best.tanh()
        return self.value(inputs) - (F.softplus(curvature) * distance**2).sum(1)


class Naf:
    class Options(Options):
        noise: float = 0.3
        tau: float = 0.02

    @classmethod
    def build_network(cls, setup):
        return NafNetwork(setup.spec, setup.spaces)

    def __init__(self, network, setup):
        self.network, self.options = network, setup.options
        self.target = copy.deepcopy(network).requires_grad_(False)
        self.optimizer = torch.optim.Adam(network.parameters(), setup.spec.optimizer.lr)

    def act(self, inputs, step, rng):
        best = self.network.act(inputs)
        return best + self.options.noise * self.network.radius * torch.randn_like(best)

    def update(self, batch, step):
        td_target = batch.reward + batch.discount * self.target.value(batch.next_inputs)
        errors = td_target - self.network.q(batch.inputs, batch.action)
        loss = batch.mean(errors**2)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        for target, online in zip(self.target.parameters(), self.network.parameters(), strict=True):
            target.lerp_(online.detach(), self.options.tau)
        return Update(priorities=errors.abs(), metrics={"loss": loss})

    def state(self):
        return {"target": self.target.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state(self, state):
        self.target.load_state_dict(state["target"])
        self.optimizer.load_state_dict(state["optimizer"])
