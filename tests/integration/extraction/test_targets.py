"""Each kind of target, compared with plain autograd and plain forward hooks."""

import re
import runpy

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import cavcore
from cavcore import InputError, Tcav
from studies import read_code_blocks

SMALL_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
INPUTS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))


def run_with_shift(model, layer, inputs, offset):
    with model.get_submodule(layer).register_forward_hook(lambda _m, _i, out: out + offset):
        return model(inputs)


def build_segmenter():
    sizes = {"hidden_sizes": [4, 8], "depths": [1, 1], "num_attention_heads": [1, 1]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, num_labels=8, decoder_hidden_size=8, sr_ratios=[1, 1], **sizes
    )
    model = transformers.SegformerForSemanticSegmentation(config)
    return model, "decode_head.linear_fuse", 1


def build_detector():
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {
        f"{side}coder_{key}": 2 for side in ("en", "de") for key in ("layers", "attention_heads")
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=24, num_queries=5, num_labels=30, init_std=0.3, **sizes
    )
    return transformers.DetrForObjectDetection(config), "model.encoder.layers.0", -1


def build_backbone():
    config = transformers.Dinov2Config(image_size=32, patch_size=8, **SMALL_SIZES)
    return transformers.Dinov2Model(config), "encoder.layer.0", -1


@pytest.mark.parametrize(
    ("name", "build"),
    [("road", build_segmenter), ("zebras", build_detector), ("likeness", build_backbone)],
)
def test_documented_class_function(name, build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model, layer, axis = build()
    model.eval().save_pretrained("net")
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained("net")
    np.save("prototype.npy", np.arange(16) - 8.0)
    (tmp_path / "targets.py").write_text(read_code_blocks("targets.md", "python"))
    function = runpy.run_path("targets.py")[name]
    pixels = np.random.default_rng(0).integers(0, 156, (6, 32, 32, 3), np.uint8)
    originals, red = (list(map(Image.fromarray, pixels + np.uint8([k, 0, 0]))) for k in (0, 99))
    inputs, reddened = (
        processor(images, return_tensors="pt").pixel_values for images in (originals, red)
    )

    tcav = Tcav(model, layer, pooling="mean")
    shift = (tcav.activations(reddened) - tcav.activations(inputs)).mean(axis=0)
    offset = torch.from_numpy(shift).reshape((-1, 1, 1) if axis == 1 else -1)
    step_size = torch.zeros((), requires_grad=True)
    values = function(run_with_shift(model, layer, inputs, step_size * offset))
    derivatives = [
        torch.autograd.grad(value, step_size, retain_graph=True)[0].item() for value in values
    ]
    assert tcav.directional_derivative(inputs, function, shift) == pytest.approx(
        derivatives, rel=1e-2
    )

    study = {
        "model": {"source": "huggingface", "name": "net"},
        "layers": [{"name": layer, "pooling": "mean"}],
        "random": originals,
        "concepts": {"red": {"examples": red, "negatives": originals, "paired": True}},
    }
    results = cavcore.run_study(study, classes={name: {"function": f"targets.py:{name}"}})
    expected_effect = (
        (function(run_with_shift(model, layer, inputs, offset)) - values).mean().item()
    )
    gap = (function(model(reddened)) - values).mean().item()
    assert results.tables["effects"].effect.item() == pytest.approx(
        expected_effect, rel=0.01, abs=1e-7
    )
    assert results.tables["findings"].effect.item() == pytest.approx(gap, rel=0.01, abs=1e-7)
    assert f"the value of “{name}”" in repr(results)
    assert results.locate(model, "red", layer, inputs).shape[0] == 6
    with pytest.raises(InputError, match="`function`"):
        cavcore.run_study(study, classes={name: {"index": 1}})


def build_linear_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda out: out.mean(), "must return 2 numbers"),
        (lambda out: out, "must return 2 numbers"),
        (lambda out: out.argmax(1), "floating-point tensor"),
        (lambda out: out[:, 0].detach().numpy(), "floating-point tensor"),
        (lambda out: out[:, 0].detach(), "blocks its gradient"),
        (lambda out: out[:, 0] - out[:, 0].mean(), "mixes the examples"),
        (lambda out: out.logits, "function failed"),
    ],
)
def test_invalid_class_function_raises(function, message):
    with pytest.raises(InputError, match=message):
        Tcav(build_linear_model(), 0).gradients(INPUTS, function)


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda x: torch.cat([x[:, :1].sigmoid(), x[:, 1:].sigmoid()], 1),
        lambda x: x.sigmoid().clamp(1e-6, 1 - 1e-6).double(),
        lambda x: (x.sigmoid() + (2 * x).sigmoid()) / 2,
        nn.functional.logsigmoid,
    ],
)
def test_postprocessed_probabilities_raise(postprocess):
    model = build_linear_model()
    model.register_forward_hook(lambda _module, _inputs, output: postprocess(output))
    with pytest.raises(InputError, match="returns probabilities"):
        Tcav(model, model[0]).gradients(INPUTS, 1)


def test_class_function_may_return_a_list():
    model = build_linear_model()
    gradients = Tcav(model, 0).gradients(INPUTS, lambda out: [row[2] for row in out])
    assert gradients[7] == pytest.approx(model[1].weight[2].tolist())


@pytest.mark.parametrize(
    ("task", "pattern"),
    [
        ("multilabel", "in log-odds.*the label “k”"),
        ("regression", "output's units.*the predicted “k”"),
    ],
)
def test_summary_uses_the_units_of_the_task(task, pattern):
    results = cavcore.run_study(
        model={"module": (model := build_linear_model()), "task": task},
        layers=[model[0]],
        random=INPUTS,
        concepts={"c": INPUTS + 2},
        classes={"k": {"index": 0}},
    )
    assert re.search(pattern, repr(results), re.S)


class InPlaceModel(nn.Module):
    """Modifies the output of its first layer in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        hidden = self.first(x)
        hidden += self.second(x).tanh()
        return self.head(hidden)


class SharedLayerModel(InPlaceModel):
    def forward(self, x):
        return self.head(self.first(self.second(self.first(x).tanh()).tanh()).tanh() + x)


@pytest.mark.parametrize("model_class", [InPlaceModel, SharedLayerModel])
def test_effects_with_replay_equal_full_forward_passes(model_class):
    model, concepts = model_class(), {"a": INPUTS + 1, "b": INPUTS * 2 - 1}
    results = cavcore.run_study(
        model=model,
        layers=["second"],
        random=INPUTS,
        concepts=concepts,
        classes={"k": {"index": 2}},
    )
    tcav, effects = Tcav(model, "second"), results.tables["effects"].set_index("concept").effect
    for name, examples in concepts.items():
        shift = torch.from_numpy(
            tcav.activations(examples).mean(0) - tcav.activations(INPUTS).mean(0)
        )
        changes = run_with_shift(model, "second", INPUTS, shift) - model(INPUTS)
        expected_effect = (changes[:, 2] - changes.mean(1)).mean().item()
        assert effects[name] == pytest.approx(expected_effect, abs=1e-5)
