"""Whether a finding is based on pairs or on a layer, and on which layer."""

import h5py
import numpy as np
import pytest
from torch import nn

from cavcore import InputError, run_study
from function_models import (
    BASE_CONFIG,
    CONCEPT_SHIFT,
    FunctionModel,
    draw_rows,
    get_finding,
    get_first_feature,
    make_pairs,
)


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_pairs_are_validated_by_their_inputs_if_the_layer_encodes_only_the_concept():
    model, negatives = (
        nn.Sequential(FunctionModel(lambda x: x[:, :1]), nn.Linear(1, 1)),
        draw_rows(30),
    )
    pairs = make_pairs(negatives) | {
        "examples": np.c_[draw_rows(30, 1)[:, :1] + 3, negatives[:, 1:]]
    }
    config = {"layers": "0", "classes": {"y": {"index": 1}}, "concepts": {"c": pairs}}
    assert (
        run_study(config, model=model, random=negatives).tables["findings"].evidence.item()
        == "paired"
    )


def test_unrelated_sets_are_rejected_as_pairs():
    concept = make_pairs(draw_rows(50)) | {"negatives": draw_rows(50, 1)}
    with pytest.raises(InputError, match=r"concepts\.c: `paired` is true, but at every layer"):
        get_finding(get_first_feature, concept)


def test_the_summary_names_the_layer_of_a_finding():
    class SkipConnectionModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Identity()

        def forward(self, x):
            return self.layer(x[:, :2])[:, 0] + 10 * x[:, 2]

    config = BASE_CONFIG | {"random": draw_rows(300)}
    results = run_study(
        config,
        model=SkipConnectionModel(),
        concepts={"c": draw_rows(100, 2) - np.roll(CONCEPT_SHIFT, -1)},
    )
    finding = results.tables["findings"].iloc[0]
    assert finding.from_layer == "layer"
    assert f"a shift at the layer “layer” that makes “y” {-finding.effect:.2f} (" in repr(results)
    assert f"difference in the output is {finding.gap:+.2f}".replace("-", "−") in repr(results)


@pytest.mark.parametrize("names", [["block2", "block10"], ["stem", "head"]])
def test_stored_layers_are_not_ordered_alphabetically(names):
    groups = {"p": "activations", "c": "activations", "y": "gradients"}
    for seed, (file, group) in enumerate(groups.items()):
        with h5py.File(f"{file}.h5", "w") as stored:
            for name in names:
                stored[f"{group}/{name}"] = draw_rows(30, seed)
    config = {"model": {"source": "activations"}, "random": "p.h5", "concepts": {"c": "c.h5"}}
    config["classes"] = {"y": "y.h5"}
    assert run_study(config, layers=names).tables["findings"].from_layer.item() == names[-1]
    if names[0] == "stem":
        with pytest.raises(InputError, match="does not keep their order"):
            run_study(config, layers="*")
    else:
        assert run_study(config, layers="*").tables["findings"].from_layer.item() == names[-1]
