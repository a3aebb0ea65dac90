import importlib
import pkgutil

import benchmarks


def test_every_benchmark_finds_what_it_imports():
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name != "__main__"]
    modules = [importlib.import_module(f"benchmarks.{name}") for name in names]
    assert {"benchmarks.cold", "benchmarks.memory"} <= {
        module.__name__ for module in modules if hasattr(module, "main")
    }
