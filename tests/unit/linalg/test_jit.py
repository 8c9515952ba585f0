"""The digest that names the compile cache must cover all code that is compiled into a kernel."""

import ast
import importlib
import inspect
from pathlib import Path

import cavcore
from cavcore.linalg.jit import list_kernel_sources


def find_compiled_dependencies(file):
    """Return `file` if it has compiled functions, and the files of the names that those import."""
    tree = ast.parse(file.read_text())
    used_names = {
        node.id
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        and any("jit" in ast.unparse(decorator) for decorator in function.decorator_list)
        for statement in function.body
        for node in ast.walk(statement)
        if isinstance(node, ast.Name)
    }
    files = {file} if used_names else set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("cavcore"):
            for alias in node.names:
                if (alias.asname or alias.name) in used_names:
                    module = importlib.import_module(node.module)
                    value = getattr(module, alias.name)
                    files.add(Path((value if inspect.ismodule(value) else module).__file__))
    return files


def test_digest_covers_every_compiled_function_and_its_imports():
    for name in ("hinge", "logistic"):  # makes the solver modules attributes of their package
        importlib.import_module(f"cavcore.cav.methods.{name}")
    sources = Path(cavcore.__file__).parent.rglob("*.py")
    candidates = [file for file in sources if "jit" in file.read_text()]
    required = set().union(*map(find_compiled_dependencies, candidates))
    assert {"batch.py", "problem.py", "simd.py"} <= {file.name for file in required}
    assert required <= set(list_kernel_sources())
