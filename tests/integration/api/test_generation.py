"""`steer` and `erase` during the `generate` method of a language model."""

from functools import cache

import pytest
import torch
import transformers
from torch.testing import assert_close

from cavcore import InputError
from cavcore.concepts.shift import Erasure
from cavcore.concepts.torch_edit_context import apply_edit
from cavcore.concepts.torch_edits import make_erasing_edit
from cavcore.config.inputs import Model
from in_memory_studies import run_paired_study


@cache
def get_language_study(pooling):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=30,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
        eos_token_id=None,
        pad_token_id=0,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    pool = torch.randint(1, 30, (24, 4), generator=torch.Generator().manual_seed(1))
    examples = pool.clone()
    examples[:, [0, -1]] = 7
    model_section = {"module": model, "task": "next_token"}
    return model, run_paired_study(model_section, "model.layers.0", pooling, examples, pool)


def generate_logits(model, **options):
    tokens = torch.tensor([[0, 0, 5, 9], [3, 8, 2, 4]])
    output = model.generate(
        tokens,
        attention_mask=(tokens > 0).long(),
        max_new_tokens=4,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


@pytest.mark.parametrize("action", ["steer", "erase"])
@pytest.mark.parametrize("pooling", ["last", "mean", "max", "cls", "flatten"])
def test_generation_does_not_depend_on_the_cache(pooling, action):
    model, results = get_language_study(pooling)
    if action == "erase":  # the pooled eraser itself, whatever share of the effect it removes
        (shifts,) = results._load_shifts()[""].values()
        edit = make_erasing_edit(Erasure(shift := shifts.get_shift("c"), shifts.get_eraser("c")))
        context = apply_edit(model, Model(source="python", name="m"), shift.site, edit)
    else:
        context = results.steer(model, "c", "model.layers.0", 2.0)
    unedited = generate_logits(model)
    with context:
        cached = generate_logits(model)
        assert (cached - unedited).abs().max() > 0.1
        for options in ({"use_cache": False}, {"cache_implementation": "static"}):
            assert_close(generate_logits(model, **options), cached, atol=1e-4, rtol=0)
        beams = [generate_logits(model, num_beams=3, use_cache=use) for use in (True, False)]
        assert_close(*beams, atol=1e-4, rtol=0)


@torch.no_grad()
def test_generation_steers_the_last_prompt_token_and_each_new_token():
    model, results = get_language_study("last")
    shift = torch.from_numpy(results._load_shifts()[""]["model.layers.0"].get_shift("c").vector)
    with results.steer(model, "c", "model.layers.0"):
        logits = generate_logits(model, use_cache=False)[:, 0]
        with pytest.raises(InputError, match="would lack the edit"):
            model.state_dict()
    tokens = torch.cat([torch.tensor([5, 9]), logits.argmax(1)[:-1]])
    added = (torch.arange(5) >= 1)[:, None] * shift
    with model.model.layers[0].register_forward_hook(lambda _m, _i, output: output + added):
        assert_close(logits, model(tokens[None]).logits[0, 1:], atol=1e-4, rtol=0)


def test_chunked_prompts_and_speculative_decoding_give_the_same_tokens():
    model, results = get_language_study("last")
    prompt = torch.tensor([[5, 9, 3, 5, 9]])
    unedited = model.generate(prompt, max_new_tokens=6, do_sample=False)
    with results.steer(model, "c", "model.layers.0", 2.0):
        expected, *others = (
            model.generate(prompt, max_new_tokens=6, do_sample=False, **options)
            for options in ({}, {"prefill_chunk_size": 2}, {"prompt_lookup_num_tokens": 2})
        )
    assert not torch.equal(expected, unedited)
    assert all(torch.equal(tokens, expected) for tokens in others)


def test_steering_changes_the_generated_tokens():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, pad_token_id=0)
    language_model = transformers.GPT2LMHeadModel(config).eval()
    classifier = transformers.GPT2ForSequenceClassification(config)
    classifier.transformer = language_model.transformer
    pool = torch.randint(1, 50, (40, 4), generator=torch.Generator().manual_seed(0))
    sevens = torch.cat([pool[:, :3], torch.full((40, 1), 7)], 1)
    results = run_paired_study(
        classifier, "transformer.h.0", "last", sevens, pool, effects={"examples": 8}
    )

    def generate_tokens():
        return language_model.generate(pool[:5], attention_mask=torch.ones(5, 4), max_new_tokens=6)[
            :, 4:
        ]

    before = generate_tokens()
    with results.steer(language_model, "c", "transformer.h.0", 20):
        assert (generate_tokens() == 7).all()  # the input and output embeddings are tied
    assert torch.equal(generate_tokens(), before)
    assert not (before == 7).all()
