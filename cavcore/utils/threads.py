"""The thread count, and mapping a function over items in a thread pool."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from cavcore.utils.errors import check_integers
from cavcore.utils.system import get_usable_core_count

Item = TypeVar("Item")
Result = TypeVar("Result")

_requested_count: int | None = None
# For tqdm: bars appear only in a terminal and after a delay, and are cleared at the end.
PROGRESS_BAR_OPTIONS: dict[str, Any] = {"delay": 2, "disable": None, "leave": False}


def set_threads(count: int | None) -> None:
    """Limit the number of threads that cavcore uses from now on.

    Parameters
    ----------
    count : int or None
        The maximum number of threads. None restores the default, which is `OMP_NUM_THREADS` if
        that is set, and otherwise the number of usable cores. The usable cores are never exceeded.

    Raises
    ------
    InputError
        If `count` is neither None nor a positive integer.

    Examples
    --------
    >>> import cavcore
    >>> cavcore.set_threads(2)
    >>> cavcore.set_threads(None)
    """
    global _requested_count
    if count is not None:
        check_integers(1, count=count)
    _requested_count = count


def get_thread_count() -> int:
    """Return the count from `set_threads` or OMP_NUM_THREADS, capped at the usable cores."""
    core_count = get_usable_core_count()
    omp_value = os.environ.get("OMP_NUM_THREADS", "")
    requested_count = _requested_count or (int(omp_value) if omp_value.isdigit() else 0)
    return max(1, min(requested_count or core_count, core_count))


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    worker_count: int,
    prefetch_count: int = 1,
) -> Iterator[Result]:
    """Yield `function(item)` in order, with at most `worker_count + prefetch_count` pending."""
    with ThreadPoolExecutor(worker_count) as executor:
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(executor.submit(function, item))
                if len(pending) >= worker_count + prefetch_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)


def make_slices(length: int, step: int) -> list[slice]:
    """Split `range(length)` into consecutive slices of `step` (at least 1) elements."""
    step = max(1, step)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
