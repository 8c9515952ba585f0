"""The tokens that a language model gets for a text, and the position at which it is read."""

import logging

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from torch import nn
from torch.utils.data import DataLoader, Subset

from cavcore import InputError, Tcav, run_study
from cavcore.config.inputs import Model
from cavcore.models.torch.tokenization import attach_tokenizer

SPECIAL_TOKENS = {"unk_token": "?", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<m>"}
WORDS = [*SPECIAL_TOKENS.values(), "\n", "system", "user", "bot", "<think>", "</think>", "2024"]
WORDS += ["a", "b", "c", "yes", "no"]
TURNS = (
    "{% for m in messages %} {{ 'user' if m.role == 'user' else 'bot' }} "
    "{{ m.content | trim }} </s>{% endfor %}"
)
CHAT = "<s> system c </s>" + TURNS + "{% if add_generation_prompt %} bot{% endif %}"
THINKING = TURNS + (
    "{% if add_generation_prompt %} bot"
    "{% if enable_thinking is false %} <think> </think>{% endif %}{% endif %}"
)
ALWAYS_THINKING = TURNS + "{% if add_generation_prompt %} bot <think>{% endif %}"
DATED = "{{ strftime_now('%Y') }}" + TURNS
CLASSES = {"k": {"token": "yes", "against": "no"}}
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 1, "initializer_range": 0.5}


def build_tokenizer(template=None, special_token_template="<s> $A", **options):
    backend = Tokenizer(models.WordLevel({word: k for k, word in enumerate(WORDS)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("\n|[^ \n]+"), "removed", invert=True)
    backend.post_processor = processors.TemplateProcessing(
        special_token_template, None, [("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **SPECIAL_TOKENS, **options
    )


@pytest.fixture(scope="module")
def causal_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(bos_token_id=1, eos_token_id=2, **SIZES)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture(scope="module")
def masked_model():
    torch.manual_seed(0)
    return transformers.BertForMaskedLM(
        transformers.BertConfig(intermediate_size=8, **SIZES)
    ).eval()


def load_text_model(model, tokenizer, **model_options):
    return attach_tokenizer(tokenizer, model, Model(source="python", name="model", **model_options))


def decode_input(loaded, text):
    return " ".join(WORDS[k] for k in loaded.encoders["texts"]([text])[0]["input_ids"])


def compute_log_odds(model, text, position=-1):
    logits = model(torch.tensor([[WORDS.index(word) for word in text.split(" ")]])).logits
    return (logits[0, position, -2] - logits[0, position, -1]).item()


def measure_gap(model, layer, concept, negatives):
    concepts = {"c": {"examples": concept, "negatives": negatives, "paired": True}}
    results = run_study(
        model=model, layers=layer, random=negatives, concepts=concepts, classes=CLASSES
    )
    return results.tables["findings"].gap.item()


@pytest.mark.parametrize(
    ("template", "model_options", "text", "expected"),
    [
        (None, {}, "\na b\n", "<s> \n a b \n"),
        (None, {}, "<s> a b", "<s> a b"),
        (None, {}, ("a\n", "yes"), "<s> a \n yes"),
        (None, {"max_length": 5}, "<s> c c a b a b", "<s> a b a b"),
        (CHAT, {}, "user a", "<s> system c </s> user user a </s> bot"),
        (CHAT, {}, "<s> a", "<s> system c </s> user a </s> bot"),
        (CHAT, {}, "<s> user a </s> bot", "<s> user a </s> bot"),
        (CHAT, {}, "user a </s> bot", "<s> user a </s> bot"),
        (CHAT, {}, ("<s> user a </s> bot", "yes"), "<s> user a </s> bot yes"),
        (CHAT, {"chat": False}, "<s> user a </s> bot", "<s> user a </s> bot"),
        (CHAT, {}, ("a", "yes\n"), "<s> system c </s> user a </s> bot yes \n"),
        (CHAT, {"max_length": 9}, "c c c a b", "<s> system c </s> user a b </s> bot"),
        (CHAT, {"max_length": 9}, ("c c", "c a b"), "<s> system c </s> user </s> bot a b"),
        (
            CHAT,
            {"max_length": 14},
            "<s> system a </s> user c c </s> bot c b </s> user a b </s> bot",
            "<s> system a </s> user </s> bot b </s> user a b </s> bot",
        ),
        (THINKING, {}, "a", "user a </s> bot <think> </think>"),
        (THINKING, {}, ("a", "yes"), "user a </s> bot <think> </think> yes"),
        (ALWAYS_THINKING, {}, "a", "user a </s> bot <think> \n </think> \n \n"),
        (DATED, {}, "a", "2024 user a </s>"),
    ],
)
def test_prompt_tokens_spans_and_truncation_count(
    causal_model, template, model_options, text, expected
):
    loaded = load_text_model(causal_model, build_tokenizer(template), **model_options)
    assert decode_input(loaded, text) == expected
    assert len(loaded.get_token_spans(text)) == len(expected.split(" "))
    assert loaded.count_truncated([text]) == ("max_length" in model_options)


def test_spans_locate_a_message_that_the_template_trims(causal_model):
    text, loaded = "\n b a ", load_text_model(causal_model, build_tokenizer(CHAT))
    assert [text[a:b] for a, b in loaded.get_token_spans(text) if text[a:b].strip()] == ["b", "a"]


def test_template_longer_than_max_length_raises(causal_model):
    with pytest.raises(InputError, match="template takes 7 tokens"):
        decode_input(load_text_model(causal_model, build_tokenizer(CHAT), max_length=7), "a")


def test_a_classifier_gets_its_special_tokens_once(masked_model):
    loaded = load_text_model(masked_model, build_tokenizer(special_token_template="<s> $A </s>"))
    for text in ("a b", "<s> a b", "<s> a b </s>"):
        assert decode_input(loaded, text) == "<s> a b </s>"


@pytest.mark.parametrize(
    "config",
    [transformers.BloomConfig(), transformers.MambaConfig(), transformers.MptConfig()],
    ids=lambda config: config.model_type,
)
def test_max_length_of_a_model_without_position_embeddings(config):
    model, tokenizer = nn.Module(), build_tokenizer(model_max_length=1024)
    model.config = config
    for max_length, expected in ((2000, 2000), (None, 1024)):
        loaded = load_text_model(model, tokenizer, task="next_token", max_length=max_length)
        assert len(decode_input(loaded, "a " * 3000).split()) == expected


QUESTIONS = ["a b", "b", "c a a"]


@pytest.mark.parametrize(
    ("collect", "options"),
    [
        (list, {}),
        (iter, {}),
        (np.array, {}),
        (lambda pairs: Subset([(*pair, 1) for pair in pairs], range(3)), {}),
        (lambda pairs: pd.DataFrame(pairs, columns=["q", "a"]), {"column": ["q", "a"]}),
    ],
)
def test_one_word_answer_is_not_read_as_a_label(causal_model, collect, options):
    model = {"module": causal_model, "preprocess": build_tokenizer()}
    text_sets = [[(question, answer) for question in QUESTIONS] for answer in ("yes", "no")]
    expected = [
        [compute_log_odds(causal_model, f"<s> {q} {a}") for q, a in texts] for texts in text_sets
    ]
    concepts = {"c": {"examples": collect(text_sets[0]), "paired": True} | options}
    concepts["c"]["negatives"] = {"examples": collect(text_sets[1])} | options
    results = run_study(
        model=model,
        layers="transformer.h.0",
        random=text_sets[1],
        concepts=concepts,
        classes=CLASSES,
    )
    assert results.tables["findings"].gap.item() == pytest.approx(
        np.subtract(*expected).mean(), abs=1e-4
    )


@pytest.mark.parametrize(
    "inputs",
    [
        Subset([("a", "yes")], [0]),
        DataLoader([("a", "yes")], 2),
        DataLoader([("a", "yes")], 2, collate_fn=lambda items: list(zip(*items, strict=True))),
        [("a", "b", "yes")],
        [{"source": "a", "target": "yes"}],
    ],
)
def test_text_that_could_be_a_label_raises(causal_model, inputs):
    with pytest.raises(InputError, match="could be a label"):
        Tcav(causal_model, "transformer.h.0", preprocess=build_tokenizer()).activations(inputs)


class LogitsOnly(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.module = model

    def forward(self, input_ids, attention_mask, **_):
        return self.module(input_ids, attention_mask=attention_mask).logits


@pytest.mark.parametrize("wrap", [nn.DataParallel, LogitsOnly])
def test_a_wrapped_language_model_keeps_its_task_and_template(causal_model, wrap):
    model = {"module": wrap(causal_model), "preprocess": build_tokenizer(CHAT)}
    text_sets = [[f"{word} {question}" for question in QUESTIONS] for word in "ab"]
    expected = [
        [
            compute_log_odds(causal_model, f"<s> system c </s> user {text} </s> bot")
            for text in texts
        ]
        for texts in text_sets
    ]
    actual = measure_gap(model, "module.transformer.h.0", *text_sets)
    assert actual == pytest.approx(np.subtract(*expected).mean(), abs=1e-4)


@pytest.mark.parametrize("form", ["texts", "padded", "saved"])
def test_a_masked_model_is_read_at_its_mask(masked_model, form, tmp_path):
    tokenizer = build_tokenizer(
        special_token_template="<s> $A </s>", pad_token="?", padding_side="left"
    )
    text_sets = [[f"{question} {word} <m> c" for question in QUESTIONS] for word in "ab"]
    expected = [[compute_log_odds(masked_model, f"<s> {t} </s>", -3) for t in s] for s in text_sets]
    model = {"module": masked_model, "preprocess": tokenizer}
    if form == "padded":
        text_sets = [
            dict(tokenizer(texts, padding=True, return_tensors="pt")) for texts in text_sets
        ]
    if form == "saved":
        masked_model.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        model = {"source": "huggingface", "name": tmp_path}
    settings = transformers.logging
    before = logging.getLogger("transformers").level, settings.is_progress_bar_enabled()
    actual = measure_gap(model, "bert.encoder.layer.0", *text_sets)
    assert actual == pytest.approx(np.subtract(*expected).mean(), abs=1e-4)
    assert (logging.getLogger("transformers").level, settings.is_progress_bar_enabled()) == before


def test_a_masked_model_needs_one_mask_only_for_its_logits(masked_model):
    tcav = Tcav(masked_model, "bert.embeddings", pooling="mean", preprocess=build_tokenizer())
    for text, count in (("a b", 0), ("<m> <m>", 2)):
        with pytest.raises(InputError, match=f"example 2 of inputs has {count} mask tokens"):
            tcav.gradients(["a <m>", text], 1)
    expected = masked_model.bert.embeddings(torch.tensor([[1, WORDS.index("a")]])).mean(1)
    np.testing.assert_allclose(tcav.activations(["a"]), expected.detach(), atol=1e-6)
    with pytest.raises(InputError, match="Give the tokenizer"):
        Tcav(masked_model, "bert.embeddings").gradients(torch.tensor([[1, 3]]), 1)
