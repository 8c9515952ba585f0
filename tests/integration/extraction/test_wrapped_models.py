"""A wrapper module preserves the labels and the masks of the model inside it."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from cavcore import InputError, Tcav
from integration.extraction.sequence_models import (
    CLASS_INDEX,
    LAYERS,
    OTHER_TOKENS,
    TOKENS,
    WRAPPERS,
    Variadic,
    build_model,
    compute_rows,
    pad_rows,
    run_paired_study,
    split_rows,
)


def test_a_wrapper_keeps_the_labels_unless_it_changes_the_logits():
    class Reversing(Variadic):
        def forward(self, **inputs):
            return self.inner(**inputs).logits.flip(1)

    model, sets = build_model("bert"), (pad_rows(OTHER_TOKENS), pad_rows(TOKENS))
    layer, classes = f"inner.{LAYERS['bert']}", {"k": {"label": "good"}}
    expected = (model(**sets[0]).logits - model(**sets[1]).logits)[:, CLASS_INDEX].mean().item()
    findings = run_paired_study(Variadic(model), layer, *sets, classes=classes).tables["findings"]
    assert findings.gap.item() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="has no labels"):
        run_paired_study(Reversing(model), layer, *sets, classes=classes)


@pytest.mark.parametrize("wrapper", ["adapter", "nested"])
def test_a_dataset_keeps_its_mask_behind_a_wrapper(wrapper):
    model, (wrap, prefix), padded = build_model("recurrent"), WRAPPERS[wrapper], pad_rows(TOKENS, 1)
    items = [{key: part[k] for key, part in padded.items()} | {"id": "a"} for k in range(6)]
    if wrapper == "nested":
        items = TensorDataset(*padded.values(), torch.zeros(6, 3))
    expected = [row.mean(0) for row in tuple(compute_rows(model, "embed", split_rows(TOKENS)))[1]]
    actual = Tcav(wrap(model), prefix + "embed", pooling="mean").activations(items)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
