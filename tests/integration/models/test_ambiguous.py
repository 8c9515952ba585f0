"""Torch models with ambiguous inputs or outputs give autograd's gradient, or raise an error."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from cavcore import InputError, Tcav, run_study

ROWS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _use_temporary_directory_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, forward, output_count=3, **modules):
        super().__init__()
        self._forward = forward
        for name, module in (
            {"body": nn.Linear(4, 5), "head": nn.Linear(5, output_count)} | modules
        ).items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self._forward(self, *inputs)


def compute_logits(net, x):
    return net.head(net.body(x).tanh())


def assert_gradient(actual, hidden, target):
    hidden = hidden.detach().requires_grad_()
    expected = torch.autograd.grad(target(hidden).sum(), hidden)[0]
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=1e-6)


def assert_output_gradient(net, index, **options):
    actual = Tcav(net, "body", **options).gradients(ROWS, index)
    assert_gradient(actual, net.body(ROWS), lambda h: net.head(h.tanh())[:, index])


@pytest.mark.parametrize("task", ["regression", "multilabel"])
@pytest.mark.parametrize("output_count", [1, 2])
def test_regression_and_multilabel_outputs_are_independent(task, output_count):
    net = Net(compute_logits, output_count)
    assert_output_gradient(net, 0, task=task)
    with pytest.raises(InputError, match="out of range"):
        Tcav(net, "body", task=task).gradients(ROWS, output_count)


def test_single_output_with_index_0_requires_a_task():
    net, config = (
        Net(compute_logits, 1),
        {"layers": ["body"], "random": ROWS, "classes": {"y": {"index": 0}}},
    )
    config["concepts"] = {"c": {"edit": lambda x: x + 1}}
    with pytest.raises(InputError, match=r"classes.y: .* task to regression"):
        run_study(model=net, **config)
    (row,) = (
        run_study(model={"module": net, "task": "regression"}, **config)
        .tables["findings"]
        .itertuples()
    )
    assert row.effect == pytest.approx((net(ROWS + 1) - net(ROWS)).mean().item(), rel=1e-4)
    assert np.isnan(row.class_share)


@pytest.mark.parametrize(
    ("build_output", "key"), [(lambda h, z: (h, z), 1), (lambda h, z: {"a": z, "b": h}, "a")]
)
def test_two_candidate_logit_tensors_require_model_output(build_output, key):
    net = Net(lambda net, x: build_output(x, compute_logits(net, x)))
    with pytest.raises(InputError, match="Say which"):
        Tcav(net, "body").gradients(ROWS, 1)
    assert_output_gradient(net, 1, model_output=key)
    assert_output_gradient(
        Net(lambda net, x: build_output(x.reshape(-1, 2, 2), compute_logits(net, x))), 1
    )


@pytest.mark.parametrize(
    ("activation", "output_count"), [(nn.Softmax(1), 3), (nn.LogSoftmax(1), 3), (nn.Sigmoid(), 2)]
)
def test_final_softmax_or_sigmoid_module_is_skipped(activation, output_count):
    net = Net(
        lambda net, x: net.last(compute_logits(net, x)).view(len(x), -1),
        output_count,
        last=activation,
    )
    before = net(ROWS)
    assert_output_gradient(net, 1)
    assert torch.equal(net(ROWS), before)
    actual = Tcav(net, "body", task="regression").gradients(ROWS, 1)
    assert_gradient(actual, net.body(ROWS), lambda h: activation(net.head(h.tanh()))[:, 1])


@pytest.mark.parametrize("packed", [False, True])
def test_lstm_gradient_is_taken_at_the_used_hidden_state(packed):
    def get_last_state(net, x):
        x = nn.utils.rnn.pack_padded_sequence(x, [2] * len(x), True) if packed else x
        return net.body(x)[1][0][-1]

    net = Net(
        lambda net, x: net.head(get_last_state(net, x).tanh()), body=nn.LSTM(2, 5, batch_first=True)
    )
    inputs = ROWS.reshape(12, 2, 2)
    actual = Tcav(net, "body").gradients(inputs, 2)
    assert_gradient(actual, get_last_state(net, inputs), lambda h: net.head(h.tanh())[:, 2])


def test_list_of_two_tensors_becomes_two_arguments():
    net, scales = Net(lambda net, x, scale: compute_logits(net, x * scale)), torch.rand(12, 1)
    actual = Tcav(net, "body").activations([ROWS, scales])
    np.testing.assert_allclose(actual, net.body(ROWS * scales).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (
            lambda net, x: compute_logits(net, functional.dropout(x, 0.5)),
            "different outputs",
        ),
        (lambda net, x: compute_logits(net, x - x.mean(0)), "others in its batch"),
        (lambda net, x: compute_logits(net, x).mean(0, keepdim=True), "Wrap it"),
        (lambda net, x: compute_logits(net, x).softmax(1)[:, 1], "softmax"),
    ],
)
def test_unsupported_forward_raises(forward, message):
    with pytest.raises(InputError, match=message):
        Tcav(Net(forward), "body").gradients(ROWS, 1)


def test_stateful_model_raises():
    def forward(net, x):
        net.scale = 2 if len(x) == 5 else getattr(net, "scale", 1)
        return net.scale * compute_logits(net, x)

    with pytest.raises(InputError, match="changes as it runs"):
        run_study(
            model=Net(forward),
            layers="body",
            random=ROWS,
            concepts={"c": ROWS[:5]},
            classes={"k": {"index": 1}},
        )


def test_exported_model_raises():
    exported = torch.export.export(nn.Sequential(nn.Linear(4, 3)), (ROWS,)).module()
    with pytest.raises(InputError, match="original module"):
        Tcav(exported, "0").activations(ROWS)


def test_autocast_and_tf32_are_disabled_and_restored(monkeypatch):
    net = Net(compute_logits)
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with torch.autocast("cpu"):
        actual = Tcav(net, "body").gradients(ROWS, 1)
        assert torch.is_autocast_enabled("cpu")
    assert_gradient(actual, net.body(ROWS), lambda h: net.head(h.tanh())[:, 1])
    monkeypatch.undo()
    assert torch.get_float32_matmul_precision() == "highest"
    assert torch.backends.cuda.matmul.fp32_precision == "none"


class PaddedNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(1, 3), nn.Linear(3, 2)

    def forward(self, x, pad):
        return self.head(self.body(x).tanh().sum(1))


@pytest.mark.parametrize(("key", "last_index"), [("padding_mask", 1), ("mask", 3)])
def test_mask_parameter_with_a_custom_name(key, last_index):
    net, x, pad = PaddedNet(), ROWS[..., None], torch.tensor([[0, 0, 1, 1]] * 12)
    config = {
        "layers": "body",
        "pooling": "last",
        "random": (x, pad),
        "classes": {"k": {"index": 1}},
    }
    config["concepts"] = {"c": {"examples": (2 * x, pad), "negatives": (x, pad), "paired": True}}
    with pytest.raises(InputError, match="`padding_mask: pad`"):
        run_study(model=net, **config)
    shifted = x + torch.eye(4)[last_index, :, None] * x[:, last_index].mean()
    results = run_study(model={"module": net, key: "pad"}, **config)
    effects, expected = results.tables["effects"], net(shifted, pad)
    with results.steer(net, "c", "body"):
        torch.testing.assert_close(net(x, pad), expected)
    assert effects.effect.item() == pytest.approx(
        (net(shifted, pad) - net(x, pad)).diff().mean().item(), rel=1e-3
    )


def run_grayscale_study(images, **model):
    Path("pool").mkdir(exist_ok=True)
    for k, values in enumerate(images):
        Image.fromarray(values).save(f"pool/{k}.png")
    net = nn.Sequential(nn.Conv2d(1, 2, 4), nn.Flatten())
    config = {"layers": "0", "random": "pool", "concepts": {"c": {"edit": lambda image: image}}}
    return run_study(model={"module": net} | model, classes={"k": {"index": 1}}, **config)


def test_uint16_and_grayscale_images():
    levels, seen_values = np.arange(16).reshape(4, 4), set()

    def apply_window(image):
        seen_values.update(np.asarray(image).ravel().tolist())
        return (np.asarray(image, np.float32)[None] - 1000) / 16

    uint16_images = [(1000 + levels).astype(np.uint16)] * 2
    run_grayscale_study(uint16_images, preprocess=apply_window)
    assert seen_values >= set(range(1000, 1016))
    with pytest.raises(InputError, match="values run from 1000 to 1015"):
        run_grayscale_study(uint16_images)
    with pytest.raises(InputError, match="loses its values above 255"):
        run_grayscale_study(
            uint16_images, preprocess=lambda image: np.asarray(image.convert("L"), np.float32)[None]
        )
    assert run_grayscale_study([levels.astype(np.uint8)] * 2).tables["findings"].effect.item() == 0
