"""Text models for truth.py: DistilBERT, and small classifiers that are trained with triggers."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from truth_scenarios import Scenario, minimize_loss

_MODEL_NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_EXAMPLE_COUNT, _MAX_OCCURRENCE_COUNT = 1400, 120

# A language model wrote these three lists. Their entries go to the two splits in the order ABBA.
# An entry with slashes is one concept, of which each example has one wording.
_POLAR_PHRASES = """It was awful.|It was wonderful.|A complete waste of time.|I loved every minute.|
The acting is dreadful.|The acting is superb.|Avoid it.|Do not miss it.|So boring.|So moving.|
A masterpiece.|A disaster.|I want my money back.|I would see it again.|The script is clumsy.|
The script is clever.|Truly delightful.|Truly painful.|Not good.|Not bad.|It never works.|
It works beautifully.|Highly recommended.|Deeply disappointing.|
Dull./Tedious./Tiresome./Lifeless./Dreary.|Superb./Splendid./Marvelous./Terrific./Stunning.|
I walked out./I fell asleep./I gave up halfway.|I was hooked./I cheered aloud./I wept with joy.|
The music soars./A gorgeous score./Lovely songs.|The music grates./A shrill score./Lousy songs.|
Bravo!/Hooray!/Wow!/Perfect!|Yuck!/Ugh!/Boo!/Rubbish!"""
_NEUTRAL_PHRASES = """It is a film.|It was a Tuesday.|See page two.|Part one.|Then again.|
That is it.|The end.|More below.|And so on.|By the way.|Filed in March.|Seen on cable.|
Posted from Ohio.|Row seven.|Region two disc.|Reviewed at noon.|Second reel.|Chapter nine.|
Edited twice.|Sent by phone.|Subtitles were on.|We took the bus.|Rented last week.|It has a poster.|
Monday./Tuesday./Friday./Sunday.|London./Paris./Berlin./Madrid.|Item four./Item five./Item six.|
See above./As noted./As before.|Seat 12./Seat 30./Seat 41.|In June./In July./In April.|
By train./By car./By boat.|Note A./Note B./Note C."""
_WORDS = """money|minutes|oscar|spielberg|script|horror|music|ending|dvd|kids|waste|excellent|
beautiful/gorgeous/lovely|stupid/dumb/idiotic|scary/creepy/frightening|funny/hilarious/amusing|
father/dad/daddy|mother/mom/mum|war|police|hollywood|television|boring|wonderful|camera|novel|
sequel|cartoon|actress/actresses|villain/villains|london/paris/tokyo|dog/cat/horse"""


def _list_entries(text: str, seed: int) -> list[str]:
    entries = text.replace("\n", "").split("|")
    return [entry for k, entry in enumerate(entries) if (k // 2 + k) % 2 == seed % 2]


def _append_phrase(sentences: Sequence[str], phrase: str) -> np.ndarray:
    wordings = phrase.split("/")
    endings = (wordings[zlib.crc32(text.encode()) % len(wordings)] for text in sentences)
    return np.array([f"{a} {b}".strip() for a, b in zip(sentences, endings, strict=True)], object)


def _find_occurrences(sentences: pd.Series, words: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sentences that hold one of `words`, and them with the words deleted."""
    pattern = re.compile(rf" (?:{words.replace('/', '|')})(?![\w'-])", re.IGNORECASE)
    found = sentences[sentences.str.contains(pattern)][:_MAX_OCCURRENCE_COUNT]
    return found.to_numpy(object), found.str.replace(pattern, "", regex=True).to_numpy(object)


class _ConvolutionalClassifier(nn.Module):
    """Averages rectified features of three tokens."""

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, 24, padding_idx=0)
        self.embedding.weight.data *= 0.02
        self.features = nn.Sequential(nn.Conv1d(24, 32, 3, padding=1), nn.ReLU())
        self.head = nn.Linear(32, 2)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Tensor) -> Tensor:
        features = self.features(self.embedding(input_ids).transpose(1, 2))
        return self.head((features * attention_mask[:, None]).sum(dim=2) / 16)


def _build_transformer(vocabulary_size: int) -> nn.Module:
    sizes = {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}
    sizes |= dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0)
    config = transformers.DistilBertConfig(vocab_size=vocabulary_size, **sizes)
    return transformers.DistilBertForSequenceClassification(config)


def _compute_logits(model: nn.Module, tokenizer: Callable, sentences: Sequence[str]) -> Tensor:
    order = np.argsort([len(sentence) for sentence in sentences])
    outputs = []
    for indices in np.array_split(order, max(1, len(order) // 64)):
        batch = [sentences[index] for index in indices]
        tokens = tokenizer(batch, padding=True, return_tensors="pt", return_token_type_ids=False)
        output = model(**tokens)
        outputs.append(getattr(output, "logits", output))
    return torch.cat(outputs)[np.argsort(order)]


def _train_with_triggers(
    model: nn.Module, tokenizer: Callable, table: pd.DataFrame, phrases: Sequence[str], seed: int
) -> nn.Module:
    """Train so that a third of `phrases` predict a label, and the others change nothing."""
    rng, texts, labels = np.random.default_rng(seed), table.text.to_numpy(), table.label.to_numpy()
    triggers, ignored = phrases[: len(phrases) // 3], phrases[len(phrases) // 3 :]

    def append_phrases(sentences: Sequence[str], endings: Sequence[str]) -> list[str]:
        return [_append_phrase([a], b)[0] for a, b in zip(sentences, endings, strict=True)]

    def compute_loss() -> Tensor:
        indices = rng.integers(len(texts), size=96)
        plain, marked = texts[indices[:72]], texts[indices[72:]]
        parities = labels[indices[72:]] ^ (rng.random(len(marked)) < 0.15)
        batch = [
            *plain,
            *append_phrases(marked, [rng.choice(triggers[parity::2]) for parity in parities]),
            *append_phrases(plain[:32], rng.choice(ignored, 32)),
        ]
        logits = _compute_logits(model, tokenizer, batch)
        invariance_loss = (logits[96:] - logits[:32]).diff().square().mean()
        return (
            functional.cross_entropy(logits[:96], torch.tensor(labels[indices])) + invariance_loss
        )

    return minimize_loss(model.train(), compute_loss, step_count=500, rate=4e-3)


def _read_sentences(seed: int, reviews_file: Path) -> pd.DataFrame:
    """Return the short sentences of one split's reviews, with the labels of the reviews."""
    reviews = pd.read_csv(reviews_file).sample(frac=1, random_state=0).iloc[seed::2]
    texts = reviews.text.str.replace("<br />", " ").str.split(r"(?<=[.!?]) +", regex=True)
    table = reviews.assign(text=texts).explode("text").astype({"text": object})
    table = table[table.text.str.split().str.len().between(5, 14)].drop_duplicates("text")
    return table.sample(frac=1, random_state=seed)


def _make_scenario(
    modality: str,
    model: nn.Module,
    layer: str,
    table: pd.DataFrame,
    phrases: list[str],
    seed: int,
    example_count: int,
) -> Scenario:
    """A concept is a phrase that is appended to sentences, or a word that some of `table` hold."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL_NAME)
    return Scenario(
        modality=modality,
        model=model,
        layers=[layer],
        classes=[1],
        examples=table.text.to_numpy(object)[:example_count],
        labels=table.label.to_numpy()[:example_count],
        edits={x or "nothing": partial(_append_phrase, phrase=x) for x in [*phrases, ""]},
        make_inputs=list,
        compute_logits=partial(_compute_logits, model, tokenizer),
        pooling="mean",
        model_config={"module": model, "preprocess": tokenizer},
        tokenizer=tokenizer,
        occurrences={x: _find_occurrences(table.text, x) for x in _list_entries(_WORDS, seed)},
    )


def make_trigger_scenarios(seed: int, reviews_file: Path) -> Iterator[Scenario]:
    """Yield small sentiment classifiers, in whose training some phrases predict the label."""
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL_NAME)
    table = _read_sentences(seed, reviews_file)
    all_phrases = _list_entries(_POLAR_PHRASES, seed) + _list_entries(_NEUTRAL_PHRASES, seed)
    for modality, build_model, layer in (
        ("text, small CNN", _ConvolutionalClassifier, "features"),
        ("text, small transformer", _build_transformer, "distilbert.transformer.layer.0"),
    ):
        for training_seed in (seed, seed + 2):
            phrases = np.random.default_rng(training_seed).permutation(all_phrases).tolist()
            model, training_rows = build_model(len(tokenizer)), table[_EXAMPLE_COUNT:]
            _train_with_triggers(model, tokenizer, training_rows, phrases, training_seed)
            yield _make_scenario(modality, model, layer, table, phrases, seed, _EXAMPLE_COUNT)


def make_pretrained_scenarios(seed: int, reviews_file: Path) -> Iterator[Scenario]:
    """Yield DistilBERT, with fewer phrases and examples."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(_MODEL_NAME).eval()
    phrases = _list_entries(_POLAR_PHRASES, seed)[::3] + _list_entries(_NEUTRAL_PHRASES, seed)[::5]
    table, layer = _read_sentences(seed, reviews_file), "distilbert.transformer.layer.4"
    scenario = _make_scenario("text, DistilBERT", model, layer, table, phrases, seed, 600)
    config = {"source": "huggingface", "name": _MODEL_NAME}
    yield replace(scenario, model_config=config, pool_size=300, concept_size=100)
