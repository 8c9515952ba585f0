"""Context managers that change an object or a module temporarily."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch import nn


@contextmanager
def override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set the existing attribute `name` of `owner` to `value`, and restore it on exit."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def wrap_forward(module: nn.Module, wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Route each call of `module.forward` through `wrapper`, which gets a function that runs it.

    Unlike a forward hook, `wrapper` can skip the call, and it sees direct calls of `forward`.
    """
    forward = module.forward

    @wraps(forward)  # callers inspect the signature
    def call_wrapper(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(lambda: forward(*arguments, **keywords))

    with ExitStack() as undo:
        if "forward" not in vars(module):
            undo.callback(delattr, module, "forward")
        undo.enter_context(override_attribute(module, "forward", call_wrapper))
        yield


@contextmanager
def add_forward_hooks(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Register `hook` as a forward hook of each module, and remove it on exit."""
    with ExitStack() as handles:
        for module in modules:
            handles.enter_context(module.register_forward_hook(hook))
        yield
