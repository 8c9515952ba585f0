"""Local checkpoints load with the architecture and the preprocessing of their training run."""

import copy
import json
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import models, transforms

from cavcore import InputError
from cavcore.config.inputs import Model
from cavcore.models.torch.checkpoints import apply_weights, read_checkpoint
from cavcore.models.torch.sources import timm as timm_source
from cavcore.models.torch.sources import torchvision as torchvision_source

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(120, 120, 3), dtype=np.uint8))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def mnasnet():
    """A model that refuses a state dict without version metadata."""
    return models.MNASNet(alpha=0.1, num_classes=3)


@pytest.fixture(scope="module")
def tuned_googlenet(tmp_path_factory):
    """The model, with only `fc` replaced, and the path of its checkpoint."""
    net = models.googlenet(transform_input=True, init_weights=False)
    net.fc = nn.Linear(1024, 5)
    path = tmp_path_factory.mktemp("checkpoints") / "googlenet.pth"
    torch.save(net.state_dict(), path)
    return net, str(path)


def load_model(source, name, weights=None):
    loader = timm_source if source == "timm" else torchvision_source
    return loader.load_model(Model(source=source, name=name, weights=weights))


@torch.no_grad()
def assert_same_outputs(loaded, expected_model, expected_input):
    (actual_input,) = loaded.encoders["images"]([IMAGE])
    torch.testing.assert_close(actual_input, expected_input)
    actual, expected = (m.eval()(expected_input[None]) for m in (loaded.module, expected_model))
    torch.testing.assert_close(actual, expected)


def preprocess_image(size, mean, std, interpolation, image=IMAGE):
    resized = transforms.Resize(size, transforms.InterpolationMode(interpolation))(image)
    return transforms.Normalize(mean, std)(transforms.ToTensor()(resized))


@pytest.mark.parametrize(
    ("architecture", "arguments", "options"),
    [
        ("test_resnet", {"img_size": 96, "gp": "max"}, {"global_pool": "max"}),
        ("test_resnet", {"input_size": [1, 96, 96]}, {"in_chans": 1}),
        ("test_vit", {"input_size": 96}, {"img_size": 96}),
        ("test_vit", {"model_kwargs": {"img_size": 96, "checkpoint_path": "x"}}, {"img_size": 96}),
    ],
)
def test_timm_training_checkpoint_uses_its_arguments(architecture, arguments, options):
    net = timm.create_model(architecture, num_classes=3, **options)
    data = {"mean": [0.2], "std": [0.4], "crop_pct": 1.0, "interpolation": "bilinear"}
    args = Namespace(model=architecture, **data, **arguments)
    torch.save({"args": args, "state_dict": net.state_dict()}, "last.pth.tar")
    image = IMAGE.convert("L") if "in_chans" in options else IMAGE
    expected = preprocess_image(96, 0.2, 0.4, "bilinear", image)
    assert_same_outputs(load_model("timm", architecture, "last.pth.tar"), net, expected)
    assert_same_outputs(load_model("timm", "last.pth.tar"), net, expected)


def test_timm_labels_by_index_are_dropped_with_a_replaced_head():
    net = timm.create_model("test_resnet", num_classes=2)
    config = {
        "architecture": "test_resnet",
        "num_classes": 2,
        "label_names": {"1": "dog", "0": "cat"},
        "pretrained_cfg": {"input_size": [3, 64, 64]},
    }
    Path("pets").mkdir()
    Path("pets/config.json").write_text(json.dumps(config))
    save_file(net.state_dict(), "pets/model.safetensors")
    assert load_model("timm", "pets").labels == [["cat"], ["dog"]]
    assert load_model("timm", "pets", "pets/model.safetensors").labels == [["cat"], ["dog"]]
    save_file(timm.create_model("test_resnet", num_classes=3).state_dict(), "three.safetensors")
    assert load_model("timm", "pets", "three.safetensors").labels == []


def test_timm_arguments_that_cannot_be_used_name_the_file():
    state = timm.create_model("test_resnet").state_dict()
    torch.save({"args": {"model_kwargs": {"unknown": 1}}, "state_dict": state}, "last.pth")
    with pytest.raises(InputError, match=r"`args` of last\.pth"):
        load_model("timm", "test_resnet", "last.pth")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("vit_b_16_swag-9ac1b537.pth", "vit_b_16_swag-9ac1b537.pth"),
        ("vit_b_16.IMAGENET1K_SWAG_E2E_V1", "tuned.pth"),
        ("vit_b_16", "tuned.pth"),
    ],
)
def test_torchvision_swag_transformer_runs_at_384_pixels(name, file, monkeypatch):
    build = partial(models.VisionTransformer, 384, 16, 1, 2, 8, 8)
    small = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "mlp_dim": 8}
    monkeypatch.setattr(
        models.vision_transformer, "VisionTransformer", lambda **k: build.func(**k | small)
    )
    net = build()
    nn.init.normal_(net.heads.head.weight)
    torch.save(net.state_dict(), file)
    expected = preprocess_image(384, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], "bicubic")
    loaded = load_model("torchvision", name, None if name == file else file)
    assert_same_outputs(loaded, net, expected)


def test_torchvision_googlenet_with_only_fc_replaced(tuned_googlenet):
    net, file = tuned_googlenet
    loaded = load_model("torchvision", "googlenet.IMAGENET1K_V1", file)
    assert loaded.module.transform_input
    assert_same_outputs(loaded, net, models.GoogLeNet_Weights.DEFAULT.transforms()(IMAGE))
    assert loaded.labels == []


def test_torchvision_googlenet_without_a_version_does_not_transform_inputs(tuned_googlenet):
    assert not load_model("torchvision", tuned_googlenet[1]).module.transform_input


def test_torchvision_file_name_selects_the_preprocessing():
    published, custom = Path("mobilenet_v2-b0353104.pth"), Path("mobilenet_v2-mine.pth")
    torch.save(models.mobilenet_v2().state_dict(), published)
    assert "resize_size=[256]" in load_model("torchvision", str(published)).description
    published.rename(custom)
    assert "resize_size=[232]" in load_model("torchvision", str(custom)).description


def test_torchvision_published_file_names_select_their_weights():
    for architecture in models.list_models(models):
        for weights in models.get_model_weights(architecture):
            file = Path(Path(weights.url).name)
            actual = torchvision_source._find_published_weights(file, models.list_models(models))
            assert actual == (architecture, weights)
    net = models.shufflenet_v2_x0_5()
    torch.save(net.state_dict(), "shufflenetv2_x0.5-f707e7126e.pth")
    loaded = load_model("torchvision", "shufflenetv2_x0.5-f707e7126e.pth")
    assert_same_outputs(loaded, net, models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()(IMAGE))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: {
            "state_dict": {f"model.{k}": v for k, v in s.items()} | {"loss.weight": torch.ones(3)}
        },
        lambda s: {f"_orig_mod.module.{k}": v for k, v in s.items()},
        lambda s: {"state_dict": s, "state_dict_ema": {key: 0 * value for key, value in s.items()}},
        lambda s: {"args": Namespace(lr=1), "state_dict_ema": s},
        lambda s: {k: v for k, v in s.items() if "num_batches" not in k},
    ],
)
def test_nested_and_prefixed_state_dicts_load(wrap, mnasnet):
    trained, fresh = mnasnet, copy.deepcopy(mnasnet)
    for parameter in fresh.parameters():
        nn.init.constant_(parameter, torch.nan)
    torch.save(wrap(trained.state_dict()), "c.pt")
    apply_weights(fresh, read_checkpoint("c.pt").state, "c.pt")
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict())


def test_legacy_densenet_keys_load_and_two_prefixes_raise():
    trained, fresh = (models.DenseNet(4, (1,), 4) for _ in range(2))
    legacy_state = {
        k.replace("norm1", "norm.1").replace("conv2", "conv.2"): v
        for k, v in trained.state_dict().items()
    }
    apply_weights(fresh, legacy_state, "c.pt")
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict())
    with pytest.raises(InputError, match="several such models"):
        apply_weights(
            fresh,
            {f"{n}.{k}": v for n in ("student", "ema") for k, v in legacy_state.items()},
            "c.pt",
        )
