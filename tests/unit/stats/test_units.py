"""Sampling units and the intervals that count them, on arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cavcore.concepts.sampling_units import sketch_rows
from cavcore.datasets.design import InputProfile
from cavcore.extraction.metadata import SetMetadata
from cavcore.stats.effects import Comparison
from cavcore.stats.records import ClassEffect
from cavcore.stats.units import (
    GroupedRows,
    PoolProfile,
    detect_units,
    join_labels,
    normalize_labels,
)
from cavcore.stats.verdicts import add_test_results

TRIAL_COUNT = 2000


def compute_results(comparison, values, labels):
    """Return the p-values and the interval limits. Each column of `values` is one trial."""
    estimates = comparison.estimate_effect(values, labels).split_by_class()
    tested = add_test_results([ClassEffect("", estimate, 0) for estimate in estimates], 0.05)
    return np.array([[test.p_value, test.effect_low, test.effect_high] for _, test in tested]).T


def find_units(points, pool=None):
    return detect_units(
        points, InputProfile(), PoolProfile(lambda: points if pool is None else pool)
    )


def make_comparison(concept_count, negative_count, paired=False):
    rows = np.arange(concept_count + negative_count)
    return Comparison(rows[:concept_count], rows[concept_count:], paired)


@pytest.mark.parametrize(
    "design", ["skewed", "skewed pairs", "four pairs", "oversampled", "crossed pairs"]
)
def test_false_positive_rate_stays_near_the_level(design):
    rng = np.random.default_rng(0)

    def draw_by_unit(labels):
        return rng.standard_normal((labels.max() + 1, TRIAL_COUNT))[labels]

    if design == "skewed":
        comparison, labels = make_comparison(20, 500), np.arange(520)
        values = np.exp(1.5 * draw_by_unit(labels))
    elif design == "oversampled":
        comparison, labels = make_comparison(200, 800), np.arange(605).repeat([1] * 600 + [80] * 5)
        values = draw_by_unit(labels)
    elif design == "crossed pairs":
        comparison = make_comparison(200, 200, True)
        labels = np.r_[np.arange(200) % 20, 20 + np.arange(200) // 10]
        values = draw_by_unit(labels)
    else:
        count = 4 if design == "four pairs" else 20
        comparison, labels = make_comparison(count, count, True), np.arange(2 * count)
        values = np.zeros((2 * count, TRIAL_COUNT))
        skewed = rng.lognormal(0, 1.5, (count, TRIAL_COUNT)) - np.exp(1.125)
        values[:count] = rng.uniform(-1, 1, skewed.shape) if count == 4 else skewed
    p_values, low, high = compute_results(comparison, values, labels)
    assert np.mean(p_values <= 0.05) < 0.065
    np.testing.assert_array_equal(p_values <= 0.05, (low > 0) | (high < 0))


def test_a_small_sample_of_a_skewed_output_still_shows_a_real_effect():
    values = np.random.default_rng(0).lognormal(0, 1, (550, 200))
    values[:50] *= 3
    p_values, *_ = compute_results(make_comparison(50, 500), values, np.arange(550))
    assert np.mean(p_values <= 0.05) > 0.9


@given(st.integers(0, 1000), st.integers(2, 30), st.integers(5, 100), st.floats(-6, 6))
def test_near_duplicates_are_found_at_any_scale(seed, group_size, width, power):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(15).repeat(group_size))
    points = rng.standard_normal((15, width))[labels] + rng.normal(0, 0.005, (len(labels), width))
    points[:, 0] *= 1000
    detected = find_units(10**power * (points + 50))
    np.testing.assert_array_equal(normalize_labels(detected), normalize_labels(labels))


def test_near_duplicates_are_found_beyond_the_sample_of_a_large_set():
    rng, labels = np.random.default_rng(0), np.arange(6000) % 100
    points = rng.standard_normal((100, 8))[labels] + rng.normal(0, 0.02, (6000, 8))
    np.testing.assert_array_equal(normalize_labels(find_units(points)), labels)


@pytest.mark.parametrize("class_count", [1, 2, 10, 20])
def test_independent_examples_of_distinct_classes_stay_separate(class_count):
    rng = np.random.default_rng(0)
    points, pool = (
        3 * np.eye(32)[np.arange(count) % class_count] + rng.normal(0, 0.2, (count, 32))
        for count in (200, 1000)
    )
    assert len(set(find_units(points, pool))) == 200
    assert len(set(find_units(pool))) == 1000


@pytest.mark.parametrize("sizes", [[40] * 5, [100] + [1] * 100])
def test_large_clusters_are_duplicates_unless_the_pool_has_classes(sizes):
    rng, labels = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes)
    centers, noise = rng.standard_normal((len(sizes), 12)), 0.1 if len(sizes) == 5 else 0.01
    points, with_classes = (centers[labels] + rng.normal(0, s, (200, 12)) for s in (noise, 0.1))
    detected = find_units(points, rng.standard_normal((200, 12)))
    np.testing.assert_array_equal(normalize_labels(detected), labels)
    assert len(set(find_units(points, with_classes))) == 200


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=12))
def test_joined_labels_are_the_transitive_closure(rows):
    first, second = np.array(rows).T
    linked = (first[:, None] == first) | (second[:, None] == second)
    expected = np.linalg.matrix_power(linked, len(rows))
    joined = join_labels(first, second)
    np.testing.assert_array_equal(joined[:, None] == joined, expected)


def test_resampling_draws_whole_units():
    labels = np.array([7, 3, 7, 5, 3, 7])
    drawn = GroupedRows.from_labels(np.arange(6), labels).resample(np.random.default_rng(1))
    counts = np.bincount(drawn, minlength=6)
    assert counts[0] == counts[2] == counts[5]
    assert counts[1] == counts[4]
    assert counts[0] + counts[1] + counts[3] == 3


@pytest.mark.parametrize(("shape", "axis"), [((20, 30, 31), 0), ((700, 20), 1), ((9, 20, 50), 1)])
def test_a_sketch_sums_each_channel_over_its_positions(shape, axis):
    values = np.random.default_rng(0).standard_normal((1000, *shape), np.float32)
    metadata = SetMetadata(role="random", name="", examples=1000, shape=shape, channel_axis=axis)
    expected = np.moveaxis(values, axis + 1, 1).reshape(1000, 20, -1).sum(axis=2)
    np.testing.assert_allclose(sketch_rows(metadata, values.reshape(1000, -1)), expected, atol=1e-3)
