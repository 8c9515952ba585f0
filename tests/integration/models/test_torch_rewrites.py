"""Rewrites of a torch module: the permanent ones for speed, and the temporary ones."""

import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from cavcore.models.torch.optimization import (
    ONEDNN_NODE_PREFIX,
    convert_to_bfloat16,
    fold_batch_norms,
    use_onednn,
)
from cavcore.models.torch.patching import wrap_forward


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_optimized_cnn_uses_onednn_and_keeps_outputs_and_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.Flatten(),
        nn.Linear(36, 2),
    )
    inputs = torch.randn(2, 3, 8, 8)
    model(inputs)  # gives the batch norm nontrivial statistics
    model.eval().requires_grad_(False)
    optimized = fold_batch_norms(model, lambda module: module(inputs), [])
    use_onednn(optimized, lambda module: module(inputs), [])
    # A rewrite that fails is reverted silently, so check that each one was kept.
    assert all("forward" in vars(optimized[index]) for index in (0, 1, 2, 3, 5))
    assert_close(optimized(inputs), model(inputs))
    inputs.requires_grad_()
    for layers in (optimized[:4], optimized):
        assert layers(inputs).grad_fn.name().startswith(ONEDNN_NODE_PREFIX)
    actual, expected = (torch.autograd.grad(m(inputs).sum(), inputs) for m in (optimized, model))
    assert_close(actual, expected)


class BufferedLinear(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("projection", torch.eye(2))
        self.register_buffer("scale", torch.ones(2))

    def forward(self, inputs):
        return (super().forward(inputs) @ self.projection) * self.scale


def test_bfloat16_converts_only_the_buffers_that_require_it():
    model = BufferedLinear()
    convert_to_bfloat16(model, lambda module: module(torch.ones(1, 2, dtype=torch.bfloat16)))
    assert model.weight.dtype == model.projection.dtype == torch.bfloat16
    assert model.scale.dtype == torch.float32


def test_nested_forward_wrappers_keep_the_signature_and_are_removed():
    module, inputs = nn.Identity(), torch.ones(1)
    signature = inspect.signature(module.forward)
    with wrap_forward(module, lambda run: run() + 1):
        with pytest.raises(KeyError), wrap_forward(module, lambda run: 10 * run()):
            assert module(inputs) == 20
            assert inspect.signature(module.forward) == signature
            raise KeyError
        assert module.forward(inputs) == 2
    assert "forward" not in vars(module)
