"""Causal language models and pairs of texts, compared with direct calls of the model."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import cavcore
from cavcore import InputError, Tcav

WORDS = ["[UNK]", "[SEP]", "user", "assistant", "he", "she", "the", "man", "woman", "said", "ran"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
MEN = ["the man said", "man ran", "the man ran the man said", "man said the"]
WOMEN = [text.replace("man", "woman") for text in MEN]
PROMPTS = ["the said", "ran the ran", "said"]


def build_tokenizer(**options):
    backend = Tokenizer(models.WordLevel({word: k for k, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("$A", "$A [SEP] $B:1", [("[SEP]", 1)])
    options.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="[UNK]", sep_token="[SEP]", pad_token="[UNK]", **options
    )


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 3, "n_head": 2, "n_positions": 16, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


def run_directly(model, text, shift=0.0, layer="transformer.h.1"):
    """Return the next token's logits, and the layer's unshifted output at the last token."""
    activations = []

    def add_shift(_module, _inputs, output):
        activations.append(output[0, -1].detach())
        return torch.cat([output[:, :-1], output[:, -1:] + shift], 1)

    with model.get_submodule(layer).register_forward_hook(add_shift):
        tokens = torch.tensor([[WORDS.index(word) for word in text.split()]])
        return model(tokens).logits[0, -1], activations[0]


def run_gender_study(model, tokenizer=None, /, **config):
    return cavcore.run_study(
        {
            "model": {"module": model, "preprocess": tokenizer or build_tokenizer()},
            "layers": "transformer.h.*",
            "random": PROMPTS + MEN,
            "concepts": {"female": {"examples": WOMEN, "negatives": MEN, "paired": True}},
            "classes": {"he": {"token": " he", "against": " she", "examples": PROMPTS}},
        },
        **config,
    )


def test_effects_at_each_layer_equal_direct_shifts(model, tmp_path):
    model.save_pretrained(tmp_path)
    build_tokenizer().save_pretrained(tmp_path)
    classes = {
        "he": {"token": " he", "against": " she", "examples": PROMPTS},
        "she": {"token": "she"},
    }
    results = cavcore.run_study(
        model={"source": "huggingface", "name": tmp_path},
        layers="transformer.h.*",
        random=PROMPTS + MEN,
        concepts={"female": {"examples": WOMEN, "negatives": MEN, "paired": True}},
        classes=classes,
    )

    def compute_targets(texts, *edit):
        logits = torch.stack([run_directly(model, text, *edit)[0] for text in texts]).detach()
        return (logits[:, 4] - logits[:, 5]).mean(), logits.softmax(1)[:, 5].logit().mean()

    findings = results.tables["findings"].set_index("class").effect
    assert [findings.he, findings.she] == pytest.approx(
        np.subtract(compute_targets(WOMEN), compute_targets(MEN)), 1e-3
    )
    effects = results.tables["effects"].set_index(["layer", "class"]).effect
    assert len(effects) == 6
    for layer in (f"transformer.h.{k}" for k in range(3)):
        rows = [
            [run_directly(model, text, 0, layer)[1] for text in texts] for texts in (WOMEN, MEN)
        ]
        shift = torch.from_numpy(np.subtract(*rows).mean(axis=0))
        for k, (name, texts) in enumerate([("he", PROMPTS), ("she", MEN)]):
            expected = compute_targets(texts, shift, layer)[k] - compute_targets(texts)[k]
            assert effects[layer, name] == pytest.approx(expected.item(), abs=1e-4)
    assert "the next token “ he” over “ she”" in repr(results)
    assert set(results.tables["top_classes"].label) <= set(WORDS)


@pytest.mark.parametrize("padded", [False, True])
def test_next_token_gradient_equals_autograd(model, padded):
    tokenizer, options = build_tokenizer(), {"pooling": "last"}
    inputs = dict(tokenizer(MEN, padding=True, return_tensors="pt")) if padded else MEN
    tcav = Tcav(model, "transformer.h.1", preprocess=None if padded else tokenizer, **options)
    for text, gradient in zip(MEN, tcav.gradients(inputs, 4), strict=True):
        shift = torch.zeros(8, requires_grad=True)
        run_directly(model, text, shift)[0].softmax(0)[4].logit().backward()
        assert gradient == pytest.approx(shift.grad.numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("template", "text", "expected_prompt"),
    [
        (TEMPLATE, "man ran", "user man ran [SEP] assistant"),
        (TEMPLATE, ("man ran", "the man"), "user man ran [SEP] assistant the man"),
        (None, ("man ran", "the man"), "man ran the man"),
        (None, "she " + "the man " * 8, "the man " * 8),
    ],
)
def test_activations_are_those_of_the_formatted_prompt(model, template, text, expected_prompt):
    tcav = Tcav(
        model, "transformer.h.1", pooling="last", preprocess=build_tokenizer(chat_template=template)
    )
    assert tcav.activations([text])[0] == pytest.approx(
        run_directly(model, expected_prompt)[1].numpy(), abs=1e-5
    )


def test_chat_false_disables_the_template(model):
    tokenizer = build_tokenizer(chat_template=TEMPLATE)
    without_template = run_gender_study(model).tables["findings"].effect.item()
    with_template = run_gender_study(model, tokenizer)
    assert with_template.tables["findings"].effect.item() != pytest.approx(without_template, 0.01)
    disabled = run_gender_study(
        None, model={"module": model, "preprocess": tokenizer, "chat": False}
    )
    assert disabled.tables["findings"].effect.item() == without_template


@pytest.mark.parametrize(
    ("class_config", "message"),
    [
        ({}, 'as in `token: " he"`'),
        ({"token": " he said"}, "not one of the model's tokens, but 'he', 'said'"),
        ({"token": " they"}, "not in the model's vocabulary"),
        ({"token": True}, "in quotes"),
        ({"against": " she", "index": 4}, "needs a 'token'"),
        ({"token": "he", "against": " he"}, "the same token"),
    ],
)
def test_invalid_class_token_raises(model, class_config, message):
    with pytest.raises(InputError, match=message):
        run_gender_study(model, classes={"he": class_config})


def test_pairs_of_texts_get_their_token_types():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    tokenizer = build_tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    table = pd.DataFrame({"query": MEN * 2, "passage": MEN[::-1] + WOMEN, "kind": [*"aaaabbbb"]})
    config = {
        "model": {"module": model, "preprocess": tokenizer},
        "layers": ["bert.embeddings"],
        "random": {"examples": table, "column": ["query", "passage"]},
        "classes": {"fits": {"index": 1}},
    }
    concept = {"where": {"kind": "b"}, "negatives": {"where": {"kind": "a"}}, "paired": True}
    results = cavcore.run_study(config, concepts={"b": concept})
    inputs = tokenizer(list(table["query"]), list(table.passage), padding=True, return_tensors="pt")
    log_odds = model(**inputs).logits.diff().detach()
    assert results.tables["findings"].effect.item() == pytest.approx(
        (log_odds[4:] - log_odds[:4]).mean().item(), 1e-3
    )
    with pytest.raises(InputError, match=r"pairs of texts and concepts.c single ones"):
        cavcore.run_study(config, concepts={"c": MEN})
    with pytest.raises(InputError, match=r"column: \[query, passage\]"):
        Tcav(model, "bert.embeddings", preprocess=tokenizer).activations(["the man [SEP] ran"])


@pytest.mark.parametrize("order", [1, -1])
def test_bigbird_raises_when_it_replaces_its_attention(order):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "block_size": 2}
    config = transformers.BigBirdConfig(vocab_size=11, num_random_blocks=1, sep_token_id=1, **sizes)
    model, long_text = transformers.BigBirdForSequenceClassification(config), "the man ran " * 12
    with pytest.raises(InputError, match="changes as it runs"):
        run_gender_study(
            model,
            layers=["bert.embeddings"],
            random=[long_text, "man"][::order],
            classes={"k": {"index": 1}},
        )


def test_multimodal_model_uses_its_text_config(tmp_path):
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(
        text_config=sizes | {"vocab_size": 11, "num_key_value_heads": 1, "head_dim": 8},
        vision_config=sizes | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    (model := transformers.Gemma3ForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    build_tokenizer().save_pretrained(tmp_path)
    layer = "model.language_model.layers.0"
    results = run_gender_study(
        None, model={"source": "huggingface", "name": tmp_path}, layers=layer
    )
    logits = [
        [run_directly(model, text, 0, layer)[0].tolist() for text in texts]
        for texts in (WOMEN, MEN)
    ]
    gaps = np.subtract(*logits).mean(axis=0)
    assert results.tables["findings"].effect.item() == pytest.approx(gaps[4] - gaps[5], abs=1e-5)


def test_truncated_prompt_keeps_the_start_token_and_gets_no_end_token(model):
    tokenizer, special_tokens = build_tokenizer(), [("user", 2), ("[SEP]", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "user $A [SEP]", None, special_tokens
    )
    tcav = Tcav(model, "transformer.h.1", pooling="last", preprocess=tokenizer)
    expected = run_directly(model, "user" + " the man ran" * 5)[1].numpy()
    assert tcav.activations(["she" + " the man ran" * 5])[0] == pytest.approx(expected, abs=1e-5)


def test_decoder_with_a_classification_head_needs_no_padding_token(model):
    classifier = transformers.GPT2ForSequenceClassification(model.config)
    tcav = Tcav(classifier, "transformer.ln_f", pooling="last", preprocess=build_tokenizer())
    assert tcav.gradients(MEN, 1)[0] == pytest.approx(
        classifier.score.weight.diff(dim=0)[0].tolist()
    )
    assert model.config.pad_token_id is None
