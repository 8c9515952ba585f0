"""Intercepting a module's `forward` and `generate` for the duration of a context.

Forward hooks are not enough: they miss direct calls of `forward`, and `generate` has none.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial, update_wrapper
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import nn

from cavcore.models.torch._compat import REPLICATE_METHOD, remove_state_dict_pre_hook
from cavcore.models.torch.calling import disable_fused_attention
from cavcore.utils.errors import InputError

_lock = threading.RLock()


class InterceptedCall(NamedTuple):
    """An intercepted call that has not run yet."""

    module: nn.Module
    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def run(self) -> Any:
        """Run the original method, or the next handler, and return its output."""
        return self.method(*self.arguments, **self.keywords)


Handler = Callable[[InterceptedCall], Any]  # runs the call, and returns its output


def _raise_save_error(*_: object) -> NoReturn:
    raise InputError(
        "The model cannot be saved inside steer() or erase(): the edit changes activations and no "
        "weights, so the saved weights would lack the edit. Call state_dict() or save the model "
        "outside the block, and enter the block again after loading it."
    )


class _Dispatcher:
    """The handlers of one method, shared by a module and its copies. The last is the outermost."""

    def __init__(self) -> None:
        self.handlers: tuple[Handler, ...] = ()
        self.thread_id = threading.get_ident()
        self.interceptors = weakref.WeakSet[_Interceptor]()


class _Interceptor:
    """The instance attribute that replaces one method of one module.

    `override` is the instance attribute that the module had under `name`, if any.
    """

    def __init__(
        self, module: nn.Module, name: str, dispatcher: _Dispatcher, override: Any = None
    ) -> None:
        self._method = override or inspect.getattr_static(type(module), name).__get__(module)
        update_wrapper(self, self._method, updated=())  # callers inspect the signature
        self._module, self._name, self._override = module, name, override
        self.dispatcher = dispatcher
        dispatcher.interceptors.add(self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        run = self._method
        for handler in self.dispatcher.handlers:
            run = partial(_call_handler, handler, self._module, run)
        return run(*arguments, **keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Interceptor":
        module, override = deepcopy((self._module, self._override), memo)
        return _Interceptor(module, self._name, self.dispatcher, override)

    def __reduce__(self) -> NoReturn:
        _raise_save_error()

    def _replicate_module(self) -> nn.Module:
        """Return DataParallel's shallow copy, with a `forward` that is bound to the copy."""
        replica = getattr(type(self._module), REPLICATE_METHOD)(self._module)
        vars(replica)["forward"] = _Interceptor(replica, "forward", self.dispatcher, self._override)
        return replica

    def install(self) -> Self:
        """Replace the method of the module."""
        vars(self._module)[self._name] = self
        if self._name == "forward":
            vars(self._module)[REPLICATE_METHOD] = self._replicate_module
            self._module.register_state_dict_pre_hook(_raise_save_error)
        return self

    def uninstall(self) -> None:
        """Restore the method of the module."""
        attributes = vars(self._module)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._override:
                attributes[self._name] = self._override
        if self._name == "forward":
            attributes.pop(REPLICATE_METHOD, None)
            remove_state_dict_pre_hook(self._module, _raise_save_error)


def _call_handler(
    handler: Handler, module: nn.Module, method: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    return handler(InterceptedCall(module, method, arguments, keywords))


@contextmanager
def intercept_method(module: nn.Module, name: str, handler: Handler) -> Iterator[None]:
    """Route the calls of the method `name` through `handler` until the context exits.

    Saving the module meanwhile raises an InputError, as does entering from a second thread.
    """
    with _lock:
        current = vars(module).get(name)
        if not (isinstance(current, _Interceptor) and current.dispatcher.handlers):
            current = _Interceptor(module, name, _Dispatcher(), current).install()
        dispatcher = current.dispatcher
        if dispatcher.thread_id != threading.get_ident():
            raise InputError(
                "Another thread is inside steer() or erase() on this model, and each thread would "
                "get both edits. Enter all blocks in one thread, or give each thread its own model."
            )
        dispatcher.handlers += (handler,)
    try:
        yield
    finally:
        with _lock:
            dispatcher.handlers = tuple(h for h in dispatcher.handlers if h is not handler)
            if not dispatcher.handlers:
                for interceptor in list(dispatcher.interceptors):
                    interceptor.uninstall()


def get_handlers(module: nn.Module) -> tuple[Handler, ...]:
    """Return the handlers that currently intercept the module's `forward`."""
    forward = vars(module).get("forward")
    return forward.dispatcher.handlers if isinstance(forward, _Interceptor) else ()


class _EagerMode:
    """Disables compiled graphs and fused transformer kernels, which both skip submodule calls.

    The settings are global and contexts may exit in any order, so the last exit restores them.
    """

    def __init__(self) -> None:
        self._depth, self._settings = 0, ExitStack()

    def __enter__(self) -> None:
        with _lock:
            if not self._depth:
                self._settings.enter_context(torch.compiler.set_stance("force_eager"))
                self._settings.enter_context(disable_fused_attention())
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._depth -= 1
            if not self._depth:
                self._settings.close()


EAGER_MODE = _EagerMode()
