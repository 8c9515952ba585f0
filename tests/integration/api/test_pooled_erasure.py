"""`erase` at a pooled layer measures its eraser, and rejects an insufficient one."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cavcore import InputError
from cavcore.api.interventions import ModelEditor
from in_memory_studies import draw_normal, run_paired_study


class PositionReader(nn.Module):
    """A model that reads one channel at each of two positions, or the mean of all positions."""

    def __init__(self, averages_positions):
        super().__init__()
        self.layer, self.averages_positions = nn.Conv1d(16, 16, 1, bias=False), averages_positions
        self.layer.weight.data = torch.eye(16)[..., None]

    def forward(self, x):
        hidden = self.layer(x)
        score = (
            4 * hidden.mean(2)[:, 0]
            if self.averages_positions
            else hidden[:, 0, 0] - hidden[:, 1, 1]
        )
        return torch.stack([0 * score, score + hidden[:, 5].mean(1)], 1)


SEQUENCES = draw_normal(300, 16, 4, seed=1)
PERTURBATION = torch.zeros(16, 4)
PERTURBATION[0, 0] = 2
PERTURBATION[1, 1:3] = torch.tensor([-1, 1])  # this channel's mean over the positions is 0


def measure_effect(net):
    return (net(SEQUENCES[200:] + PERTURBATION) - net(SEQUENCES[200:])).diff().mean().item()


@pytest.mark.parametrize("pooling", ["mean", "max"])
@pytest.mark.parametrize("averages_positions", [False, True])
def test_erasing_at_a_pooled_layer_removes_the_effect(averages_positions, pooling):
    net = PositionReader(averages_positions)
    results = run_paired_study(
        net, "layer", pooling, SEQUENCES[:200] + PERTURBATION, SEQUENCES[:200]
    )
    effect = measure_effect(net)
    with results.erase(net, "c", "layer"):
        assert abs(measure_effect(net)) < 0.2 * effect
        assert (
            torch.corrcoef(torch.stack([net(SEQUENCES)[:, 1], SEQUENCES[:, 5].mean(1)]))[0, 1]
            > 0.25
        )


def test_erasing_is_refused_if_the_effect_bypasses_the_layer():
    net = PositionReader(averages_positions=True)
    net.register_forward_hook(lambda _, x, output: output * 0.1 + x[0][:, :2, 0])
    results = run_paired_study(net, "layer", "mean", SEQUENCES + PERTURBATION, SEQUENCES)
    with pytest.raises(InputError, match="would not remove"), results.erase(net, "c", "layer"):
        pass


@pytest.mark.parametrize("averages_positions", [False, True])
def test_stored_pooled_eraser_is_used_only_if_the_shift_reproduces_the_effect(averages_positions):
    net = PositionReader(averages_positions)
    results = run_paired_study(net, "layer", "mean", SEQUENCES + PERTURBATION, SEQUENCES)
    estimator = results._load_shifts()[""]["layer"]
    stored = SimpleNamespace(
        concepts=estimator.concepts, get_shift=estimator.get_shift, get_eraser=estimator.get_eraser
    )
    editor = ModelEditor(net, None, {"": {"layer": stored}}, {}, {}, results.tables)
    context = editor.erase("c", "layer")
    if averages_positions:
        with context:
            assert measure_effect(net) == pytest.approx(0, abs=1e-4)
    else:
        with pytest.raises(InputError, match=r"leaves about 2\.5 of 3"), context:
            pass
