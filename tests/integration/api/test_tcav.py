"""`Tcav` on torch models."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from captum.attr import LayerGradientXActivation
from torch import nn

from cavcore import InputError, Tcav


def build_convnet(classes=3):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.ReLU(inplace=True),
        nn.BatchNorm2d(4),
        nn.Dropout(0.5),
        nn.Flatten(),
        nn.Linear(64, 8),
        nn.Tanh(),
        nn.Linear(8, classes),
    ).eval()


IMAGES = torch.randn(5, 3, 6, 6, generator=torch.Generator().manual_seed(1))
ROWS = IMAGES.flatten(1)[:, :4]


def compute_reference_gradients(model, split, inputs, compute_target):
    """Return the gradient at the output of `model[:split]`, computed without hooks."""
    hidden = model[:split](inputs).detach().requires_grad_()
    return torch.autograd.grad(compute_target(model[split:](hidden.clone())).sum(), hidden)[
        0
    ].numpy()


@pytest.mark.parametrize("layer", ["2", "5", -2])
def test_gradients_match_captum(layer):
    model = build_convnet()
    captum = LayerGradientXActivation(model, model[int(layer)], multiply_by_inputs=False)
    expected = captum.attribute(IMAGES, target=2).detach().numpy()
    np.testing.assert_allclose(Tcav(model, layer, 2).gradients(IMAGES, 2), expected, atol=1e-7)


def test_derivatives_match_finite_differences():
    model, cav = build_convnet().double(), np.random.default_rng(0).standard_normal((4, 4, 4))
    hidden, step = model[0](IMAGES.double()).detach(), 1e-6 * torch.from_numpy(cav)
    expected = ((model[1:](hidden + step) - model[1:](hidden - step))[:, 1] / 2e-6).detach().numpy()
    tcav = Tcav(model, 0, batch_size=4)
    np.testing.assert_allclose(tcav.directional_derivative(IMAGES, 1, cav), expected, rtol=1e-6)
    assert (
        tcav(IMAGES.numpy(), 1, cav.ravel()) == tcav.score(IMAGES, 1, cav) == np.mean(expected > 0)
    )
    assert np.isnan(tcav(IMAGES, 1, 0 * cav))


def test_in_place_relu_after_the_layer():
    model = build_convnet()
    tcav = Tcav(model, "0")
    np.testing.assert_allclose(tcav.activations(IMAGES), model[0](IMAGES).detach(), atol=1e-6)
    expected = compute_reference_gradients(model, 1, IMAGES, lambda logits: logits[:, 0])
    np.testing.assert_allclose(tcav.gradients(IMAGES, 0), expected, atol=1e-7)


@pytest.mark.parametrize(
    "state", ["frozen", "training", "no_grad", "inference_mode", "half", "bfloat16"]
)
def test_model_state_does_not_affect_gradients_and_is_restored(state):
    model = build_convnet().to(
        {"half": torch.half, "bfloat16": torch.bfloat16}.get(state, torch.float)
    )
    expected = compute_reference_gradients(
        copy.deepcopy(model).float(), 1, IMAGES, lambda logits: logits[:, 1]
    )
    model.requires_grad_(state != "frozen").train(state == "training")
    model[2].train(state != "frozen")

    def get_state():
        tensors = [
            (p.dtype, p.requires_grad, p.grad, p.tolist())
            for p in model.state_dict(keep_vars=True).values()
        ]
        return tensors, [(m.training, len(m._forward_hooks)) for m in model.modules()]

    before = get_state()
    with (
        torch.set_grad_enabled(state != "no_grad"),
        torch.inference_mode(state == "inference_mode"),
    ):
        actual = Tcav(model, "0").gradients(IMAGES.clone(), 1)
        with pytest.raises(InputError, match="shape"):
            Tcav(model, "0").score(IMAGES, 1, np.ones(3))
    np.testing.assert_allclose(actual, expected, atol=1e-7)
    assert get_state() == before


def test_target_selects_the_logit_or_the_log_odds():
    binary, multiclass = build_convnet(2), build_convnet(3)
    log_odds = compute_reference_gradients(binary, 1, IMAGES, lambda z: z[:, 1] - z[:, 0])
    np.testing.assert_allclose(Tcav(binary, 0).gradients(IMAGES, 1), log_odds, atol=1e-7)
    logit = compute_reference_gradients(binary, 1, IMAGES, lambda z: z[:, 1])
    np.testing.assert_allclose(
        Tcav(binary, 0, target="logit").gradients(IMAGES, 1), logit, atol=1e-7
    )
    log_odds = compute_reference_gradients(
        multiclass, 1, IMAGES, lambda z: z.softmax(1)[:, 1].logit()
    )
    np.testing.assert_allclose(
        Tcav(multiclass, 0, target="log_odds").gradients(IMAGES, 1), log_odds, atol=1e-6
    )


class CustomForwardNet(nn.Module):
    """Linear layers that are connected by the function `forward(model, inputs)`."""

    def __init__(self, forward, classes=3):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.unused, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, classes)
        self.packer, self._forward = nn.Identity(), forward

    def forward(self, inputs):
        return self._forward(self, inputs)


def test_squeezed_single_logit_with_a_last_batch_of_size_one():
    model = CustomForwardNet(lambda m, x: m.head(m.body(x)).squeeze(), classes=1)
    expected = model.head.weight.detach().numpy().repeat(5, axis=0)
    np.testing.assert_allclose(Tcav(model, "body", 2).gradients(ROWS, 1), expected)
    np.testing.assert_allclose(
        Tcav(model, "body", 2, task="classification").gradients(ROWS, 0), -expected
    )


Pair = namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("pack", "unpack", "output"),
    [
        (lambda h: (h, None), lambda p: p[0], None),
        (lambda h: [h * 2, h], lambda p: p[1], 1),
        (lambda h: Pair(h, h * 2), lambda p: p.first, None),
        (lambda h: {"mask": h > 0, "hidden": h}, lambda p: p["hidden"], None),
        (lambda h: h.T, lambda p: p.T, None),  # the batch is on the second axis
    ],
)
def test_layer_outputs_in_containers_or_transposed(pack, unpack, output):
    model = CustomForwardNet(lambda m, x: m.head(unpack(m.packer(pack(m.body(x))))))
    tcav = Tcav(model, "packer", output=output)
    np.testing.assert_allclose(tcav.activations(ROWS), model.body(ROWS).detach(), atol=1e-6)
    np.testing.assert_allclose(tcav.gradients(ROWS, 2), model.head.weight[[2] * 5].detach())


def test_dict_inputs_and_outputs():
    class KeywordNet(CustomForwardNet):
        def forward(self, a, b):
            return {"loss": a.sum(), "logits": self.head(self.body(a + b))}

    inputs = {"a": ROWS, "b": ROWS.numpy()}
    for model in (
        KeywordNet(None),
        CustomForwardNet(lambda m, x: {"out": m.head(m.body(x["a"] + x["b"]))}),
    ):
        tcav = Tcav(model, "body", 3)
        np.testing.assert_allclose(
            tcav.activations(inputs), model.body(2 * ROWS).detach(), atol=1e-6
        )
        np.testing.assert_allclose(tcav.gradients(inputs, 0), model.head.weight[[0] * 5].detach())


def test_a_module_called_twice():
    model = CustomForwardNet(lambda m, x: m.head(m.body(m.body(x))))
    with pytest.raises(InputError, match="called 2 times"):
        Tcav(model, "body").activations(ROWS)
    head = model.head.weight[[0] * 5].detach()
    np.testing.assert_allclose(Tcav(model, "body", call=2).gradients(ROWS, 0), head)
    first = Tcav(model, "body", call=1).gradients(ROWS, 0)
    np.testing.assert_allclose(first, head @ model.body.weight.detach(), atol=1e-7)


@pytest.mark.parametrize(
    ("forward", "layer", "label", "message"),
    [
        (lambda m, x: (m.unused(x), m.head(m.body(x)))[1], "unused", 0, "does not depend"),
        (lambda m, x: m.head(m.body(x).detach()), "body", 0, "does not depend"),
        (lambda m, x: m.head(m.body(x)), "unused", 0, "never called"),
        (lambda m, x: m.head(m.body(x)), "bodi", 0, "Did you mean 'body'"),
        (lambda m, x: m.head(m.body(x)), 9, 0, "4 children"),
        (lambda m, x: m.head(m.body(x)), "body", 3, "0 to 2"),
        (lambda m, x: m.head(m.body(x)).softmax(1), "body", 0, "softmax"),
        (lambda m, x: m.head(m.body(x))[:, :2].softmax(1), "body", 0, "softmax"),
        (lambda m, x: m.head(m.body(x))[:, :1].sigmoid().squeeze(1), "body", 1, "sigmoid"),
        (lambda m, x: m.head(m.body(x)).log_softmax(1), "body", 0, "softmax"),
    ],
)
def test_invalid_models_layers_and_labels_raise_input_error(forward, layer, label, message):
    with pytest.raises(InputError, match=message):
        Tcav(CustomForwardNet(forward), layer).gradients(ROWS, label)


def test_a_transformer_encoder_with_its_fast_path():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 2)
    model, inputs = nn.Sequential(encoder, nn.Flatten(), nn.Linear(18, 3)).eval(), IMAGES[:, :, 0]
    expected = encoder.layers[0](inputs).detach()
    np.testing.assert_allclose(Tcav(model, "0.layers.0").activations(inputs), expected, atol=1e-5)
