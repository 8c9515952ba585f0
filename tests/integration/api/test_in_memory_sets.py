"""Example sets may be arrays, lists, DataFrames, datasets or data loaders."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from cavcore import InputError, Tcav, run_study
from in_memory_studies import POOL, QUICK_OPTIONS, assert_same_scores, build_mlp, run_mlp_study

LABELS = torch.arange(40) % 2


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tensor_results():
    return run_mlp_study()


class IterablePool(IterableDataset):
    def __iter__(self):
        return zip(POOL, LABELS, strict=True)


@pytest.mark.parametrize(
    "pool",
    [
        POOL.numpy(),
        POOL.double().requires_grad_(),
        POOL.tolist(),
        list(POOL),
        (row for row in POOL),
        TensorDataset(POOL),
        TensorDataset(POOL, LABELS),
        TensorDataset(POOL, nn.functional.one_hot(LABELS)),
        [(row, "cat") for row in POOL],
        [{"input": row, "label": 1, "file": "a.png"} for row in POOL],
        [{"image": row, "label": 1} for row in POOL],
        POOL.flip(0).numpy()[::-1],
        IterablePool(),
        DataLoader(IterablePool(), 6),
        DataLoader(TensorDataset(POOL, LABELS), 6, shuffle=True, drop_last=True),
        DataLoader(POOL.repeat(2, 1), 6, sampler=SubsetRandomSampler(range(40))),
        DataLoader(POOL / 2, 6, collate_fn=lambda rows: (2 * torch.stack(rows), [0] * len(rows))),
    ],
)
def test_any_container_gives_the_same_scores(pool, tensor_results):
    assert_same_scores(run_mlp_study(pool), tensor_results)


def test_images_as_objects_paths_or_a_directory():
    pixels = np.random.default_rng(0).integers(0, 256, (12, 2, 2, 3), np.uint8)
    images = [Image.fromarray(values) for values in pixels]
    Path("pool").mkdir()
    for k, image in enumerate(images):
        image.save(f"pool/{k:02}.png")
    tensors = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    expected = run_mlp_study(tensors, tensors[:4], tensors[4:], build_mlp(12))
    for pool in (images, [(i, 0) for i in images], sorted(Path("pool").iterdir()), Path("pool")):
        assert_same_scores(run_mlp_study(pool, images[:4], images[4:], build_mlp(12)), expected)


def test_texts_as_a_list_a_column_or_a_file():
    texts = ["a" * (k % 5) + "b" * (k % 7) + "c" * (1 + k % 3) for k in range(30)]
    Path("texts.txt").write_text("\n".join(texts))
    model = {
        "module": build_mlp(),
        "preprocess": lambda text: [float(text.count(c)) for c in "abc"],
    }
    frame = pd.DataFrame({"Text": texts})
    results = [
        run_mlp_study(pool, ["aaaac", "aaaabc", "aaacc"], texts[:5], model)
        for pool in ("texts.txt", [*texts, " "], frame.Text, {"examples": frame, "column": "text"})
    ]
    for other in results[1:]:
        assert_same_scores(other, results[0])


def test_a_data_frame_trains_and_selects_like_its_file():
    frame = pd.DataFrame(POOL.double().numpy().round(3), columns=list("xyz"))
    frame["kind"] = np.where(frame.x > 0, "high", "low")
    frame.to_csv("table.csv", index=False)
    keys = {
        "model": {"source": "train", "name": "mlp", "target": "kind", "epochs": 30},
        "layers": ["layer1"],
        "concepts": {"large": {"where": {"x": {"min": 0.5}}}},
        "classes": {"high": {"label": "high"}},
    }
    results = run_study(random=frame, **keys, **QUICK_OPTIONS)
    assert results.tables["scores"].tcav.item() == 1
    assert_same_scores(results, run_study(random="table.csv", **keys, **QUICK_OPTIONS))
    assert [path.name for path in Path().iterdir()] == ["table.csv"]


class TwoInputNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = build_mlp()

    def forward(self, x, scale):
        return self.body(x * scale.reshape(-1, 1))


class OptionalMaskNet(TwoInputNet):
    def forward(self, x, mask=None):
        return self.body(x if mask is None else x * mask)


def test_model_with_several_inputs():
    scale = torch.full((40,), 2.0)
    expected = Tcav(build_mlp(), "1").activations(2 * POOL)
    for inputs in ((POOL, scale), {"x": POOL, "scale": scale}, TensorDataset(POOL, scale, LABELS)):
        np.testing.assert_allclose(
            Tcav(TwoInputNet(), "body.1", 16).activations(inputs), expected, atol=1e-6
        )
    without_labels = Tcav(OptionalMaskNet(), "body.1").activations(TensorDataset(2 * POOL, LABELS))
    np.testing.assert_allclose(without_labels, expected, atol=1e-6)
    with pytest.raises(InputError, match="a label or the model's optional 'mask'"):
        Tcav(OptionalMaskNet(), "body.1").activations(TensorDataset(POOL, POOL > 0, LABELS))


def test_an_argument_named_like_a_label_is_an_input():
    class OffsetNet(TwoInputNet):
        def forward(self, x, y=0):
            return self.body(x + y)

    model = OffsetNet()
    actual = Tcav(model, model.body[1]).activations([{"x": row, "y": row} for row in POOL])
    np.testing.assert_allclose(actual, model.body[1](2 * POOL).detach(), atol=1e-6)
