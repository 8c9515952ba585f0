"""Digests of the software that a job runs: its code, all that this imports, and the libraries."""

import ast
import importlib.metadata
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import yaml

from cavcore.config.study import Study
from cavcore.pipeline.stages import Stage
from cavcore.utils.digests import compute_digest

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# These change no result. The first only declares settings, whose values are in every key.
IGNORED_MODULES = (
    *("cavcore.workflow.job_settings", "cavcore.workflow.job"),
    *("cavcore.utils.errors", "cavcore.utils.system", "cavcore.utils.versions"),
    *("filelock", "pooch", "psutil", "pydantic", "threadpoolctl", "tqdm", "yaml"),
)
_IGNORED_PREFIXES = tuple(f"{module}." for module in IGNORED_MODULES)
_DISTRIBUTIONS = {"PIL": "pillow", "sklearn": "scikit-learn", "pillow_heif": "pillow-heif"}


class _SourceFile(NamedTuple):
    digest: str  # without docstrings, blank lines, and comments that have a line of their own
    imports: frozenset[str]
    class_imports: dict[str, frozenset[str]]  # the imports inside each top-level class


def _walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements below `node`, except those that only a type checker reads."""
    if not (isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"):
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            for child in getattr(node, field, ()):
                yield child
                yield from _walk_statements(child)


def _find_imports(statements: Iterable[ast.AST]) -> frozenset[str]:
    imports = set()
    for node in statements:
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imports |= {f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)}
    return frozenset(imports)


@cache
def _parse_file(file: Path) -> _SourceFile:
    text = file.read_text("utf-8")
    tree, docstring_lines = ast.parse(text), set[int]()
    statements = list(_walk_statements(tree))
    for node in statements:
        if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
            docstring_lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
    lines = (
        line for number, line in enumerate(text.split("\n"), 1) if number not in docstring_lines
    )
    classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
    return _SourceFile(
        compute_digest([line for line in lines if line.lstrip()[:1] not in ("", "#")]),
        _find_imports(statements),
        {node.name: _find_imports(_walk_statements(node)) for node in classes},
    )


@cache
def _get_module_file(module: str) -> Path:
    return _PACKAGE_DIRECTORY.joinpath(*module.split(".")[1:]).with_suffix(".py")


@cache
def _get_version(library: str) -> str | None:
    try:
        return importlib.metadata.version(_DISTRIBUTIONS.get(library, library))
    except importlib.metadata.PackageNotFoundError:
        return None


@cache
def find_dependencies(*roots: str) -> frozenset[str]:
    """Return the modules of cavcore, and the top-level libraries, that `roots` can import."""
    found, queue = set[str](), list(roots)
    while queue:
        module = queue.pop()
        if module in found or f"{module}.".startswith(_IGNORED_PREFIXES):
            continue
        if not module.startswith("cavcore."):
            found.add(module.partition(".")[0])
        elif _get_module_file(module).exists():
            found.add(module)
            queue += _parse_file(_get_module_file(module)).imports
    return frozenset(found)


def list_stage_modules(stage_class: type[Stage]) -> list[str]:
    """Return the modules that a stage imports, and those of the store and session that it uses."""
    imports = _parse_file(_get_module_file(stage_class.__module__)).class_imports
    session = ["cavcore.workflow.model_session"] if stage_class.needs_model else []
    return [*sorted(imports[stage_class.__name__]), "cavcore.pipeline.file_store", *session]


def get_model_environment(study: Study) -> str:
    """Return the name, under envs/, of the environment of the jobs that load the model."""
    if any(model.source == "keras" for model in study.models_by_name.values()):
        return "keras"
    return "model-cuda" if study.run.gpus else "model"


@dataclass(frozen=True)
class Software:
    """The workflow in `root`. With conda, an environment's file stands for its libraries."""

    root: Path
    uses_conda: bool = False
    model_environment: str = "model"

    def _digest(self, file: Path, roots: Iterable[str], environment: str) -> str:
        modules = sorted(find_dependencies(*roots))
        files = [_get_module_file(module) for module in modules if module.startswith("cavcore.")]
        code = [_parse_file(source).digest for source in (file, *files)]
        directories = sorted({source.parent for source in files})
        templates = [
            t.read_text("utf-8") for d in directories for t in sorted(d.glob("templates/*"))
        ]
        if self.uses_conda:
            libraries = yaml.safe_load((self.root / "envs" / f"{environment}.yaml").read_bytes())
        else:
            names = {m for m in modules if not m.startswith("cavcore")} - sys.stdlib_module_names
            libraries = {name: _get_version(name) for name in names}
        return compute_digest(code, templates, libraries)

    def list_script_modules(self, script: str) -> list[str]:
        """Return the modules that a script under workflow_scripts/ imports."""
        return sorted(_parse_file(self.root / "workflow_scripts" / f"{script}.py").imports)

    def digest_script(self, script: str, environment: str, *modules: str) -> str:
        """Digest a script. `modules` are those that it imports by their names."""
        roots = [*self.list_script_modules(script), *modules]
        return self._digest(self.root / "workflow_scripts" / f"{script}.py", roots, environment)

    def digest_stage(self, stage_class: type[Stage], modules: Sequence[str]) -> str:
        """Digest a stage. `modules` are those that it imports by their names."""
        environment = self.model_environment if stage_class.needs_model else "solver"
        roots = [*list_stage_modules(stage_class), *modules]
        return self._digest(_get_module_file(stage_class.__module__), roots, environment)
