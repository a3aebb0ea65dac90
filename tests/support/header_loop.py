"""A control loop around exported C that knows nothing but the text of its header."""

import re

import numpy as np

from tests.support.exports import CompiledPolicy


def _python(formula):
    """Without its remark, and with `limited(x)` as a variable."""
    return re.sub(r"\b(limited|actuator)\((\w+)\)", r"\1_\2", formula.partition("  (")[0])


class HeaderLoop:
    """Call it with each sample's measurements. With `adds_delays`, it serves hardware that has none."""

    def __init__(self, source, *, adds_delays=False):
        text = re.sub(r"(?m)^ \* ?", "", source.with_suffix(".h").read_text("utf-8"))
        self.sample_time = float(re.search(r"once every (\S+) seconds", text)[1])
        self._slots = re.findall(r"(?m)^  observation\[\d+\] +(\w+)(?: \[.*?\])?(?: at t-?(\d*))?:", text)
        self._inputs = re.findall(r"(?m)^  action\[\d+\] +(\w+)", text)
        self._depth = int(found[1]) if (found := re.search(r"takes the last (\d+) observations", text)) else 1
        self._steps = [step.splitlines() for step in re.findall(r"(?m)^  \d\. (.*(?:\n     .*)+)", text)]
        self._policy, self._frames = CompiledPolicy(source, len(self._inputs)), []
        self._values = {"clip": np.clip}
        for line in re.search(r"starts again, set:((?:\n  .*)+)", text)[1].strip().splitlines():
            exec(_python(line.strip()), self._values)
        self._delays = {}
        for name, samples, first in re.findall(
            r"(\S+) (?:reaches the plant|is read) (\d+) samples? late .*, and (.*) until", text
        ):
            if adds_delays:
                self._delays[_python(name)] = int(samples), [] if "repeats" in first else [float(first.split()[1])]

    def __call__(self, measured):
        for title, *lines in self._steps:
            if title.startswith("Read"):
                names = [re.match(r"\w+", line.strip())[0] for line in lines]
                self._values |= {name: self._delayed(name, measured[name]) for name in names}
            elif title.startswith("Call"):
                self._frames = (
                    [*self._frames[1:], dict(self._values)] if self._frames else [dict(self._values)] * self._depth
                )
                action = self._policy.act([self._frames[-1 - int(age or 0)][name] for name, age in self._slots])
                self._values |= zip(self._inputs, action.tolist(), strict=True)
            else:
                exec("\n".join(_python(line.strip()) for line in lines), self._values)
        return [self._delayed(f"actuator_{name}", self._values[f"actuator_{name}"]) for name in self._inputs]

    def _delayed(self, name, value):
        samples, history = self._delays.get(name, (0, []))
        history.append(value)
        return history[max(0, len(history) - 1 - samples)]


def response(env, act, signal, seed=7):
    """A signal's true values in an episode of a plant. `act` takes the observation and the instruments' readings."""
    plant = env.unwrapped.plant
    readable = [*plant.sensors, *plant.reference_signals, *plant.disturbances]
    (observation, info), found = env.reset(seed=seed), []
    for _ in range(plant.steps):
        readings = {name: info["measured"].get(name, info["signals"][name]) for name in readable}
        observation, *_, info = env.step(act(observation, readings))
        found.append(info["signals"][signal])
    return np.array(found)
