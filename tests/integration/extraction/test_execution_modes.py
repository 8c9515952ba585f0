"""Results under gradient checkpointing, compilation, cuDNN flags and bfloat16."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from cavcore import Tcav
from integration.extraction.sequence_models import (
    CLASS_INDEX,
    LAYERS,
    TOKENS,
    WIDTH,
    build_model,
    compute_rows,
    pad_rows,
    run_paired_study,
    split_rows,
)


class Blocks(nn.Module):
    def __init__(self, run_blocks):
        super().__init__()
        torch.manual_seed(0)
        self.run_blocks, self.head = run_blocks, nn.Linear(WIDTH, 3)
        self.blocks = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))

    def forward(self, inputs):
        return self.head(self.run_blocks(self.blocks, inputs))


def run_with_cudnn_flags(blocks, inputs):
    with torch.backends.cudnn.flags(enabled=False):
        return blocks(inputs)


def get_torch_settings():
    cudnn = torch.backends.cudnn
    flags = cudnn.allow_tf32, cudnn.conv.fp32_precision, torch.get_float32_matmul_precision()
    return flags, dict(vars(torch.utils.checkpoint))


@pytest.mark.parametrize(
    "run_blocks",
    [
        lambda blocks, inputs: checkpoint(blocks, inputs, use_reentrant=False),
        lambda blocks, inputs: checkpoint(blocks, inputs, use_reentrant=True),
        run_with_cudnn_flags,
    ],
)
def test_checkpointing_and_cudnn_flags_keep_the_gradients(run_blocks):
    model, inputs, before = Blocks(run_blocks), torch.randn(5, WIDTH), get_torch_settings()
    hidden = model.blocks[0](inputs)
    logits = model.head(model.blocks[1:](hidden))
    expected = torch.autograd.grad(logits[:, CLASS_INDEX].sum(), hidden)[0]
    actual = Tcav(model, "blocks.0", target="logit").gradients(inputs, CLASS_INDEX)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert get_torch_settings() == before


def test_layers_are_captured_in_an_already_compiled_model():
    model, inputs = Blocks(nn.Module.__call__).eval(), torch.randn(2, WIDTH)
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad():
        compiled(inputs)
    actual = Tcav(compiled, "_orig_mod.blocks.0").activations(inputs)
    np.testing.assert_allclose(actual, model.blocks[0](inputs).detach(), atol=1e-6)


def test_gradients_of_a_checkpointed_transformer_in_training_mode():
    model = build_model.__wrapped__("gpt")
    _, _, gradients = compute_rows(model, LAYERS["gpt"], split_rows(TOKENS))
    model.train().gradient_checkpointing_enable({"use_reentrant": True})
    tcav = Tcav(model, LAYERS["gpt"], target="logit", pooling="last")
    actual = tcav.gradients(pad_rows(TOKENS), CLASS_INDEX)
    np.testing.assert_allclose(actual, [row[-1] for row in gradients], atol=1e-4)


def test_bfloat16_converts_only_the_buffers_that_require_it():
    class Rotary(Blocks):
        def __init__(self):
            super().__init__(None)
            self.register_buffer("frequencies", torch.full([WIDTH], 1.003))
            self.register_buffer("offset", torch.ones(WIDTH))  # its dtype reaches a linear layer

        def forward(self, inputs):
            phases = (1000 * self.frequencies.float()).cos().to(inputs.dtype)
            return self.head(self.blocks(inputs * phases + self.offset))

    model, inputs = Rotary(), torch.randn(8, WIDTH)
    expected = (model(inputs + 3) - model(inputs))[:, CLASS_INDEX].mean().item()
    results = run_paired_study(
        {"module": model, "precision": "bfloat16"}, "blocks.0", inputs + 3, inputs
    )
    assert results.tables["findings"].gap.item() == pytest.approx(expected, abs=0.01)
