"""FMUs for tests: one from a Python class, a first-order lag in C, and one in C that shows what it is told."""

import subprocess
import sys
import zipfile

_LAG_C = """
/* One set of global variables, and so one instance at a time, as in an FMU from Simulink. */
#include <math.h>
#include <stddef.h>
static double v[5]; /* y, u, d, tau, instances so far */
static int gain, alive;
static int start(void) { v[0] = 0.25; v[1] = v[2] = 0; v[3] = 1; gain = 1; return 0; }
static void *create(void) { if (alive) return NULL; alive = 1; v[4]++; start(); return v; }
static int get(const unsigned *r, size_t n, double *x) { while (n--) x[n] = v[r[n]]; return 0; }
static int set(const unsigned *r, size_t n, const double *x) { while (n--) v[r[n]] = x[n]; return 0; }
static int step(double h) { v[0] += (gain * (v[1] + v[2]) - v[0]) * -expm1(-h / v[3]); return v[1] > 4 ? 3 : 0; }
#define FUNCTIONS(fmi, Real, Integer, COUNT) \\
  void fmi##FreeInstance(void) { alive = 0; } \\
  int fmi##Reset(void) { return start(); } \\
  int fmi##EnterInitializationMode(void) { return 0; } \\
  int fmi##ExitInitializationMode(void) { return 0; } \\
  int fmi##Get##Real(void *c, const unsigned *r, size_t n, double *x COUNT) { return get(r, n, x); } \\
  int fmi##Set##Real(void *c, const unsigned *r, size_t n, const double *x COUNT) { return set(r, n, x); } \\
  int fmi##Set##Integer(void *c, const unsigned *r, size_t n, const int *x COUNT) { gain = *x; return 0; } \\
  int fmi##DoStep(void *c, double t, double h) { return step(h); }
#define VALUES , size_t m
FUNCTIONS(fmi2, Real, Integer, )
FUNCTIONS(fmi3, Float64, Int32, VALUES)
void *fmi2Instantiate(void) { return create(); }
void *fmi3InstantiateCoSimulation(void) { return create(); }
int fmi2SetupExperiment(void) { return 0; }
"""
_VARIABLES = [
    ("y", 'causality="output" initial="exact"', 'start="0.25"'),
    ("u", 'causality="input"', 'start="0"'),
    ("d", 'causality="input"', 'start="0"'),
    ("tau", 'causality="parameter" variability="fixed"', 'start="1"'),
    ("instances", 'causality="output"', ""),
    ("gain", 'causality="parameter" variability="fixed"', 'start="1"'),
]


_RIG_C = """
/* dy/dt = (input - y) / tau + sin(time), by Euler steps: of the size `fixed` if that is set, or else one to a call.
   The input is u + on + level + gains * pair. `bump` is 0 at each tenth of a second, and 1 half-way between. */
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
enum { Y, U, ON, LEVEL, TAU, FIXED, CLOCK, TOLERANCE, STOP, GUESS, AREA, MODE, BUMP, PAIR };
enum { GAINS = PAIR + 2, END = GAINS + 4 };
static double v[END];
static bool configuring;
static size_t size(unsigned r) { return r == PAIR ? 2 : r == GAINS ? 4 : 1; }
static void *create(void) {
  for (int i = 0; i < END; i++) v[i] = i >= GAINS ? i - GAINS + 1 : 0;
  v[TAU] = 1; v[FIXED] = FIXED_STEP; v[PAIR + 1] = 0.5;
  return v;
}
static int set_up(bool defined, double tolerance, double start, double stop) {
  v[TOLERANCE] = defined ? tolerance : -1; v[CLOCK] = start; v[STOP] = stop; return 0;
}
static void euler(double h) {
  double input = v[U] + v[ON] + v[LEVEL] + v[GAINS + 1] * v[PAIR] + v[GAINS + 2] * (v[PAIR + 1] - 0.5);
  v[Y] += h * ((input - v[Y]) / v[TAU] + sin(v[CLOCK])); v[CLOCK] += h; v[BUMP] = fabs(sin(10 * M_PI * v[CLOCK]));
  if (v[Y] > CEILING) v[Y] = CEILING;
}
static int step(double t, double h) {
  if (t + h > v[STOP] + 1e-12 || (!v[FIXED] && fabs(t - v[CLOCK]) > 1e-9)) return 3;
  if (!v[FIXED]) euler(h);
  else while (v[CLOCK] + v[FIXED] < t + h + 1e-9) euler(v[FIXED]);
  return 0;
}
#define ACCESS(fmi, Name, type) \\
  int fmi##Get##Name(void *c, const unsigned *r, size_t n, type *x) { \\
    for (; n--; r++) for (size_t i = 0; i < size(*r); i++) *x++ = v[*r + i]; \\
    return 0; } \\
  int fmi##Set##Name(void *c, const unsigned *r, size_t n, const type *x) { \\
    if ((*r == MODE) != configuring) return 3; \\
    for (; n--; r++) for (size_t i = 0; i < size(*r); i++) v[*r + i] = *x++; \\
    return 0; }
ACCESS(fmi2, Real, double) ACCESS(fmi2, Integer, int) ACCESS(fmi2, Boolean, int)
ACCESS(fmi3, Float64, double) ACCESS(fmi3, Int8, signed char) ACCESS(fmi3, Boolean, bool)
#define COMMON(fmi) \\
  void fmi##FreeInstance(void) {} \\
  int fmi##Terminate(void) { return 0; } \\
  int fmi##ExitInitializationMode(void) { v[GUESS] = 2; v[AREA] = 10 * v[TAU]; return 0; }
COMMON(fmi2) COMMON(fmi3)
void *fmi2Instantiate(void) { return create(); }
void *fmi3InstantiateCoSimulation(void) { return create(); }
int fmi2SetupExperiment(void *c, int defined, double tolerance, double start, int stops, double stop) {
  return set_up(defined, tolerance, start, stop);
}
int fmi2EnterInitializationMode(void) { return 0; }
int fmi3EnterInitializationMode(void *c, bool defined, double tolerance, double start, bool stops, double stop) {
  return set_up(defined, tolerance, start, stop);
}
int fmi3EnterConfigurationMode(void) { configuring = true; return 0; }
int fmi3ExitConfigurationMode(void) { configuring = false; return 0; }
int fmi2DoStep(void *c, double t, double h) { return step(t, h); }
int fmi3DoStep(void *c, double t, double h, bool a, bool *event, bool *ends, bool *early, double *reached) {
  int status = step(t, h); *reached = v[CLOCK]; return status;
}
"""
_INPUT, _OUTPUT, _PARAMETER = 'causality="input"', 'causality="output"', 'causality="parameter" variability="fixed"'
_RIG = [
    ("y", "Real", f'{_OUTPUT} initial="exact"', "0"),
    ("u", "Real", _INPUT, "0"),
    ("on", "Boolean", f'{_INPUT} variability="discrete"', "false"),
    ("level", "Integer", f'{_INPUT} variability="discrete"', "0"),
    ("tau", "Real", _PARAMETER, "1"),
    ("fixed", "Real", _OUTPUT, None),
    ("clock", "Real", _OUTPUT, None),
    ("tolerance", "Real", _OUTPUT, None),
    ("stop", "Real", _OUTPUT, None),
    ("guess", "Real", 'causality="local" initial="approx"', "0"),
    ("area", "Real", 'causality="calculatedParameter" variability="fixed"', None),
    ("mode", "Integer", 'causality="structuralParameter" variability="fixed"', "0"),
    ("bump", "Real", _OUTPUT, None),
]
_RIG_ARRAYS = f"""
<Float64 name="pair" valueReference="13" {_INPUT} start="0 0.5"><Dimension start="2"/></Float64>
<Float64 name="gains" valueReference="15" {_PARAMETER} start="1 2 3 4">{'<Dimension start="2"/>' * 2}</Float64>
"""


def compile_rig(folder, fixed_step=0, ceiling="INFINITY"):
    return compile_lag(folder, f"#define FIXED_STEP {fixed_step}\n#define CEILING {ceiling}{_RIG_C}")


def rig_fmu(path, library, version, experiment="", interface='canHandleVariableCommunicationStepSize="true"'):
    """`experiment` and `interface` are the attributes of its DefaultExperiment and its CoSimulation."""
    variables = ""
    for reference, (name, kind, role, start) in enumerate(_RIG):
        identity, start = f'name="{name}" valueReference="{reference}" {role}', f'start="{start}"' * bool(start)
        if version == 3:
            variables += f"<{kind.replace('Real', 'Float64').replace('Integer', 'Int8')} {identity} {start}/>"
        elif name != "mode":
            variables += f"<ScalarVariable {identity}><{kind} {start}/></ScalarVariable>"
    if version == 2:  # an alias of the input, and so a direct feedthrough
        variables += '<ScalarVariable name="u_seen" valueReference="1"><Real/></ScalarVariable>'
    head = f'<CoSimulation modelIdentifier="lag" {interface}/><DefaultExperiment {experiment}/>'
    return _packed(path, library, version, head, variables + _RIG_ARRAYS * (version == 3))


def compile_lag(folder, source=_LAG_C):
    from fmpy import fmi2, fmi3

    (folder / "lag.c").write_text(source)
    # FMPy wants every function of the standard to be there.
    names = [name for name in dir(fmi2.FMU2Slave) + dir(fmi3.FMU3Slave) if name.startswith(("fmi2", "fmi3"))]
    (folder / "rest.c").write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 3; }}" for name in names))
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "lag.so", "lag.c", "rest.c", "-lm"], cwd=folder, check=True)
    return folder / "lag.so"


def lag_fmu(path, library, version=2, kind="CoSimulation", platform=None):
    variables = ""
    for reference, (name, role, start) in enumerate(_VARIABLES):
        identity = f'name="{name}" valueReference="{reference}" {role}'
        if version == 2:
            variables += f"<ScalarVariable {identity}><{'Integer' if name == 'gain' else 'Real'} {start}/>"
            variables += "</ScalarVariable>"
        else:
            variables += f"<{'Int32' if name == 'gain' else 'Float64'} {identity} {start}/>"
    head = f'<{kind} modelIdentifier="lag" canBeInstantiatedOnlyOncePerProcess="true"/>'
    return _packed(path, library, version, head, variables, platform)


def _packed(path, library, version, head, variables, platform=None):
    import fmpy

    with zipfile.ZipFile(path, "w") as file:
        file.writestr(
            "modelDescription.xml",
            f'<fmiModelDescription fmiVersion="{version}.0" modelName="lag" guid="1" instantiationToken="1">'
            f"{head}<ModelVariables>{variables}</ModelVariables><ModelStructure/></fmiModelDescription>",
        )
        own = fmpy.platform if version == 2 else fmpy.platform_tuple
        file.write(library, f"binaries/{platform or own}/lag{'.dll' if platform else fmpy.sharedLibraryExtension}")
    return str(path)


def python_fmu(script, folder):
    """Built in a process of its own, since pythonfmu imports the script."""
    subprocess.run([sys.executable, "-m", "pythonfmu", "build", "-f", script, "-d", folder], check=True)
    return str(next(folder.glob("*.fmu")))
