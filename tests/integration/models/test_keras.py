"""Keras models on the backend in KERAS_BACKEND. The last test repeats the others on torch."""

import importlib
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cavcore
from cavcore import Cav, InputError, Tcav
from cavcore.utils.arrays import to_numpy

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((9, 6, 5, 2)).astype(np.float32)
ROWS = RNG.standard_normal((200, 4)).astype(np.float32)


@pytest.fixture
def keras():
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    if keras.config.backend() == "jax":
        # The models are tiny, so XLA's optimization passes cost more time than they save.
        importlib.import_module("jax").config.update("jax_disable_most_optimizations", True)
    return keras


def estimate_derivative(function, values, direction, step=4e-3):
    """Return the directional derivative by central differences."""
    outputs = [to_numpy(function(values + sign * step * direction)) for sign in (1, -1)]
    return (outputs[0] - outputs[1]) / (2 * step)


def build_model(keras, architecture, output_activation, tmp_path):
    """Return a model, its first layer, and a function from that layer's output to the logits."""
    layers = keras.layers
    conv = layers.Conv2D(3, 2, activation="tanh", name="conv")
    hidden_layers = [layers.Flatten(), layers.Dense(4, activation="tanh")]
    head = layers.Dense(
        3, activation=output_activation if output_activation in ("softmax", "sigmoid") else None
    )
    last = {
        "layer": layers.Softmax(),
        "operation": keras.ops.log_softmax,
        "reshaped": lambda x: layers.Reshape((1, 3))(keras.ops.softmax(x)),
    }.get(output_activation, lambda x: x)
    inner = keras.Sequential([conv, layers.Dropout(0.5), *hidden_layers], name="inner")

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [conv, *hidden_layers, head]

        def call(self, x):
            for part in self.parts:
                x = part(x)
            return last(x)

    inputs = keras.Input(IMAGES.shape[1:])
    if architecture == "sequential":
        model = keras.Sequential([inputs, conv, *hidden_layers, head])
    elif architecture == "subclassed":
        model = Subclassed()
    else:
        model = keras.Model(inputs, last(head(inner(inputs))))
    if architecture == "saved":
        model.save(tmp_path / "net.keras")
        model = keras.saving.load_model(tmp_path / "net.keras")
    return (
        model,
        conv,
        lambda x: to_numpy(hidden_layers[1](hidden_layers[0](x))) @ to_numpy(head.kernel),
    )


@pytest.mark.parametrize(
    ("architecture", "output_activation"),
    [
        ("sequential", "softmax"),
        ("sequential", "sigmoid"),
        ("nested", None),
        ("nested", "reshaped"),
        ("saved", "layer"),
        ("subclassed", "operation"),
    ],
)
def test_gradients_are_computed_from_the_logits(keras, architecture, output_activation, tmp_path):
    model, conv, logits = build_model(keras, architecture, output_activation, tmp_path)
    tcav, cav = Tcav(model, "conv", batch_size=3), RNG.standard_normal((5, 4, 3), np.float32)
    activations, before = tcav.activations(IMAGES), to_numpy(model(IMAGES))
    assert activations == pytest.approx(to_numpy(conv(IMAGES)), abs=1e-5)
    expected = estimate_derivative(logits, activations, cav)[:, 2]
    assert tcav.directional_derivative(IMAGES, 2, cav) == pytest.approx(expected, abs=3e-3)
    tensor = keras.ops.convert_to_tensor
    assert tcav(tensor(IMAGES), 2, tensor(cav)) == np.mean(expected > 0)
    assert np.array_equal(to_numpy(model(IMAGES)), before)


def test_class_function_receives_the_model_output(keras, tmp_path):
    model, conv, logits = build_model(keras, "sequential", "softmax", tmp_path)
    tcav, cav = Tcav(model, 0, pooling="mean"), np.float32([1, -1, 0.5])
    assert tcav.activations(IMAGES) == pytest.approx(to_numpy(conv(IMAGES)).mean((1, 2)), abs=1e-5)
    expected = estimate_derivative(
        lambda x: keras.ops.softmax(logits(x)), to_numpy(conv(IMAGES)), cav
    )[:, 1]
    actual = tcav.directional_derivative(IMAGES, lambda output: output[:, 1], cav)
    assert actual == pytest.approx(expected, abs=1e-3)


def test_shared_layers_several_inputs_and_several_outputs(keras):
    inputs, shared = [keras.Input((4,)) for _ in "ab"], keras.layers.Dense(3, name="shared")
    joined = keras.layers.Concatenate()([shared(inputs[0]), shared(inputs[1])])
    heads = [keras.layers.Dense(3, name=name) for name in ("kind", "colour")]
    model, pair = keras.Model(inputs, [head(joined) for head in heads]), [ROWS[:3], ROWS[3:6]]
    with pytest.raises(InputError, match="called 2 times"):
        Tcav(model, shared).activations(pair)
    with pytest.raises(InputError, match="several outputs"):
        Tcav(model, shared, call=2).gradients(pair, 1)
    tcav = Tcav(model, shared, call=2, model_output="colour")
    assert tcav.activations(pair) == pytest.approx(to_numpy(shared(pair[1])), abs=1e-6)
    assert tcav.gradients(pair, 1)[0] == pytest.approx(to_numpy(heads[1].kernel)[3:, 1])
    with pytest.raises(InputError, match="does not depend on the layer 'kind'"):
        Tcav(model, "kind", model_output=1).gradients(pair, 1)


def test_masked_tokens_stay_masked(keras):
    inputs, head = keras.Input((4,), dtype="int32"), keras.layers.Dense(3)
    words = keras.Sequential([keras.layers.Embedding(9, 2, mask_zero=True)], name="words")
    model = keras.Model(inputs, head(keras.layers.GlobalAveragePooling1D()(words(inputs))))
    tokens, table = np.array([[1, 2, 0, 0], [3, 4, 5, 0]]), to_numpy(words.weights[0])
    last = Tcav(model, "words", pooling="last")
    assert last.activations(tokens) == pytest.approx(table[[2, 5]])
    expected = np.outer([1 / 2, 1 / 3], to_numpy(head.kernel)[:, 0])
    assert last.gradients(tokens, 0) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_each_layer_has_its_own_mask(keras):
    inputs, layers = (
        {name: keras.Input((3,), dtype="int32", name=name) for name in "ab"},
        keras.layers,
    )
    words = [layers.Embedding(9, 2, mask_zero=True, name=f"words_{name}") for name in "ab"]
    conv = layers.Conv1D(2, 1, name="conv")
    towers = [words[0](inputs["a"]), conv(words[1](inputs["b"]))]
    flat = layers.Concatenate()([layers.GlobalMaxPooling1D()(tower) for tower in towers])
    model, tokens = keras.Model(inputs, layers.Dense(3)(flat)), RNG.integers(1, 9, (2, 20, 3))
    tokens[0, :, 1:] = tokens[1, :, 2] = 0
    pool = dict(zip("ab", tokens, strict=True))
    expected = to_numpy(conv(words[1](tokens[1])))[:, 1]
    assert Tcav(model, conv, pooling="last").activations(pool) == pytest.approx(expected)
    config = {"model": model, "random": pool, "pooling": "mean", "classes": {"k": {"index": 0}}}
    config["concepts"] = {"c": {name: values.clip(max=2) for name, values in pool.items()}}
    single_layer, two_layers = (
        cavcore.run_study(config, layers=pattern) for pattern in ("words_b", "words_*")
    )
    assert two_layers.tables["effects"].set_index("layer").effect["words_b"] == pytest.approx(
        single_layer.tables["effects"].effect[0]
    )


def test_postprocessed_probabilities_raise(keras):
    hidden = keras.layers.Dense(3, name="hidden")(inputs := keras.Input((4,)))
    heads = [keras.layers.Dense(1, "sigmoid")(hidden) for _ in range(2)]
    for output in (
        keras.layers.Concatenate()(heads),
        keras.layers.Dense(3, "softmax")(hidden)[:, 1:2],
    ):
        with pytest.raises(InputError, match="returns probabilities"):
            Tcav(keras.Model(inputs, output), "hidden").gradients(ROWS, 1)


def get_raw_function(keras, name):
    """Return the backend's native function, which bypasses `keras.ops`."""
    backend = keras.config.backend()
    if backend == "torch":
        function = getattr(importlib.import_module("torch"), name)
        return function if name == "sigmoid" else partial(function, dim=-1)
    return getattr(importlib.import_module(backend).nn, name)


def build_subclassed_model(keras, activation, head_activation=None, output_count=3):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden = keras.layers.Dense(3, name="hidden")
            self.head = keras.layers.Dense(output_count, head_activation)
            self.dropout = keras.layers.Dropout(0.5)

        def call(self, x):
            return self.dropout(activation(self.head(self.hidden(x))))

    return Subclassed()


@pytest.mark.parametrize(
    ("name", "output_count"), [("sigmoid", 1), ("sigmoid", 3), ("softmax", 3), ("log_softmax", 3)]
)
def test_raw_final_activation_is_measured_by_its_logit(keras, name, output_count):
    model = build_subclassed_model(keras, get_raw_function(keras, name), None, output_count)
    gradients = Tcav(model, "hidden").gradients(50 * ROWS[:4], min(output_count, 2))
    assert gradients == pytest.approx(np.tile(to_numpy(model.head.kernel)[:, -1], (4, 1)))


def test_raw_sigmoid_of_an_intermediate_tensor_raises(keras):
    sigmoid = get_raw_function(keras, "sigmoid")
    for model in (
        build_subclassed_model(keras, lambda x: sigmoid(x / 2)),
        build_subclassed_model(keras, lambda x: x, head_activation=lambda x: sigmoid(x)),
    ):
        with pytest.raises(InputError, match="returns probabilities"):
            Tcav(model, "hidden").gradients(ROWS[:4], 1)


def test_logits_in_the_unit_interval_are_accepted(keras):
    model = build_subclassed_model(keras, lambda x: x + 0.5)
    gradients = Tcav(model, "hidden").gradients(ROWS[:4] / 100, 1)
    assert gradients[0] == pytest.approx(to_numpy(model.head.kernel)[:, 1])


def test_tf32_is_disabled_during_passes_and_restored(keras):
    library = importlib.import_module(keras.config.backend())
    allows_tf32 = {
        "jax": lambda: library.config.jax_default_matmul_precision != "highest",
        "torch": lambda: library.backends.cudnn.conv.fp32_precision == "tf32",
        "tensorflow": lambda: library.config.experimental.tensor_float_32_execution_enabled(),
    }[library.__name__]
    observed = set()
    model = build_subclassed_model(keras, lambda x: observed.add(allows_tf32()) or x)
    Tcav(model, "hidden").gradients(ROWS[:4], 1)
    assert observed == {False}
    assert allows_tf32()


def test_lazy_table_raises_after_a_small_weight_change(keras):
    model = build_linear_model(keras)
    config = {"layers": "hidden", "random": ROWS[:20], "concepts": {"c": ROWS[20:40] + 1}}
    results = cavcore.run_study(model=model, classes={"k": {"index": 1}}, **config)
    model.layers[-1].bias.assign([1e-7])
    with pytest.raises(InputError, match="changed since the study ran"):
        results.tables["strongest_examples"]


def test_duplicate_layer_names_and_scalar_inputs(keras):
    inner, inputs = keras.layers.Dense(2, name="fc"), {n: keras.Input((1,), name=n) for n in "ab"}
    base = keras.Sequential([inner], name="base")
    joined = keras.layers.Concatenate()(list(inputs.values()))
    model = keras.Model(inputs, keras.layers.Dense(3, name="fc")(base(joined)))
    actual = Tcav(model, inner).activations({"a": ROWS[:, 0], "b": ROWS[:, 1]})
    assert actual == pytest.approx(to_numpy(inner(ROWS[:, :2])), abs=1e-6)
    with pytest.raises(InputError, match="not part of the model"):
        Tcav(model, keras.layers.Dense(2, name="fc"))


def test_mixed_precision_runs_in_float32(keras):
    dense = keras.layers.Dense(3, dtype="mixed_float16")
    model = keras.Sequential([keras.Input((4,)), dense, keras.layers.Dense(3)])
    exact = ROWS[:3] @ to_numpy(dense.kernel)
    assert Tcav(model, dense).activations(ROWS[:3]) == pytest.approx(exact, abs=1e-6)
    assert dense.dtype_policy.name == "mixed_float16"


def build_linear_model(keras):
    """Return a model whose log-odds of class 1 are 2 x0 - x1."""
    hidden, head = keras.layers.Dense(4, name="hidden"), keras.layers.Dense(1, "sigmoid")
    model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Identity(name="same"), head])
    hidden.kernel.assign(np.eye(4))
    head.kernel.assign([[2], [-1], [0], [0]])
    return model


def test_run_study_and_cav_on_a_linear_model(keras):
    model, shifted = build_linear_model(keras), ROWS + np.float32([1.5, 0, 0, 0])

    class Batches(keras.utils.PyDataset):
        num_batches = 4

        def __getitem__(self, k):
            return ROWS[50 * k : 50 * k + 50], np.zeros(50)

    results = cavcore.run_study(
        model=model,
        layers="hid*",
        random=Batches(),
        concepts={"up": {"examples": shifted, "negatives": ROWS, "paired": True}},
        classes={
            "yes": {"index": 1},
            "twice": {"function": lambda p: 2 * keras.ops.log(p / (1 - p))},
        },
    )
    for table in ("findings", "effects"):
        effects = results.tables[table].set_index("class").effect
        assert dict(effects) == pytest.approx({"yes": 3, "twice": 6}, abs=0.01)
    with (
        pytest.raises(InputError, match="need a torch model"),
        results.steer(model, "up", "hidden"),
    ):
        pass
    cav = Cav(model, "hidden")(shifted, ROWS)
    assert cav[0] > 0.7 and np.abs(cav).sum() == pytest.approx(1)
    assert Tcav(model, "hidden")(ROWS, 1, cav) == 1


def test_default_image_encoder_requires_a_rescaling_layer(keras):
    images = [Image.new("RGB", (8, 8), (shade, 0, 0)) for shade in (51, 102)]
    tail = [keras.layers.Conv2D(2, 1, name="conv"), keras.layers.GlobalAveragePooling2D()]
    scaling = keras.layers.Rescaling(1 / 255, name="scaling")
    model = keras.Sequential([keras.Input((4, 4, 3)), scaling, *tail])
    actual = Tcav(model, "scaling").activations(images)
    assert actual[:, :, :, 0] == pytest.approx(np.full((4, 4, 2), [0.2, 0.4]).T)
    with pytest.raises(InputError, match="Give `preprocess`"):
        upscaling = keras.layers.Rescaling(2, -1)
        Tcav(keras.Sequential([keras.Input((8, 8, 3)), upscaling, *tail]), "conv").activations(
            images
        )


def test_incomplete_last_batch(keras):
    actual = Tcav(build_linear_model(keras), "hidden", batch_size=8).activations(ROWS[:13])
    assert actual == pytest.approx(ROWS[:13])


def test_a_mark_on_one_class_is_transplanted(keras):
    images = 0.3 * np.random.default_rng(0).random((60, 12, 12, 3), np.float32)
    images[20:, 4:8, 4:8, 1] += 0.6  # the class of half the pool, and of all marked images
    images[40:, :2, :2, 2] = 1
    layers = keras.layers
    pooling = layers.GlobalAveragePooling2D(name="pool")
    model = keras.Sequential(
        [keras.Input((12, 12, 3)), layers.Conv2D(3, 1, use_bias=False), pooling, layers.Dense(1)]
    )
    model.set_weights([np.eye(3)[None, None], np.array([[0], [144], [-72]]), np.zeros(1)])
    config = {"random": images[:40], "concepts": {"c": images[40:]}, "classes": {"k": {"index": 1}}}
    results = cavcore.run_study(config, model=model, layers=["pool"], effects={"examples": 40})
    (finding,) = results.tables["findings"].itertuples()
    assert (finding.evidence, finding.verdict) == ("transplanted", "lowers")
    assert finding.effect == pytest.approx(-0.5 * 4 * 0.85, rel=0.05)
    assert finding.gap > 0


def test_torch_backend_in_a_subprocess():
    files = [__file__, Path(__file__).with_name("test_keras_compat.py")]
    command = [sys.executable, "-m", "pytest", *files, "-q", "-k", "not subprocess"]
    environment = os.environ | {"KERAS_BACKEND": "torch"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-4000:]
