"""A padded example gives the result that plain PyTorch gives for it alone and unpadded."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from cavcore import InputError, Tcav
from integration.extraction.sequence_models import (
    CLASS_INDEX,
    LAYERS,
    OTHER_TOKENS,
    TOKENS,
    VOCABULARY_SIZE,
    WIDTH,
    WRAPPERS,
    Masked,
    build_model,
    compute_rows,
    pad_rows,
    run_paired_study,
    run_single_example,
    split_rows,
)


@settings(max_examples=25)
@given(
    name=st.sampled_from(list(LAYERS)),
    wrapper=st.sampled_from(list(WRAPPERS)),
    rows=st.lists(
        st.lists(st.integers(1, VOCABULARY_SIZE - 1), min_size=1, max_size=5),
        min_size=1,
        max_size=4,
    ),
    left_fraction=st.sampled_from([1.0, 0.5, 0.0]),
    extra_length=st.integers(0, 3),
    batch_size=st.sampled_from([None, 1, 3]),
    pooling=st.sampled_from(["mean", "last", "flatten"]),
)
def test_rows_are_independent_of_padding_batch_and_wrapper(
    name, wrapper, rows, left_fraction, extra_length, batch_size, pooling
):
    model, layer, (wrap, prefix) = build_model(name), LAYERS[name], WRAPPERS[wrapper]
    padded = pad_rows(rows, left_fraction, extra_length)
    inputs = tuple(padded.values()) if wrapper == "renaming" else padded
    tcav = Tcav(wrap(model), prefix + layer, batch_size, "logit", pooling=pooling)
    _, activations, gradients = compute_rows(model, layer, split_rows(rows))
    for actual, expected, reduce in [
        (tcav.activations(inputs), activations, np.mean),
        (tcav.gradients(inputs, CLASS_INDEX), gradients, np.sum),
    ]:
        if pooling == "flatten":
            is_token = padded["attention_mask"].bool().numpy()
            assert not actual[~is_token].any()
            actual, expected = actual[is_token], np.concatenate(expected)
        else:
            expected = [reduce(row, 0) if pooling == "mean" else row[-1] for row in expected]
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@settings(max_examples=8)
@given(
    name=st.sampled_from(list(LAYERS)),
    wrapper=st.sampled_from([key for key in WRAPPERS if key != "renaming"]),
    left_fractions=st.tuples(*[st.sampled_from([1.0, 0.5, 0.0])] * 2),
    batch_size=st.sampled_from([None, 1]),
)
def test_gaps_and_effects_are_independent_of_padding(name, wrapper, left_fractions, batch_size):
    model, layer, (wrap, prefix) = build_model(name), LAYERS[name], WRAPPERS[wrapper]
    (after, concept, _), (before, negatives, _) = (
        compute_rows(model, layer, split_rows(rows)) for rows in (OTHER_TOKENS, TOKENS)
    )
    shift = torch.tensor(
        np.mean([a.mean(0) - b.mean(0) for a, b in zip(concept, negatives, strict=True)], 0)
    )
    shifted_logits = [
        run_single_example(model, layer, inputs, shift)[0].item() for inputs in split_rows(TOKENS)
    ]
    tables = run_paired_study(
        wrap(model),
        prefix + layer,
        pad_rows(OTHER_TOKENS, left_fractions[0], extra_length=2),
        pad_rows(TOKENS, left_fractions[1]),
        run={"batch_size": batch_size},
        **({"pooling": "mean"} if name == "gpt" else {}),  # the default for the others
    ).tables
    assert tables["findings"].gap.item() == pytest.approx(
        np.mean(after) - np.mean(before), abs=1e-4
    )
    assert tables["effects"].effect.item() == pytest.approx(
        np.mean(shifted_logits) - np.mean(before), abs=1e-4
    )


def test_flattened_shift_is_added_at_token_positions():
    model, rows = build_model("recurrent"), [row for row in TOKENS if len(row) == 3]
    edited = [[*row[:2], 2] for row in rows]
    concept, negatives = (pad_rows(side, 1.0, extra_length=2) for side in (edited, rows))
    shift = (model.embed(torch.tensor(edited)) - model.embed(torch.tensor(rows))).mean(0)
    changes = [
        (
            run_single_example(model, "embed", inputs, shift)[0]
            - run_single_example(model, "embed", inputs)[0]
        ).item()
        for inputs in split_rows(rows)
    ]
    effects = run_paired_study(model, "embed", concept, negatives, pooling="flatten").tables[
        "effects"
    ]
    assert effects.effect.item() == pytest.approx(np.mean(changes), abs=1e-5)


@pytest.mark.parametrize("layer", ["encoder.block.0", "decoder.block.0"])
@pytest.mark.parametrize("has_decoder_mask", [False, True])
def test_encoder_and_decoder_use_separate_masks(layer, has_decoder_mask):
    torch.manual_seed(0)
    sizes = {"d_model": WIDTH, "d_kv": 2, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=VOCABULARY_SIZE, **sizes)
    ).eval()
    answers = TOKENS[::-1] if has_decoder_mask else [[1, 5, 6, row[0]] for row in TOKENS]

    def join_inputs(questions, answers):
        decoder = {f"decoder_{key}": part for key, part in pad_rows(answers, 0.5).items()}
        if not has_decoder_mask:
            del decoder["decoder_attention_mask"]
        return pad_rows(questions) | decoder

    examples = [join_inputs([q], [a]) for q, a in zip(TOKENS, answers, strict=True)]
    _, activations, gradients = compute_rows(model, layer, examples)
    tcav, inputs = Tcav(model, layer, 64, "logit", task="next_token"), join_inputs(TOKENS, answers)
    actual = tcav.gradients(inputs, CLASS_INDEX)
    mask = inputs.get("decoder_" * layer.startswith("decoder") + "attention_mask")
    is_token = np.ones(actual.shape[:2], bool) if mask is None else mask.bool().numpy()
    np.testing.assert_allclose(actual[is_token], np.concatenate(gradients), atol=1e-4)
    tcav.pooling = "mean"
    expected = [row.mean(0) for row in activations]
    np.testing.assert_allclose(tcav.activations(inputs), expected, atol=1e-4)


class FixedLength(Masked):
    def forward(self, ids, attention_mask):
        hidden = self.embed(ids).view(len(ids), WIDTH, WIDTH)
        return self.pool(hidden + self.positions, attention_mask)


class Inverted(Masked):
    def forward(self, ids, attention_mask):
        return self.pool(self.encode(ids), 1 - attention_mask)


class Indexed(Masked):
    def forward(self, ids, attention_mask, index):
        return self.head(
            self.encode(ids)[torch.arange(len(ids)), index.clamp(max=ids.shape[1] - 1)]
        )


class Unnamed(Masked):
    def forward(self, ids, mask):
        return self.pool(self.encode(ids), mask)


class TwoInputs(Masked):
    def forward(self, context, ids, attention_mask):
        return self.pool(self.encode(ids) + context.sum(1)[:, None, None], attention_mask)


def test_padding_that_cannot_be_removed_safely_raises():
    ids, mask = pad_rows([[3, 4], [5, 6]], 1.0, extra_length=2).values()
    for model, inputs, message in [
        (FixedLength(), (ids, mask), "Pad on the right, or set `mask: none`"),
        (Inverted(), (ids, 1 - mask), "`padding_mask: attention_mask`"),
        (Indexed(), (ids, mask, torch.tensor([2, 2])), "'index' may hold positions"),
        (Unnamed(), (ids, mask), "`mask: mask`"),
    ]:
        with pytest.raises(InputError, match=message):
            Tcav(model, "embed").gradients(inputs, CLASS_INDEX)


@pytest.mark.parametrize(("left_fraction", "mask"), [(0.0, None), (1.0, "none")])
def test_a_model_of_fixed_length_keeps_its_padding(left_fraction, mask):
    model, inputs = FixedLength(), tuple(pad_rows(TOKENS, left_fraction).values())
    actual = Tcav(model, "head", mask=mask).activations(inputs)
    np.testing.assert_allclose(actual, model(*inputs).detach(), atol=1e-6)


def test_a_model_that_reads_position_0_gets_its_first_real_token():
    class FirstToken(Masked):
        def forward(self, ids, attention_mask):
            return self.head(self.embed(ids)[:, 0])

    model, (ids, mask) = FirstToken(), pad_rows(TOKENS, 1.0).values()
    expected = model(*pad_rows(TOKENS).values()).detach()
    np.testing.assert_allclose(Tcav(model, "head").activations((ids, mask)), expected, atol=1e-6)


def test_unrelated_input_with_the_mask_length_is_not_trimmed():
    model, context = TwoInputs(), torch.rand(len(TOKENS), WIDTH)
    actual = Tcav(model, "head").activations((context, *pad_rows(TOKENS, 1.0).values()))
    np.testing.assert_allclose(actual, model(context, *pad_rows(TOKENS).values()).detach(), 1e-4)
