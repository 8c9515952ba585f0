"""Parallel maps on threads, which limit BLAS so that the cores are not oversubscribed."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from itertools import chain, islice

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the controller searches for it)
from threadpoolctl import ThreadpoolController

from cavcore.utils.threads import Item, Result, get_thread_count, map_in_threads

_QUEUED_ITEMS_PER_WORKER = 4
_worker_state = threading.local()
_get_controller = cache(ThreadpoolController)


def get_thread_budget() -> int:
    """Return the number of threads that the calling thread may use."""
    return getattr(_worker_state, "thread_budget", 0) or get_thread_count()


def map_parallel(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_workers: int | None = None,
    is_nested: bool = False,
) -> Iterator[Result]:
    """Yield the results in order. `max_workers` bounds memory, and BLAS gets the spare threads.

    With `is_nested`, the calls of `map_parallel` in `function` get the spare threads instead. BLAS
    then gets none, because its threads keep spinning after a product and would slow the fits.
    """
    thread_budget, items = get_thread_budget(), iter(items)
    first_items = list(islice(items, max(1, min(thread_budget, max_workers or thread_budget))))
    worker_count, items = max(1, len(first_items)), chain(first_items, items)
    threads_per_worker = thread_budget // worker_count

    def run_in_worker(item: Item) -> Result:
        _worker_state.thread_budget = threads_per_worker if is_nested else 1
        return function(item)

    with ExitStack() as limits:
        # The BLAS limit applies to the whole process, so a worker must not change it.
        if not hasattr(_worker_state, "thread_budget"):
            blas_threads = 1 if is_nested and worker_count > 1 else threads_per_worker
            limits.enter_context(_get_controller().limit(limits=blas_threads, user_api="blas"))
        if worker_count == 1:
            yield from map(function, items)
        else:
            is_memory_bound = max_workers and not is_nested
            queue_length = 1 if is_memory_bound else _QUEUED_ITEMS_PER_WORKER * worker_count
            yield from map_in_threads(run_in_worker, items, worker_count, queue_length)
