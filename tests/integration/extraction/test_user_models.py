"""Extraction from a model that the user's code builds, and the errors for invalid studies."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from cavcore import InputError, run_study
from integration.extraction.helpers import assert_close, extract_layers, make_config

pytestmark = pytest.mark.usefixtures("example_directory")


USER_CODE = """
import torch
from torch import nn

class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 6), nn.Linear(6, 3)

    def forward(self, ids, attention_mask):
        return self.head((self.embed(ids).tanh() * attention_mask[..., None]).sum(1))

def tokenize(text, length=0):
    ids = torch.tensor([ord(c) for c in text[:20]] + [0] * (length - len(text[:20])))
    return {"ids": ids, "attention_mask": (ids > 0).long()}

def tokenize_padded(text):
    return tokenize(text, 25)

def build_square_model():
    return nn.Sequential(nn.Identity(), nn.Linear(4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))

def build_mlp():
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 3))

def encode_row(record):
    return [record["x"], record["y"]]
"""


def write_user_model(name, **options):
    """Write the user's code, and return the `model` section for its factory `name`."""
    Path("user_code.py").write_text(USER_CODE)
    return {"source": "python", "name": f"user_code.py:{name}", **options}


@pytest.mark.parametrize("pooling", ["mean", "max", "last"])
def test_padding_from_preprocess_is_masked(pooling):
    unpadded, padded = (
        extract_layers(
            write_user_model("Bag", preprocess=f"user_code.py:{name}"),
            ["embed"],
            "texts.txt",
            pooling=pooling,
        )[0]
        for name in ("tokenize", "tokenize_padded")
    )
    np.testing.assert_allclose(padded, unpadded, atol=1e-5)


def test_channel_axis_is_inferred_or_required():
    inputs = np.random.default_rng(0).standard_normal((5, 4, 4))
    np.save("inputs.npy", inputs)
    with pytest.raises(InputError, match="channel_axis"):
        extract_layers(write_user_model("build_square_model"), ["0"], "inputs.npy", pooling="mean")
    layers = [{"name": "0", "channel_axis": 1}, "2", {"name": "2", "channel_axis": -1, "call": 1}]
    (on_input, inferred, explicit), _ = extract_layers(
        write_user_model("build_square_model"), layers, "inputs.npy", pooling="mean"
    )
    assert_close(on_input[0], inputs.mean(axis=2))
    np.testing.assert_array_equal(inferred, explicit)


def test_table_is_encoded_by_columns_or_by_preprocess():
    Path("t.csv").write_text("name,y,x\na,1,2\nb,3,5\nc,0,1\n")
    by_columns, _ = extract_layers(write_user_model("build_mlp", columns=["X", "y"]), [0], "t.csv")
    by_function, _ = extract_layers(
        write_user_model("build_mlp", preprocess="user_code.py:encode_row"), [0], "t.csv"
    )
    torch.manual_seed(0)
    assert_close(
        by_columns[0][0], torch.nn.Linear(2, 3)(torch.tensor([[2.0, 1], [5, 3], [1, 0]])).detach()
    )
    np.testing.assert_allclose(by_function, by_columns)


def test_invalid_models_and_inputs_raise():
    inputs = np.ones((6, 2))
    np.save("inputs.npy", inputs)
    torch.save(torch.nn.Linear(2, 3), "pickled.pt")
    torch.save({"other": torch.ones(1)}, "other.pt")
    for model, layers, options, message in [
        (write_user_model("build_mlp", weights="pickled.pt"), [0], {}, "could run code"),
        (write_user_model("build_mlp", weights="other.pt"), [0], {}, "lacks '0.weight'"),
        (write_user_model("build_mpl"), [0], {}, "Did you mean 'build_mlp'"),
        (write_user_model("build_square_model"), [0], {}, "fails on example 1 of random"),
        (write_user_model("build_mlp"), [{"name": 0, "pooling": "mean"}, "0"], {}, "listed twice"),
        (write_user_model("build_mlp"), [0], {"target": {"index": 3}}, "classes.c: .*out of range"),
        (write_user_model("build_mlp"), [0], {"target": {"label": "cat"}}, "no labels"),
    ]:
        with pytest.raises(InputError, match=message):
            extract_layers(model, layers, "inputs.npy", **options)
    with pytest.raises(InputError, match="GB of memory"):
        run_study(
            make_config(write_user_model("build_mlp"), [0], "inputs.npy", run={"memory_gb": 0.1})
        )
    inputs[4, 0] = np.nan
    np.save("inputs.npy", inputs)
    with pytest.raises(InputError, match=r"NaN or infinite .* example 5"):
        extract_layers(write_user_model("build_mlp"), [0], "inputs.npy")


def test_disk_budget_error_suggests_pooling():
    with h5py.File("huge.h5", "w") as file:
        for group in ("activations", "gradients"):
            file.create_dataset(f"{group}/l", (3000, 4096, 1024, 1024), "f4", chunks=(1, 1, 64, 64))
    with pytest.raises(InputError, match=r"GB of disk.*`pooling: mean` it fits"):
        run_study(make_config({"source": "activations"}, ["l"], "huge.h5"))
