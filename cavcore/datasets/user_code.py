"""Importing the functions that a config names as `file.py:function`, and tracking their reads."""

import importlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from cavcore.utils.errors import InputError, suggest_choices

_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/")


@cache
def _get_installation_directories() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    directories = [paths["stdlib"], paths["platstdlib"], paths["purelib"], paths["platlib"]]
    directories += [*site.getsitepackages(), site.getusersitepackages()]
    directories.append(str(Path(__file__).parents[1]))
    return tuple(os.path.join(os.path.realpath(directory), "") for directory in directories)


def is_installed(file: str) -> bool:
    """Return whether `file` belongs to Python, a library or cavcore, and not to the user."""
    return os.path.realpath(file).startswith(_get_installation_directories())


def get_module_files() -> dict[str, str]:
    """Return the file of each imported module that has one, by module name."""
    files = {}
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")  # bypasses a lazy `__getattr__`
        if isinstance(file, str) and os.path.isfile(file):
            files[name] = file
    return files


class UserCode(ExitStack):
    """A context in which the user's modules are imported from their source files.

    On exit they are removed from `sys.modules`, so that the next study runs any edits to them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._modules: dict[str, ModuleType] = {}

    def _configure_imports(self) -> None:
        """Until exit, search the working directory and ignore the user's bytecode caches.

        A .pyc file hides an edit that keeps the source's size and modification time. The loader's
        method is replaced because a `sys.meta_path` finder misses modules that the user's code
        loads with `spec_from_file_location`.
        """
        original_get_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if is_installed(loader.path):
                return original_get_code(loader, name)
            self.callback(sys.modules.pop, name, None)
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

        self.callback(setattr, SourceFileLoader, "get_code", original_get_code)
        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        self.callback(sys.path.__setitem__, slice(None), list(sys.path))
        sys.path.insert(0, str(Path.cwd()))
        importlib.invalidate_caches()

    def _import_module(self, location: str) -> ModuleType:
        if not self._modules:
            self._configure_imports()
        if not location.endswith(".py"):
            return importlib.import_module(location)
        file = Path(location).expanduser().absolute()
        sys.path.insert(0, str(file.parent))
        spec = importlib.util.spec_from_file_location(f"cavcore_user_{file.stem}", file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def import_function(self, key: str, reference: str) -> Callable[..., Any]:
        """Import `reference`, which has the form `file.py:function` or `module:function`.

        Exceptions from the import, and from calls of the returned function, become an InputError
        that names the config key `key`.
        """
        location, _, name = reference.rpartition(":")
        if not location:
            raise InputError(f"{key}: write {reference!r} as file.py:function or module:function.")
        description = f"{key}: {reference}"
        if location not in self._modules:
            self._modules[location] = wrap_user_errors(description, self._import_module)(location)
        functions = {n: f for n, f in vars(self._modules[location]).items() if callable(f)}
        if name not in functions:
            hint = suggest_choices(name, (n for n in functions if not n.startswith("_")))
            raise InputError(f"{key}: {location} has no function {name!r}. {hint}")
        return wrap_user_errors(description, functions[name])


def wrap_user_errors(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that any exception becomes an InputError that starts with `name`."""

    def call_function(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise InputError(f"{name} failed: {type(error).__name__}: {error}") from error

    # `functools.wraps` would also copy all attributes of a callable object, such as a tokenizer.
    vars(call_function)["__wrapped__"] = function
    return call_function


@contextmanager
def record_file_reads() -> Iterator[list[str]]:
    """Yield a list that receives, on exit, the user's files that the block opened only to read.

    Files that compiled code opens directly are not detected.
    """
    read_paths: set[str] = set()
    written_paths: set[str] = set()
    files: list[str] = []
    is_active = True

    def record_event(event: str, arguments: tuple[Any, ...]) -> None:
        if is_active and event == "open" and not isinstance(arguments[0], int):
            path, _, flags = arguments
            paths = written_paths if flags & (os.O_WRONLY | os.O_RDWR) else read_paths
            paths.add(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(record_event)
    try:
        yield files
    finally:
        is_active = False  # an audit hook cannot be removed
    files += [
        path
        for path in sorted(read_paths - written_paths)
        if os.path.isfile(path)
        and not is_installed(path)
        and not path.startswith(_SYSTEM_DIRECTORIES)
        and not path.endswith(".pyc")
    ]
