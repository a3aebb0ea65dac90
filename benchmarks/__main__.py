import ast
import importlib
import sys
from pathlib import Path

sources = {path.stem: ast.parse(path.read_bytes()) for path in sorted(Path(__file__).parent.glob("*.py"))}
available = {
    name: (ast.get_docstring(tree) or "").partition("\n")[0]
    for name, tree in sources.items()
    if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in tree.body)
}
if len(sys.argv) < 2 or sys.argv[1] not in available:
    print("Name a benchmark:", *(f"  {name:<12}{about}" for name, about in available.items()), sep="\n")
    sys.exit(2 if sys.argv[1:] else 0)
sys.exit(importlib.import_module(f"benchmarks.{sys.argv[1]}").main(sys.argv[2:]))
