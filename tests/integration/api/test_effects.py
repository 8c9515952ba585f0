"""Effects and their intervals, compared with independently computed values.

A step is the change in the output when a layer is shifted by the concept's mean difference. A gap
is the difference between the mean outputs on the concept and on its negatives.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn

from cavcore import InputError, plan_direction, run_study, significance

RNG = np.random.default_rng(0)
POOL = torch.from_numpy(RNG.standard_normal((300, 4), np.float32))
EXAMPLES = torch.from_numpy(RNG.standard_normal((60, 4), np.float32))
SHIFT = torch.tensor([1.5, 0, 0, 0])
# For tests that read only the text of a report.
FAST_REPORT_OPTIONS = {
    "cav": {"methods": "dom"},
    "variability": {"n_random": [10, 50], "draws": 3, "repeats": 2},
    "figures": {"dpi": 30},
}


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_network(scale=1.0):
    """Return a fixed classifier. `scale` rescales layer 0 without changing the output."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    model[0].weight.data *= scale
    model[0].bias.data *= scale
    model[1].weight.data /= scale
    return model.requires_grad_(False)


def center_logits(logits):
    return logits - logits.mean(1, keepdim=True)


def make_linear_model(*weights):
    """Return a model whose only logit is the weighted sum of its inputs."""
    model = nn.Sequential(nn.Identity(), nn.Linear(len(weights), 1, bias=False))
    model[1].weight.data = torch.tensor([weights]).float()
    return model


def run_effect_study(concepts, model=None, pool=POOL, **options):
    config = {"layers": ["0"], "classes": {"k": {"index": 1}}} | options
    return run_study(
        model=make_network() if model is None else model, random=pool, concepts=concepts, **config
    )


def get_finding(*arguments, **options):
    return run_effect_study(*arguments, **options).tables["findings"].iloc[0]


def test_the_step_and_the_gap_match_direct_forward_passes():
    model, concept = make_network(), EXAMPLES + SHIFT
    tables = run_effect_study({"c": concept}, layers=["2", "0"], effects={"examples": 300}).tables
    for split, row in zip((3, 1), tables["effects"].itertuples(), strict=True):
        encoder, head = model[:split], model[split:]
        shift = encoder(concept).mean(0) - encoder(POOL).mean(0)
        changes = center_logits(head(encoder(POOL) + shift) - model(POOL))
        assert row.effect == pytest.approx(changes[:, 1].mean().item(), rel=1e-4)
        top = tables["top_classes"].query(f"layer == '{row.layer}'")
        assert list(top["index"]) == changes.mean(0).argsort(descending=True).tolist()
    finding = tables["findings"].iloc[0]
    interval = stats.ttest_ind(
        center_logits(model(concept))[:, 1], center_logits(model(POOL))[:, 1], equal_var=False
    ).confidence_interval()
    assert (finding.gap_low, finding.gap_high) == pytest.approx(interval, rel=1e-4)
    assert (finding.evidence, finding.effect) == ("unpaired", finding.gap)


@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_batch_padding_does_not_change_an_interval(batch_size):
    """In a linear model, the step and the gap have the same sampling error."""
    options = {"effects": {"examples": 5}, "run": {"batch_size": batch_size}}
    tables = run_effect_study(
        {"c": EXAMPLES + SHIFT}, make_linear_model(2, -1, 0, 3), **options
    ).tables
    step, finding = tables["effects"].iloc[0], tables["findings"].iloc[0]
    expected = pytest.approx((finding.gap_low, finding.gap_high), rel=1e-4)
    assert (step.effect_low, step.effect_high) == expected


def test_given_and_edited_pairs_give_the_paired_t_interval():
    model, negatives = make_network(), POOL[:200]
    interval = stats.ttest_rel(
        *(center_logits(model(x))[:, 1] for x in (negatives + SHIFT, negatives))
    ).confidence_interval()
    Path("edits.py").write_text("def shift(x):\n    x[0] += 1.5\n    return x")
    for concept in (
        {"examples": negatives + SHIFT, "negatives": negatives, "paired": True},
        {"edit": lambda x: x + SHIFT},
        {"edit": "edits.py:shift"},
    ):
        finding = get_finding({"c": concept}, pool=negatives)
        assert (finding.effect_low, finding.effect_high) == pytest.approx(interval, rel=1e-4)
        assert finding.evidence == "paired"
    assert POOL[:, 0].mean().abs() < 0.2  # the in-place edit did not modify the caller's data


class TokenModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(2, 5), nn.Linear(5, 3)

    def forward(self, x, attention_mask, shift=0):
        hidden = (self.body(x) + shift).tanh() * attention_mask[..., None]
        return self.head((hidden * torch.tensor([1.0, 2, 3, 4])[:, None]).sum(1))


@pytest.mark.parametrize("pooling", ["mean", "max", "cls", "last"])
def test_a_pooled_shift_is_added_at_the_pooled_tokens(pooling):
    model, mask = TokenModel().requires_grad_(False), torch.tensor([1, 1, 1, 0]).repeat(20, 1)
    pool, concept = POOL[:40].reshape(20, 4, 2), EXAMPLES[:40].reshape(20, 4, 2) + 1
    pool_tokens = {
        "mean": lambda h: h.mean(1),
        "max": lambda h: h.amax(1),
        "cls": lambda h: h[:, 0],
        "last": lambda h: h[:, 2],
    }[pooling]
    shift = (pool_tokens(model.body(concept)[:, :3]) - pool_tokens(model.body(pool)[:, :3])).mean(0)
    is_pooled = torch.tensor({"cls": [1, 0, 0, 0], "last": [0, 0, 1, 0]}.get(pooling, [1, 1, 1, 0]))
    changes = model(pool, mask, is_pooled[:, None] * shift) - model(pool, mask)
    expected = center_logits(changes)[:, 1].mean()
    sets = [{"x": x, "attention_mask": mask} for x in (pool, concept)]
    results = run_effect_study({"c": sets[1]}, model, sets[0], layers=["body"], pooling=pooling)
    assert results.tables["effects"].effect.item() == pytest.approx(expected.item(), rel=1e-4)


def test_the_shift_can_be_added_to_the_examples_of_each_class():
    model, concept = make_network(), EXAMPLES + SHIFT
    classes = {"a": {"index": 0, "examples": POOL[:9]}, "b": {"index": 2, "examples": POOL[9:30]}}
    tables = run_effect_study(
        {"c": concept, "d": EXAMPLES}, classes=classes, effects={"add_to": "class"}
    ).tables
    shift = concept.mean(0) - POOL.mean(0)  # the first layer is linear
    expected = [
        center_logits(model(c["examples"] + shift) - model(c["examples"]))[:, c["index"]].mean()
        for c in classes.values()
    ]
    assert list(tables["effects"].effect[:2]) == pytest.approx(np.array(expected), rel=1e-4)


@cache
def compute_rescaled_tables(scale):
    concepts = {"real": EXAMPLES + SHIFT, "none": EXAMPLES}
    return run_effect_study(concepts, make_network(scale)).tables


@pytest.mark.parametrize("scale", [1e-4, 3e-3, 0.3, 7.0, 300.0, 1e4])
def test_effects_are_invariant_to_rescaling_a_layer(scale):
    unscaled, scaled = compute_rescaled_tables(1.0), compute_rescaled_tables(scale)
    for name in ("findings", "effects"):
        pd.testing.assert_frame_equal(unscaled[name], scaled[name], rtol=2e-3, atol=1e-5)


def test_the_false_positive_rate_is_nominal_for_unused_concepts():
    """Test 300 separable concepts without an effect, both with a model and with stored arrays."""
    weights, by_model, by_arrays = np.array([0, 1, -2, 0.5]), [], []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        pool = rng.standard_normal((1000, 4))
        concepts = {k: rng.standard_normal((200, 4)) + 3 * SHIFT.numpy() for k in range(30)}
        by_model += list(
            run_effect_study(concepts, make_linear_model(*weights), pool).tables["effects"].p_value
        )
        gradients = weights * rng.uniform(0.5, 1.5, (100, 4))
        stored = run_effect_study(
            concepts, {"source": "activations"}, pool, classes={"k": gradients}
        )
        by_arrays += list(stored.tables["effects"].p_value)
    for p_values in (by_model, by_arrays):
        assert 0.02 < np.mean(np.array(p_values) <= 0.05) < 0.085


def test_duplicates_count_once():
    once, four_times = (
        get_finding({"c": EXAMPLES[:15].repeat(copy_count, 1)}) for copy_count in (1, 4)
    )
    for column in ("effect_low", "effect_high", "gap_low", "gap_high"):
        assert four_times[column] == pytest.approx(once[column], rel=1e-4)


def test_the_first_order_effect_of_arrays_matches_the_delta_method():
    gradients, concept = np.random.default_rng(1).normal(0.5, 1, (40, 4)), EXAMPLES + SHIFT
    result = significance(concept, POOL, gradients, permutations=9)
    mean, shift = gradients.mean(axis=0), (concept.mean(0) - POOL.mean(0)).numpy()
    parts = concept.numpy() @ mean, POOL.numpy() @ mean, gradients @ shift
    assert result.effect == pytest.approx(mean @ shift, rel=1e-5)
    half_width = 1.96 * np.sqrt(sum(stats.sem(part) ** 2 for part in parts))
    assert result.effect_high - result.effect == pytest.approx(half_width, rel=0.04)


def test_a_negligible_finding_needs_the_model_and_not_only_a_layer():
    ignored = {"c": {"examples": EXAMPLES + SHIFT, "negatives": EXAMPLES, "paired": True}}
    assert get_finding(ignored, make_linear_model(0, 1, 1, 1)).verdict == "negligible"
    stored = run_effect_study(
        ignored, {"source": "activations"}, classes={"k": np.tile([0, 1, 1, 1], (5, 1))}
    )
    assert stored.tables["effects"].verdict.item() == "negligible"
    finding = stored.tables["findings"].iloc[0]
    assert (finding.verdict, finding.evidence) == ("unclear", "first order")


def test_an_effect_that_skips_the_layer_is_detected():
    class SkipConnectionModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.side = nn.Identity()

        def forward(self, x):
            return 0.01 * self.side(x[:, 1:]).sum(1) + x[:, 0]

    tables = run_effect_study(
        {"c": EXAMPLES + SHIFT}, SkipConnectionModel(), layers=["side"]
    ).tables
    assert tables["effects"].verdict.item() == "negligible"
    finding = tables["findings"].iloc[0]
    assert (finding.verdict, finding.effect) == ("associated", finding.gap)


def make_people_table(row_count=3000):
    rng = np.random.default_rng(0)
    female = rng.random(row_count) < 0.4
    hours = rng.normal(40, 5, row_count) - 6 * female
    title = np.where(female, "Ms", "Mr")
    return pd.DataFrame(
        {"female": female, "title": title, "hours": hours, "age": rng.integers(20, 60, row_count)}
    )


def test_a_table_column_has_a_direct_and_an_indirect_effect():
    frame, concepts = make_people_table(), {"women": {"where": {"female": True}, "limit": 1000}}
    without_column = run_effect_study(
        concepts, {"module": make_linear_model(0.2, 0.01), "columns": ["hours", "age"]}, frame
    )
    finding = without_column.tables["findings"].iloc[0]
    assert (finding.effect, finding.verdict, finding.related_columns) == (0, "negligible", "title")
    assert finding.gap_low < -1.2 < finding.gap_high
    assert "does not read female" in repr(without_column)
    assert "lower than the others, through other columns" in repr(without_column)
    biased = {"module": make_linear_model(0.2, -0.7), "columns": ["hours", "female"]}
    assert get_finding(concepts, biased, frame).effect == pytest.approx(-0.7, abs=1e-5)
    concepts["women"]["paired"] = False
    unpaired = run_effect_study(concepts, biased, frame)
    assert unpaired.tables["findings"].effect.item() == pytest.approx(0.6 * -1.9, abs=0.15)
    assert "lowers" not in repr(unpaired)


def test_attributes_are_adjusted_for_each_other():
    rng = np.random.default_rng(0)
    smiling = rng.random(900) < 0.5
    labels = {"smiling": smiling, "glasses": rng.random(900) < np.where(smiling, 0.85, 0.1)}
    frame = pd.DataFrame(labels).astype(int).assign(noise=rng.standard_normal(900))
    frame["signed"] = 2 * frame.glasses - 1
    model = {"module": make_linear_model(2, 0, 0.3), "columns": ["smiling", "glasses", "noise"]}
    attributes = {"examples": frame, "columns": ["signed", "smiling"]}
    results = run_effect_study({}, model, frame, attributes=attributes)
    findings = results.tables["findings"].set_index("concept")
    assert (findings.evidence == "adjusted").all()
    for name, expected in (("smiling", 2), ("signed", 0)):
        assert findings.effect_low[name] < expected < findings.effect_high[name] < expected + 0.3
    with pytest.raises(InputError, match=r"attributes: .*'noise' must hold 1 and 0"):
        run_effect_study({}, model, frame, attributes=attributes | {"columns": ["noise"]})


def test_class_confounding_is_reported_and_matched_negatives_remove_it():
    model, class_examples = make_linear_model(0, 3, 0, 0), POOL[POOL[:, 1] > 0.3]
    confounded = run_effect_study({"mark": class_examples[:50] + SHIFT}, model)
    assert "give it negatives of the same class" in repr(confounded)
    matched = get_finding(
        {"mark": {"examples": class_examples[:50] + SHIFT, "negatives": class_examples[50:]}}, model
    )
    assert (confounded.tables["findings"].verdict.item(), matched.verdict) == (
        "associated",
        "unclear",
    )


def test_more_examples_are_not_advised_for_a_concept_that_no_layer_encodes():
    results = run_effect_study(
        {"noise": EXAMPLES}, classes={"k": {"index": 1, "examples": POOL}}, **FAST_REPORT_OPTIONS
    )
    assert results.tables["uncertainty"].advice.item() == "no layer encodes the concept"
    html = results.report().read_text()
    assert "more of them will not help" in html
    assert "would settle it" not in html


def test_a_study_without_class_examples_has_a_report():
    results = run_effect_study({"c": EXAMPLES + SHIFT, "d": EXAMPLES}, **FAST_REPORT_OPTIONS)
    assert results.tables["scores"].empty
    assert "<b>c</b>" in results.report().read_text()


def test_direction_stability_includes_the_sampling_of_concept_examples():
    def draw_concept(seed):
        rng = np.random.default_rng(seed)
        return rng.standard_normal((40, 50)) + np.eye(50)[0] * 2

    pool = np.random.default_rng(100).standard_normal((5000, 50))
    shifts = np.array([draw_concept(seed).mean(axis=0) for seed in range(60)])
    shifts /= np.linalg.norm(shifts, axis=1, keepdims=True)
    plans = [plan_direction(draw_concept(s), pool, method="dom", n_random=2000) for s in range(8)]
    assert min(plan["cosine_now"] for plan in plans) > 0.99
    mean_cosine = np.mean([plan["cosine_across_examples"] for plan in plans])
    assert mean_cosine == pytest.approx((shifts[:30] @ shifts[30:].T).mean(), abs=0.05)


@pytest.mark.parametrize(
    ("concept", "message"),
    [
        (
            {"examples": EXAMPLES, "negatives": POOL, "paired": True},
            "60 examples and 300 negatives",
        ),
        ({"examples": EXAMPLES, "paired": True}, "needs the 'negatives'"),
        ({"examples": EXAMPLES, "negatives": "nowhere"}, "concepts.c.negatives: nowhere does not"),
        ({"edit": lambda x: None}, "returns None"),
        ({"edit": lambda x: 1 / 0}, "concepts.c.edit failed: ZeroDivisionError"),
        ({"edit": "missing.py:f"}, "concepts.c.edit: missing.py:f failed"),
        ({"edit": abs, "negatives": POOL}, "makes its own pairs"),
    ],
)
def test_invalid_pairing_options_are_rejected(concept, message):
    with pytest.raises(InputError, match=message):
        run_effect_study({"c": concept})


def test_a_row_edit_may_respell_a_column_but_must_return_a_dict():
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))
    config = {
        "model": {"module": model, "columns": ["age"]},
        "layers": [0],
        "classes": {"k": {"index": 1}},
    }
    config["random"] = pd.DataFrame({"age": np.arange(9.0)})
    concept = {"edit": lambda row: row | {"Age": row["age"] + 1}}
    effect = run_study(concepts={"c": concept}, **config).tables["findings"].effect.item()
    assert effect == pytest.approx((model[1].weight @ model[0].weight).item(), rel=1e-4)
    with pytest.raises(InputError, match="must return the type of its argument, dict, not list"):
        run_study(concepts={"c": {"edit": lambda row: [row]}}, **config)
