"""Example files, small models and a direct call of the extractor, for the extraction tests."""

from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from cavcore.api.model_session import resolve_model, resolve_setups
from cavcore.config.study import load_study
from cavcore.datasets.loading import open_sets
from cavcore.extraction.extractor import Extractor, open_source

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very"]
TEXTS = ["good", "very bad film", "bad", "film film very good film", "very good film", "good " * 40]


def write_examples():
    """Write images/ and texts.txt to the working directory."""
    Path("images").mkdir()
    for k, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (3, 9, 9, 3), np.uint8)):
        Image.fromarray(pixels).resize((40, 40)).save(f"images/{k}.png")
    Path("texts.txt").write_text("\n".join(TEXTS))


def make_config(model, layers, examples, target=None, **options):
    classes = {"c": {"path": examples, **(target or {"index": 1})}}
    sets = {"random": examples, "concepts": {"a": examples}, "classes": classes}
    return {"name": "s", "model": model, "layers": layers, **sets, **options}


@contextmanager
def open_extractor(config):
    setup = resolve_setups(load_study(config))[""]
    sets = open_sets(setup)
    with closing(open_source(setup, sets[0], resolve_model(setup))) as source:
        yield Extractor(setup, sets, source)


def _extract_set(extractor, set_index):
    row_count = len(extractor.sets[set_index])
    layer_rows = [np.full((row_count, p.width), np.nan, np.float32) for p in extractor.poolers]
    writers = {layer: rows.__setitem__ for layer, rows in enumerate(layer_rows)}
    metadata, _ = extractor.extract_set(set_index, slice(None), writers)
    return layer_rows, metadata[0]


def extract_layers(*args, **kwargs):
    """Return (pool activations, class gradients) for each layer, and the class's metadata."""
    with open_extractor(make_config(*args, **kwargs)) as extractor:
        roles = [named.role for named in extractor.setup.sets]
        gradients, metadata = _extract_set(extractor, roles.index("class"))
        activations, _ = _extract_set(extractor, roles.index("random"))
    return list(zip(activations, gradients, strict=True)), metadata


def assert_close(actual, expected):
    expected = np.asarray(expected).reshape(len(actual), -1)
    errors, size = np.sort(np.abs(actual - expected), axis=None), np.linalg.norm(expected)
    # Rounding can flip a ReLU or a max pooling, which causes a large error in a few gradients.
    assert np.linalg.norm(errors[: len(errors) - len(errors) // 50]) < 1e-3 * size
    assert np.linalg.norm(errors) < 2e-2 * size


def randomize_batch_norms(model):
    model.train()(torch.rand(4, 3, 128, 128))
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.weight.data.uniform_(0.5, 1.5)
    return model.eval()


def save_transformer(kind, has_head=True):
    tokenizer = transformers.BertTokenizer(vocab={word: k for k, word in enumerate(WORDS)})
    sizes = {
        "vocab_size": len(WORDS),
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "hidden_size": 8,
    }
    config = transformers.AutoConfig.for_model(
        kind,
        **sizes,
        max_position_embeddings=16,
        id2label={0: "NEG", 1: "POS"},
        initializer_range=0.5,
    )
    model_class = (
        transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel
    )
    model = model_class.from_config(config).eval()
    model.save_pretrained("hf")
    tokenizer.save_pretrained("hf")
    return model, tokenizer
