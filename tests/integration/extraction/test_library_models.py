"""Extraction from timm, torchvision, Hugging Face and trained models, compared with `Tcav`."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from cavcore import InputError, Tcav, run_study
from cavcore.api.layers import format_layer_table
from cavcore.datasets.images import open_image
from integration.extraction.helpers import (
    TEXTS,
    WORDS,
    assert_close,
    extract_layers,
    make_config,
    open_extractor,
    randomize_batch_norms,
    save_transformer,
)

pytestmark = pytest.mark.usefixtures("example_directory")


def load_images(transform):
    return torch.stack([transform(open_image(path)) for path in sorted(Path("images").iterdir())])


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("resnet10t", ["conv1.0", "layer2.0.conv2", "layer3"]),
        ("mobilenetv3_small_050", ["bn1", "blocks.2"]),
    ],
)
def test_timm_checkpoint_matches_the_unoptimized_model(name, layers):
    model = randomize_batch_norms(timm.create_model(name, num_classes=4))
    save_file(model.state_dict(), "weights.safetensors")
    inputs = load_images(timm.data.create_transform(**timm.data.resolve_data_config(model=model)))
    results, _ = extract_layers(
        {"source": "timm", "name": name, "weights": "weights.safetensors"},
        layers,
        "images",
        run={"device": "cpu"},
    )
    for layer, (activations, gradients) in zip(layers, results, strict=True):
        assert_close(activations, Tcav(model, layer).activations(inputs))
        assert_close(gradients, Tcav(model, layer).gradients(inputs, 1))


def test_googlenet_checkpoint_with_labels_and_pooling():
    model = torchvision.models.googlenet(transform_input=True, init_weights=False).eval()
    torch.save(model.state_dict(), "googlenet-1378be20.pth")
    inputs = load_images(torchvision.models.GoogLeNet_Weights.DEFAULT.transforms())
    layers = [{"name": "inception4c", "pooling": pooling} for pooling in ("mean", "max")]
    source = {"source": "torchvision", "name": "googlenet-1378be20.pth"}
    (mean, maximum), metadata = extract_layers(source, layers, "images", {"label": "Zebra"})
    tcav = Tcav(model, "inception4c")
    assert (metadata.index, metadata.hits) == (340, 0)
    activations = tcav.activations(inputs)
    assert_close(mean[0], activations.mean(axis=(2, 3)))
    assert_close(maximum[0], activations.max(axis=(2, 3)))
    assert_close(maximum[1], tcav.gradients(inputs, 340).sum(axis=(2, 3)))


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize(
    ("kind", "layer"), [("bert", "bert.encoder.layer.0"), ("gpt2", "transformer.h.0")]
)
def test_batched_texts_match_single_texts(kind, layer, batch_size):
    model, tokenizer = save_transformer(kind)
    model.config.pad_token_id = 0
    layers = [{"name": layer, "pooling": pooling} for pooling in ("mean", "max", "cls", "last")]
    source, run = {"source": "huggingface", "name": "hf"}, {"batch_size": batch_size}
    results, metadata = extract_layers(source, layers, "texts.txt", {"label": "pos"}, run=run)
    single_inputs = [
        dict(tokenizer(t, truncation=True, max_length=16, return_tensors="pt")) for t in TEXTS
    ]
    values = [Tcav(model, layer).activations(tokens)[0] for tokens in single_inputs]
    token_gradients = [Tcav(model, layer).gradients(tokens, 1)[0] for tokens in single_inputs]
    poolings = [
        (lambda v: v.mean(0), lambda g: g.sum(0)),
        (lambda v: v.max(0), lambda g: g.sum(0)),
        (lambda v: v[0],) * 2,
        (lambda v: v[-1],) * 2,
    ]
    for (activations, gradients), (pool_activations, pool_gradients) in zip(
        results, poolings, strict=True
    ):
        assert_close(activations, list(map(pool_activations, values)))
        assert_close(gradients, list(map(pool_gradients, token_gradients)))
    assert metadata.cut == 1


def test_in_memory_and_saved_models_truncate_texts_equally():
    model, tokenizer = save_transformer("bert")
    config = make_config(None, ["bert.encoder.layer.0"], "texts.txt", {"label": "pos"})
    config["concepts"] = {"a": TEXTS[-3:]}
    in_memory, loaded = (
        run_study(config, model=model_config).tables["effects"].effect.item()
        for model_config in (
            {"module": model, "preprocess": tokenizer},
            {"source": "huggingface", "name": "hf"},
        )
    )
    assert in_memory == pytest.approx(loaded, rel=1e-3)


def test_invalid_text_studies_raise():
    source = {"source": "huggingface", "name": "hf"}
    save_transformer("bert")
    with pytest.raises(InputError, match="need pooling: mean, max"):
        extract_layers(source, ["bert.encoder.layer.0"], "texts.txt", pooling="flatten")
    with pytest.raises(InputError, match="holds images, but the model takes texts"):
        extract_layers(source, ["bert.encoder.layer.0"], "images")
    with pytest.raises(InputError, match="Name one inside it"):
        extract_layers(source, ["bert.encoder.layer"], "texts.txt")
    save_transformer("bert", has_head=False)
    with pytest.raises(InputError, match="not a trained classifier"):
        extract_layers(source, ["bert.encoder.layer.0"], "texts.txt")


def test_text_cnn_trains_and_lists_its_layers():
    rng = np.random.default_rng(0)
    reviews = [
        (" ".join([*rng.choice(WORDS[7:], k % 7), WORDS[5 + k % 2]]), 1 - k % 2) for k in range(200)
    ]
    Path("r.csv").write_text(
        "text,label\n" + "".join(f"{text},{label}\n" for text, label in reviews)
    )
    model = {
        "source": "train",
        "name": "text_cnn",
        "target": "label",
        "table": {"path": "r.csv", "column": "text"},
        "epochs": 15,
    }
    results, metadata = extract_layers(model, ["convs.1"], "texts.txt")
    assert metadata.model_accuracy > 0.95
    assert metadata.hits == 4
    assert results[0][0].shape == (6, 100)
    Path("study.yaml").write_text(json.dumps(make_config(model, [], "texts.txt")))
    assert any(
        line.split()[:4] == ["convs.1", "100", "x", "2"]
        for line in format_layer_table("study.yaml").splitlines()
    )


def test_write_error_stops_all_worker_threads():
    save_file(timm.create_model("resnet10t").state_dict(), "w.safetensors")
    model = {"source": "timm", "name": "resnet10t", "weights": "w.safetensors"}
    config = make_config(model, ["layer3"], "images", run={"batch_size": 1})

    def fail_to_write(_indices, _rows):
        raise OSError("full")

    with open_extractor(config) as extractor:
        threads = set(threading.enumerate())
        with pytest.raises(OSError, match="full") as failure:
            extractor.extract_set(0, slice(None), {0: fail_to_write})
        assert failure.tb  # the traceback keeps the frames of the extraction alive
        assert all(thread.daemon for thread in set(threading.enumerate()) - threads)
