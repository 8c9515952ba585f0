"""Findings from unpaired, confounded texts, in a model that adds up known weights of words."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import nn
from transformers import PreTrainedTokenizerFast

from cavcore import run_study

FILLERS = [f"w{index}" for index in range(60)]
RARE_SYNONYMS = [f"s{index}" for index in range(80)]
WEIGHTS = {"good": 2.0, "bad": -2.0, "oscar": -0.5, "award": 0.3, "prize": 0.7, "new": 1.0}
WEIGHTS |= {"york": 0.25, "ignored": 0.0, **dict.fromkeys(RARE_SYNONYMS, -1.0)}
PRAISE, BLAME = ([f"{prefix}{index}" for index in range(10)] for prefix in "pn")
WEIGHTS = dict.fromkeys(PRAISE, 0.5) | dict.fromkeys(BLAME, -0.5) | WEIGHTS
VOCABULARY = {word: k for k, word in enumerate(["[UNK]", ".", *FILLERS, *WEIGHTS])}


class WordSum(nn.Module):
    def __init__(self):
        super().__init__()
        vectors = torch.randn(len(VOCABULARY), 24, generator=torch.manual_seed(0))
        vectors[:, 0] = torch.tensor([WEIGHTS.get(word, 0.0) for word in VOCABULARY])
        vectors[-len(RARE_SYNONYMS) :, 1:5] += 5  # synonyms are close to each other
        self.embedding = nn.Embedding.from_pretrained(vectors)

    def forward(self, input_ids):
        return self.embedding(input_ids)[..., :1].sum(dim=1)


def build_tokenizer():
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {"model_max_length": 100, "model_input_names": ["input_ids"], "unk_token": "[UNK]"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


def draw_texts(count, sentiments, insertions=("",), seed=0):
    """Return sentences of fillers, with one of `sentiments` and one of `insertions` inside."""
    rng, texts = np.random.default_rng(seed), []
    for index in range(count):
        words = [*rng.choice(FILLERS, 7), sentiments[index % len(sentiments)]]
        rng.shuffle(words)
        words.insert(rng.integers(1, 8), insertions[index % len(insertions)])
        texts.append(" ".join(filter(None, words)) + ".")
    return texts


POOL = draw_texts(120, ["good", "bad"], seed=1)


def run_text_study(concept, pool=POOL, preprocess=None, **keys):
    return run_study(
        model={"module": WordSum(), "preprocess": preprocess or build_tokenizer()},
        layers=["embedding"],
        random=pool,
        concepts={"c": concept},
        classes={"positive": {"index": 1}},
        **keys,
    )


def get_finding(*arguments, **keys):
    return run_text_study(*arguments, **keys).tables["findings"].iloc[0]


@pytest.mark.parametrize(
    ("insertions", "expected"),
    [(["Oscar"], -0.5), (["New York"], 1.25), (["award", "prize"], 0.5), (RARE_SYNONYMS, -1.0)],
    ids=["word", "phrase", "synonyms", "synonyms that never repeat"],
)
def test_the_located_words_are_removed(insertions, expected):
    finding = get_finding(draw_texts(60, ["good"], insertions))
    assert (finding.evidence, finding.operation) == ("transplanted", "removed")
    assert finding.effect == pytest.approx(expected, abs=0.02)
    assert finding.verdict == ("raises" if expected > 0 else "lowers")
    assert finding.gap == pytest.approx(expected + 2, abs=0.02)
    assert finding.located_by == ("embedding" if len(insertions) > 2 else "")


def test_words_are_located_without_a_tokenizer_that_gives_offsets():
    def encode_text(text):
        return torch.tensor([VOCABULARY[word] for word in text.lower().rstrip(".").split()])

    results = run_text_study(draw_texts(40, ["good"], ["oscar"]), preprocess=encode_text)
    assert results.tables["example_effects"].effect.tolist() == pytest.approx([-0.5] * 40)


def test_a_word_is_removed_from_the_second_text_of_a_pair():
    concept = list(zip(POOL[:40], draw_texts(40, ["good"], ["oscar"]), strict=True))
    finding = get_finding(concept, list(zip(POOL, POOL[::-1], strict=True)))
    assert finding.effect == pytest.approx(-0.5)


def test_a_sentence_is_inserted_into_the_negatives():
    finding = get_finding([f"{text} Oscar award." for text in draw_texts(40, ["good"])])
    assert (finding.operation, finding.effect) == ("inserted", pytest.approx(-0.2))


def test_a_tone_is_swapped_for_the_opposite_sentence_of_its_own_negatives():
    def draw_reviews(tone, sentiment, seed):
        """Both sides have the words of both tones, so only a whole sentence separates them."""
        rng, reviews = np.random.default_rng(seed), []
        for text in draw_texts(60, [sentiment] * 3 + ["good", "bad"], seed=seed):
            mixed = " ".join(rng.permutation([*rng.choice(PRAISE, 5), *rng.choice(BLAME, 5)]))
            reviews.append(f"{mixed} {text} {' '.join(rng.choice(tone, 4))}.")
        return reviews

    sides = {
        "examples": draw_reviews(PRAISE, "good", 2),
        "negatives": draw_reviews(BLAME, "bad", 3),
    }
    finding = get_finding(sides)
    assert (finding.operation, finding.verdict) == ("swapped", "raises")
    assert 2 < finding.effect_low < 4 < finding.effect_high < 6
    assert finding.gap == pytest.approx(4 + 2.4)


def test_examples_that_are_only_the_concept_are_inserted_whole():
    finding = get_finding(RARE_SYNONYMS[:40])
    assert (finding.operation, finding.verdict) == ("inserted", "lowers")
    assert finding.effect_low < -1 < finding.effect_high


def test_a_confounder_alone_is_only_associated():
    finding = get_finding(draw_texts(80, ["good"]))
    assert (finding.evidence, finding.verdict) == ("unpaired", "associated")
    assert finding.effect == pytest.approx(2)
    assert "no part of its examples" in finding.not_isolated


@pytest.mark.parametrize("count", [4, 20])
def test_longer_texts_are_no_concept_although_they_have_more_of_every_word(count):
    sentences = draw_texts(800, ["good", "good", "bad"], seed=4)
    finding = get_finding([" ".join(sentences[k : k + count]) for k in range(0, 800, 20)])
    assert finding.evidence == "unpaired"


def test_the_fixed_words_of_a_template_are_not_removed():
    def fill_template(subject, count):
        return [
            f"{subject} new {a} {b} {c}."
            for a, b, c in np.random.default_rng(count).choice(FILLERS, (count, 3))
        ]

    finding = get_finding(fill_template("oscar", 30), fill_template("ignored", 80))
    assert finding.effect == pytest.approx(-0.5)


@pytest.mark.parametrize(("count", "expected"), [(60, "unclear"), (700, "negligible")])
def test_clearing_a_word_takes_as_many_examples_as_with_given_pairs(count, expected):
    concept = {"examples": draw_texts(count, ["good"], ["ignored"]), "limit": "all"}
    finding = get_finding(concept)
    assert (finding.evidence, finding.verdict) == ("transplanted", expected)
    assert finding.gap_low > 1
