"""Saved Hugging Face text classifiers, compared with direct calls of the model."""

import numpy as np
import pytest
import torch
import transformers

from cavcore import InputError, run_study

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c"]
TEXTS = ["a b c", "b b", "c a a b", "a"]
SMALL_SIZES = {
    "vocab_size": 7,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}


@pytest.fixture(autouse=True)
def _use_temporary_directory_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def save_classifier(config, with_tokenizer=True):
    net = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    net.save_pretrained("hf")
    tokenizer = transformers.BertTokenizer(vocab={word: k for k, word in enumerate(WORDS)})
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    if with_tokenizer:
        tokenizer.save_pretrained("hf")
    return net, lambda text: tokenizer(text, return_tensors="pt", return_token_type_ids=False)


def run_text_study(layer, **options):
    config = {"concepts": {"c": {"edit": lambda text: f"{text} c"}}, "classes": {"k": {"index": 0}}}
    return run_study(
        model={"source": "huggingface", "name": "hf"},
        layers=layer,
        random=TEXTS,
        **config,
        **options,
    )


@pytest.mark.parametrize("problem_type", ["regression", "multi_label_classification"])
def test_problem_type_sets_the_task(problem_type):
    net, tokenize = save_classifier(
        transformers.BertConfig(problem_type=problem_type, initializer_range=0.5, **SMALL_SIZES)
    )
    changes = [
        net(**tokenize(f"{t} c")).logits[0, 0] - net(**tokenize(t)).logits[0, 0] for t in TEXTS
    ]
    effect = run_text_study("bert.encoder.layer.0").tables["findings"].effect.item()
    assert effect == pytest.approx(sum(changes).item() / 4, rel=1e-3)


def test_directory_without_a_tokenizer_raises():
    save_classifier(transformers.BertConfig(**SMALL_SIZES), with_tokenizer=False)
    with pytest.raises(InputError, match="no vocabulary"):
        run_text_study("bert.encoder.layer.0")


def test_longformer_internal_padding_is_excluded():
    net, tokenize = save_classifier(
        transformers.LongformerConfig(attention_window=16, **SMALL_SIZES)
    )

    def get_last_activation(text):
        return net(**tokenize(text), output_hidden_states=True).hidden_states[1][0, -1].detach()

    results = run_text_study("longformer.encoder.layer.0", pooling="last")
    shift = results._load_shifts()[""]["longformer.encoder.layer.0"].get_shift("c").vector
    np.testing.assert_allclose(
        shift,
        sum(get_last_activation(f"{t} c") - get_last_activation(t) for t in TEXTS) / 4,
        atol=1e-5,
    )


def test_xlnet_runs_without_a_maximum_length():
    save_classifier(
        transformers.XLNetConfig(vocab_size=7, d_model=8, n_layer=1, n_head=2, pad_token_id=0)
    )
    assert np.isfinite(run_text_study("transformer.layer.0").tables["effects"].effect.item())
