"""An on-policy algorithm: advantage actor-critic (Mnih et al. 2016), which makes one update on each rollout."""

import torch

from dqn_core.algorithms import BaseAlgorithm, Optimizer, Rollout, StochasticActorCritic, Update


class A2C(BaseAlgorithm):
    experience_class = Rollout

    @classmethod
    def build_network(cls, setup):
        return StochasticActorCritic(setup.spec, setup.spaces)

    def __init__(self, network, setup):
        super().__init__(network, setup)
        self.optimizers["all"] = Optimizer(network.parameters(), setup.spec.optimizer)

    def act(self, inputs, step, rng):
        noise = torch.tensor(self.online.distribution.noise(self.spec.env.count, rng), device=self.device)
        return self.online.distribution.sample(self.online.outputs(inputs), inputs, noise.float())

    def update(self, batch, step):
        network, count = self.online, self.spec.env.count
        log_prob, entropy, value = network.evaluate(batch.inputs, network.distribution.encode(batch.action))
        with torch.no_grad():  # each return runs to the end of its episode or of the rollout, and bootstraps there
            returns = (batch.reward + batch.discount * network.value(batch.next_inputs)).view(-1, count)
            reward, discount, ended = (x.view(-1, count) for x in (batch.reward, batch.discount, batch.extra["ended"]))
            for t in reversed(range(len(returns) - 1)):
                returns[t] = torch.where(ended[t], returns[t], reward[t] + discount[t] * returns[t + 1])
        advantage = returns.flatten() - value
        loss = (advantage.square() / 2 - log_prob * advantage.detach() - 0.01 * entropy).mean()
        self.optimizers["all"].minimize(loss, step)
        return Update(metrics={"loss": loss, "entropy": entropy})
