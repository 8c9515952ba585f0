"""Thread budgets of nested parallel maps, and the per-thread cache of Gram matrices."""

import time

import numpy as np
import pytest

from cavcore.linalg import parallel
from cavcore.linalg.spaces import FeatureSpace
from cavcore.linalg.stack import RowBlock, RowStack
from oracles import make_layer


@pytest.fixture(autouse=True)
def use_sixteen_threads(monkeypatch):
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 16)


@pytest.mark.parametrize(
    ("task_count", "max_workers", "expected_budget"), [(9, 4, 4), (2, 4, 8), (9, 1, 16), (0, 4, 0)]
)
def test_nested_map_divides_threads_and_preserves_order(task_count, max_workers, expected_budget):
    def run_task(k):
        time.sleep(0.002 * (task_count - k))  # later tasks finish first
        inner_budgets = parallel.map_parallel(lambda _: parallel.get_thread_budget(), range(40))
        return k, parallel.get_thread_budget(), set(inner_budgets)

    results = list(
        parallel.map_parallel(run_task, iter(range(task_count)), max_workers, is_nested=True)
    )
    assert results == [(k, expected_budget, {1}) for k in range(task_count)]


def test_each_thread_caches_its_gram_matrix():
    _, pool = make_layer(100, 5, 300)
    space = FeatureSpace(RowStack([RowBlock("pool", pool)]))

    def is_gram_cached(k):
        view = space.restrict_to_rows(np.arange(30 * k, 30 * k + 30))
        gram = view.gram
        time.sleep(0.01)
        rows = pool[view.active_indices] - space.centre
        np.testing.assert_allclose(gram, rows @ rows.T)
        return view.gram is gram

    assert all(parallel.map_parallel(is_gram_cached, range(8), 4, is_nested=True))
