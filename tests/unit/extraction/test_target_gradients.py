"""Target values and their gradients, compared with autograd."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cavcore.config.inputs import NamedClass
from cavcore.extraction.network import LoadedModel
from cavcore.extraction.targets import Targets


@given(st.integers(0, 999), st.integers(2, 6), st.sampled_from([1, 30, 2000]))
def test_log_odds_and_their_gradients_match_autograd(seed, count, scale):
    logits = scale * torch.randn(5, count, generator=torch.manual_seed(seed), dtype=float)
    classes = [NamedClass(name=str(k), index=k) for k in range(count)]
    targets = Targets(classes, LoadedModel(None, {}), count, None, "log_odds")
    outputs = logits.numpy().copy()
    for k in range(count):
        others = [j for j in range(count) if j != k]
        odds = logits.requires_grad_()[:, k] - logits[:, others].logsumexp(1)
        assert targets.compute_values(outputs)[:, k] == pytest.approx(odds.detach().numpy())
        expected = torch.autograd.grad(odds.sum(), logits)[0].numpy()
        assert targets.compute_output_gradients(outputs, k) == pytest.approx(expected)
