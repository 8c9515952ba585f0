"""Splitting texts into sentences, and editing ranges of their characters."""

import re
from collections.abc import Sequence

import numpy as np

from cavcore.concepts.transplants.base import Span
from cavcore.datasets.example_set import TEXT_PAIR_SEPARATOR
from cavcore.utils.arrays import Array

_SEPARATOR = TEXT_PAIR_SEPARATOR.strip()
_SENTENCE_BREAK = re.compile(
    r"(?:(?<=[.!?…])|(?<=[.!?…][\"'”\u2019)]))\s+(?![.!?\s])"
    r"|(?<=[\u3002\uff01\uff1f])"  # full-width marks need no space
    rf"|(?<!\s)\s*(?:(?:\n|<br ?/?>|{_SEPARATOR})\s*)+"
)


def find_sentences(text: str) -> list[Span]:
    """Return the span of each sentence or line. A text that is not blank has at least one."""
    bounds = [len(text) - len(text.lstrip())]
    for match in _SENTENCE_BREAK.finditer(text):
        bounds += match.span()
    bounds.append(len(text.rstrip()))
    spans = zip(bounds[::2], bounds[1::2], strict=True)
    return [(start, stop) for start, stop in spans if start < stop] or [(0, len(text))]


def merge_spans(spans: Sequence[Span], is_selected: Array) -> list[Span]:
    """Return one span for each run of selected `spans`."""
    edges = np.flatnonzero(np.diff(is_selected, prepend=False, append=False)).reshape(-1, 2)
    return [(spans[start][0], spans[stop - 1][1]) for start, stop in edges]


def compute_maxima(sentences: Sequence[Span], words: Sequence[Span], scores: Array) -> Array:
    """Return the highest of the `scores` of the `words` in each of `sentences`."""
    bounds, starts = np.array(sentences), np.array(words)[:, 0]
    is_inside = (bounds[:, :1] <= starts) & (starts < bounds[:, 1:])
    return np.where(is_inside, scores, scores.min()).max(axis=1)


def replace_span(text: str, span: Span, replacement: str) -> tuple[str, Span]:
    """Return `text` with `replacement` at `span`, and the span of the replacement."""
    return text[: span[0]] + replacement + text[span[1] :], (span[0], span[0] + len(replacement))


def insert_sentence(text: str, offset: int, sentence: str) -> tuple[str, Span]:
    """Insert `sentence` before the sentence at `offset`, or after the last. Return its span too."""
    if offset >= len(text.rstrip()):
        before = text.rstrip() + " "
        return before + sentence + text[len(before) - 1 :], (len(before), len(before + sentence))
    return f"{text[:offset]}{sentence} {text[offset:]}", (offset, offset + len(sentence))
