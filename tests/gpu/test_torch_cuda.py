"""Small torch models give the same results on a CUDA device as on the CPU."""

import copy
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from cavcore import Tcav, run_study

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

DEVICE = "cuda"
# Relative to the largest value. float32 rounding is near 1e-6, and TF32 rounding near 1e-3.
TOLERANCE = 5e-5


class Case(NamedTuple):
    """A model on the CPU, one of its layers, and paired examples without and with a concept."""

    model: nn.Module
    layer: str
    negatives: Tensor
    positives: Tensor

    def copy_model(self, device):
        return copy.deepcopy(self.model).to(device)


def build_cnn_case():
    # Enough channels for cuDNN to choose TF32 kernels, and smooth activations, so that rounding
    # cannot flip a gradient.
    layers = OrderedDict(
        stem=nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.GELU()),
        block=nn.Sequential(nn.Conv2d(64, 64, 3), nn.GELU()),
        head=nn.Sequential(nn.Conv2d(64, 64, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6400, 3)),
    )
    images = torch.randn(32, 3, 16, 16)
    return Case(nn.Sequential(layers).eval(), "block", images, images + 1)


def build_transformer_case():
    def build_block():
        return nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)

    layers = OrderedDict(
        embedding=nn.Embedding(20, 64),
        block1=build_block(),
        block2=build_block(),
        head=nn.Sequential(nn.Flatten(), nn.Linear(8 * 64, 3)),
    )
    tokens = torch.randint(1, 20, (32, 8))
    return Case(nn.Sequential(layers).eval(), "block1", tokens, tokens * (torch.arange(8) > 3))


@pytest.fixture(scope="module", params=[build_cnn_case, build_transformer_case])
def case(request):
    torch.manual_seed(0)
    return request.param()


def run_paired_study(case, device):
    return run_study(
        model=case.copy_model(device),
        layers=[{"name": case.layer, "pooling": "mean"}],
        random=case.negatives,
        concepts={"c": {"examples": case.positives, "negatives": case.negatives, "paired": True}},
        classes={"k": {"index": 1}},
    )


@pytest.fixture(scope="module")
def cpu_results(case):
    return run_paired_study(case, "cpu")


def assert_close(actual, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def get_tf32_flags():
    return {
        "cudnn.allow_tf32": torch.backends.cudnn.allow_tf32,
        "cudnn.conv": torch.backends.cudnn.conv.fp32_precision,
        "cuda.matmul": torch.backends.cuda.matmul.fp32_precision,
        "matmul_precision": torch.get_float32_matmul_precision(),
    }


@pytest.fixture
def set_matmul_precision():
    original = torch.get_float32_matmul_precision()
    kernels = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    kernel_precisions = [kernel.fp32_precision for kernel in kernels]
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision(original)
    for kernel, precision in zip(kernels, kernel_precisions, strict=True):
        kernel.fp32_precision = precision


@pytest.mark.parametrize("pooling", ["flatten", "mean"])
def test_activations_and_gradients_equal_those_on_the_cpu(case, pooling):
    on_cpu, on_cuda = (
        Tcav(case.copy_model(device), case.layer, pooling=pooling) for device in ("cpu", DEVICE)
    )
    assert_close(on_cuda.activations(case.negatives), on_cpu.activations(case.negatives))
    assert_close(on_cuda.gradients(case.negatives, 1), on_cpu.gradients(case.negatives, 1))


def test_effects_equal_those_on_the_cpu(case, cpu_results):
    cuda_results = run_paired_study(case, DEVICE)
    for name in ("findings", "effects"):
        # An effect is a difference of outputs, so its relative error is larger than theirs.
        assert_close(cuda_results.tables[name].effect, cpu_results.tables[name].effect, 1e-3)


def test_tf32_and_autocast_are_disabled_and_restored(case, set_matmul_precision):
    expected = Tcav(case.model, case.layer).gradients(case.negatives, 1)
    set_matmul_precision("high")
    flags = get_tf32_flags()
    assert flags["cudnn.allow_tf32"] and flags["cuda.matmul"] == "tf32"
    with torch.autocast(DEVICE):
        actual = Tcav(case.copy_model(DEVICE), case.layer).gradients(case.negatives, 1)
        assert torch.is_autocast_enabled(DEVICE)
    assert_close(actual, expected)
    assert get_tf32_flags() == flags


def test_steering_equals_that_on_the_cpu(case, cpu_results):
    def compute_logit_change(device):
        # float64, since the caller's own passes may use TF32.
        model, inputs = case.copy_model(device).double(), case.negatives.to(device)
        inputs = inputs.double() if inputs.is_floating_point() else inputs
        unsteered = model(inputs)
        with cpu_results.steer(model, "c", case.layer):
            steered = model(inputs)
        assert steered.device == inputs.device
        torch.testing.assert_close(model(inputs), unsteered)
        return (steered - unsteered).detach().cpu().numpy()

    expected = compute_logit_change("cpu")
    assert np.abs(expected).max() > 1e-3
    assert_close(compute_logit_change(DEVICE), expected)


def test_a_transplant_of_tensors_on_the_device_equals_that_on_the_cpu():
    torch.manual_seed(0)
    model, images = build_cnn_case().model, torch.rand(100, 3, 16, 16)
    images[70:, 0, :3, :3] = 3

    def get_finding(device):
        inputs = images.to(device)
        config = {"random": inputs[:70], "concepts": {"c": inputs[70:]}, "layers": ["block"]}
        model_copy, classes = copy.deepcopy(model).to(device), {"k": {"index": 1}}
        return run_study(config, model=model_copy, classes=classes).tables["findings"].iloc[0]

    actual, expected = get_finding(DEVICE), get_finding("cpu")
    assert actual.evidence == "transplanted"
    assert actual.effect == pytest.approx(expected.effect, rel=0.01)
