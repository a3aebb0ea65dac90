"""Exported controllers in closed loop with a plant, given nothing but its readings, as their users would run them."""

import ctypes
import subprocess
from contextlib import contextmanager

import numpy as np

from tests.support.exports import STRICT, run


def response(env, control, signals, seed=7):
    """The true values of signals in an episode of a plant. `control` takes the vector of readings."""
    plant, (_, info) = env.unwrapped.plant, env.reset(seed=seed)
    found = [[info["signals"][name] for name in signals]]
    for _ in range(plant.steps):
        *_, info = env.step(np.array(control([info["measured"][name] for name in plant.measured])))
        found.append([info["signals"][name] for name in signals])
    return np.array(found)


class CompiledController:
    """An exported C file, built with every warning as an error. `refused` is what its last step returned."""

    def __init__(self, source, action_size=1, options=()):
        library = source.with_suffix(".so")
        run("gcc", "-std=c99", *STRICT, *options, "-shared", "-fPIC", source, "-o", library, "-lm")
        self.functions, self.state = ctypes.CDLL(str(library)), np.full(1 << 12, np.nan, np.float32)
        self._action_size = action_size
        self.functions.policy_reset(self.state.ctypes)

    def __call__(self, measured):
        action = np.zeros(self._action_size, np.float32)
        self.refused = self.functions.policy_step(self.state.ctypes, np.float32(measured).ctypes, action.ctypes)
        return action


def run_test_program(source, test=None):
    """Build a source with its test program, and return how that ends."""
    test, program = test or source.with_name(f"{source.stem}_test.c"), source.with_suffix(".out")
    run("gcc", "-std=c99", *STRICT, test, source, "-o", program, "-lm")
    return subprocess.run([program], capture_output=True, text=True, check=False)


class FmuController:
    """An instance of an exported FMU, which is called once in each of its default steps."""

    def __init__(self, path, folder, **parameters):
        import fmpy.simulation

        self.description = description = fmpy.read_model_description(path)
        self.inputs, self.outputs, settable = (
            {each.name: each.valueReference for each in description.modelVariables if each.causality == causality}
            for causality in ("input", "output", "parameter")
        )
        self.fmu = fmpy.simulation.instantiate_fmu(fmpy.extract(path, folder), description, "CoSimulation")
        self.fmu.setupExperiment(startTime=0)
        self.fmu.setReal([settable[name] for name in parameters], list(parameters.values()))
        self.fmu.enterInitializationMode()
        self.fmu.exitInitializationMode()
        self.time, self.step = 0, float(description.defaultExperiment.stepSize) if description.defaultExperiment else 1

    def set(self, measured):
        self.fmu.setReal(list(self.inputs.values()), list(measured))

    def advance(self, step):
        self.fmu.doStep(self.time, step)
        self.time += step

    def get(self):
        return self.fmu.getReal(list(self.outputs.values()))

    def __call__(self, measured):
        self.set(measured)
        self.advance(self.step)
        return self.get()


@contextmanager
def octave(folder):
    """A function that calls a MATLAB function of `folder` in one Octave, and returns its action and its `ok`."""
    script = "while true, line = input('', 's'); if isempty(line), break; end; eval(line); fflush(stdout); end"
    command = ["octave-cli", "--norc", "--no-history", "--quiet", "--eval", script]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        known = set()

        def call(name, *arguments):
            if name not in known:  # when Octave reads a file, it notices syntax that MATLAB lacks, such as `!=`
                strict = "warning('{}', 'Octave:language-extension');".format
                print(f"rehash; {strict('error')} nargin('{name}'); {strict('off')}", file=process.stdin)
                known.add(name)
            texts = ", ".join(str(np.ravel(each).astype(float).tolist()) for each in arguments)
            report = r"fprintf('%.17g ', ok, action); fprintf('\n');"
            print(f"[action, ok] = {name}({texts}); {report}", file=process.stdin, flush=True)
            ok, *action = map(float, process.stdout.readline().split())
            return np.array(action), bool(ok)

        try:
            yield call
        finally:
            process.communicate("\n")
