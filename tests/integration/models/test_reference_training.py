"""The optimizer of the reference models."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from cavcore.models.reference.training import LEARNING_RATE, AdamState

TRAINING_SCRIPT = """
import torch
from cavcore.models.reference.training import AdamState
from cavcore.models.torch._compat import is_compiler_imported

weight = torch.ones(2, requires_grad=True)
AdamState([weight], weight_decay=0.1).update_parameters(weight.sum())
assert not is_compiler_imported()
"""


@pytest.mark.parametrize("weight_decay", [0.0, 1e-3])
def test_functional_adam_equals_the_optimizer_class(weight_decay):
    torch.manual_seed(0)
    actual = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    expected = copy.deepcopy(actual)
    state = AdamState(actual.parameters(), weight_decay)
    optimizer = torch.optim.Adam(expected.parameters(), LEARNING_RATE, weight_decay=weight_decay)
    for batch in torch.randn(20, 16, 4):
        state.update_parameters(actual(batch).square().mean())
        optimizer.zero_grad()
        expected(batch).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_functional_adam_does_not_import_the_compiler():
    subprocess.run([sys.executable, "-c", TRAINING_SCRIPT], check=True)
