"""Finding the words and phrases that a concept's texts have and its negatives lack.

This needs no model, so it works with any tokenizer, and its spans are exact.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cavcore.concepts.transplants.base import Span
from cavcore.concepts.transplants.spans import find_sentences, merge_spans
from cavcore.datasets.words import find_words
from cavcore.utils.arrays import Array

Phrase = tuple[str, ...]

_MAX_ANCHOR_LENGTH, _MAX_PHRASE_LENGTH = 4, 60  # in words
_MAX_WORD_COUNT = 2000  # of one text
_MAX_PHRASE_COUNT = 50
_MIN_TEXT_COUNT = 2  # that a phrase must add to those covered
_MIN_FREQUENCY_RATIO = 5  # a phrase's share of the concept's texts over that of the negatives
_MIN_COLLOCATION_SHARE = 0.9  # of a phrase's texts, in which a neighboring word must occur
_MIN_TEMPLATE_SHARE = 0.08  # of the negatives' words; "the" has about 0.06 in English
_MIN_SHARE_DIFFERENCE = 0.8  # of held-out texts with a phrase; it corresponds to an AUC of 0.9


class Words(NamedTuple):
    """The words of a text, in lower case."""

    words: Phrase
    spans: list[Span]
    is_first: list[bool]  # whether each word starts a sentence

    @classmethod
    def from_text(cls, text: str) -> "Words":
        """Split `text`."""
        spans, starts = find_words(text)[:_MAX_WORD_COUNT], dict(find_sentences(text))
        words = tuple(text[start:stop].casefold() for start, stop in spans)
        return cls(words, spans, [start in starts for start, _ in spans])

    def list_anchors(self) -> set[Phrase]:
        """Return the text's short phrases that lie within one sentence."""
        anchors = set()
        for start in range(len(self.words)):
            for stop in range(start + 1, min(start + _MAX_ANCHOR_LENGTH, len(self.words)) + 1):
                if stop > start + 1 and self.is_first[stop - 1]:
                    break
                anchors.add(self.words[start:stop])
        return anchors

    def find_phrase(self, phrase: Phrase) -> list[int]:
        """Return the index of the first word of each occurrence."""
        starts = (k for k, word in enumerate(self.words) if word == phrase[0])
        return [k for k in starts if self.words[k : k + len(phrase)] == phrase]

    def find_spans(self, phrases: Iterable[Phrase]) -> list[Span]:
        """Return the ascending, disjoint spans that `phrases` cover."""
        is_covered = np.zeros(len(self.words), bool)
        for phrase in phrases:
            for start in self.find_phrase(phrase):
                is_covered[start : start + len(phrase)] = True
        return merge_spans(self.spans, is_covered)


def _list_extensions(
    phrase: Phrase, texts: Sequence[Words], step: int
) -> dict[Phrase, list[Words]]:
    """Return the texts by `phrase` with their next (`step` 1) or previous (-1) word."""
    extensions = defaultdict(list)
    for text in texts:
        found = set()
        for start in text.find_phrase(phrase):
            start, stop = start + min(step, 0), start + len(phrase) + max(step, 0)
            if start >= 0 and stop <= len(text.words) and not any(text.is_first[start + 1 : stop]):
                found.add(text.words[start:stop])
        for extension in sorted(found):
            extensions[extension].append(text)
    return extensions


def _extend_phrase(
    phrase: Phrase, texts: Sequence[Words], specific: Container[Phrase], template: Container[str]
) -> list[Phrase]:
    """Add the words of its sentence that nearly always come with `phrase`.

    That is one word, or any of several `specific` ones, as in "item four" and "item five". The
    words of a `template` come with every text, so they are never added.
    """
    min_count = max(_MIN_TEXT_COUNT + 1, _MIN_COLLOCATION_SHARE * len(texts))
    for step in (1, -1) if len(phrase) < _MAX_PHRASE_LENGTH else ():
        extensions = {}
        for extension, found in _list_extensions(phrase, texts, step).items():
            word = extension[-1 if step > 0 else 0]
            if word not in template and (len(found) >= min_count or (word,) in specific):
                extensions[extension] = found
        if sum(map(len, extensions.values())) >= min_count:
            return [
                x for item in extensions.items() for x in _extend_phrase(*item, specific, template)
            ]
    return [phrase]


def _select_phrases(
    texts: Sequence[Words],
    anchors: Sequence[set[Phrase]],
    negative_shares: dict[Phrase, float],
    template: Container[str],
) -> list[Phrase]:
    """Greedily cover `texts` with phrases that few negatives have."""
    indices_by_anchor: dict[Phrase, set[int]] = defaultdict(set)
    for index, text_anchors in enumerate(anchors):
        for anchor in text_anchors:
            indices_by_anchor[anchor].add(index)
    # The order makes ties independent of the hash seed.
    candidates = {
        anchor: indices
        for anchor, indices in sorted(x for x in indices_by_anchor.items() if len(x[1]) > 1)
        if len(indices) / len(texts) >= _MIN_FREQUENCY_RATIO * negative_shares.get(anchor, 0)
    }
    uncovered, phrases = set(range(len(texts))), list[Phrase]()

    def compute_gain(anchor: Phrase) -> float:
        # A word of the confounder occurs in covered texts too, and a synonym does not.
        new_count = len(candidates[anchor] & uncovered)
        expected_count = negative_shares.get(anchor, 0) * len(texts)
        return 2 * new_count - len(candidates[anchor]) - expected_count

    while candidates and len(phrases) < _MAX_PHRASE_COUNT:
        anchor = max(candidates, key=compute_gain)
        if compute_gain(anchor) < _MIN_TEXT_COUNT - 0.5:
            break
        indices = candidates[anchor]
        phrases += _extend_phrase(anchor, [texts[k] for k in sorted(indices)], candidates, template)
        uncovered -= indices
    return phrases


def _scale_share(share: float, length_ratio: float) -> float:
    """Return the share of the negatives that would have a phrase if they were so much longer."""
    return 1 - (1 - share) ** length_ratio


class PhraseSearch:
    """Locates any number of concepts by their words, against one sample of negatives."""

    def __init__(self, negatives: Sequence[str], folds: Array) -> None:
        self._negatives, self._folds = list(map(Words.from_text, negatives)), folds
        self._counts = [Counter[Phrase](), Counter[Phrase]()]
        for text, fold in zip(self._negatives, folds, strict=True):
            self._counts[fold].update(text.list_anchors())
        counts = Counter(word for text in self._negatives for word in text.words if word.isalnum())
        min_count = max(_MIN_TEMPLATE_SHARE * counts.total(), _MIN_COLLOCATION_SHARE * len(folds))
        self._template = {word for word, count in counts.items() if count >= min_count}

    def _compute_shares(
        self, folds: Sequence[int], anchors: set[Phrase], length_ratio: float
    ) -> dict[Phrase, float]:
        count = np.isin(self._folds, folds).sum()
        shares = {x: sum(self._counts[k][x] for k in folds) / count for x in anchors}
        return {anchor: _scale_share(share, length_ratio) for anchor, share in shares.items()}

    def locate_concept(
        self, concept: Sequence[str], folds: Array
    ) -> tuple[list[list[Span]], Array] | None:
        """Return the concept's spans in each text, and the indices of negatives without any.

        The result is None unless phrases that are selected on one fold cover the other.
        """
        texts = list(map(Words.from_text, concept))
        anchors = [text.list_anchors() for text in texts]
        counts = Counter(anchor for text_anchors in anchors for anchor in text_anchors)
        repeated = {anchor for anchor, count in counts.items() if count > 1}
        lengths = [np.mean([len(text.words) for text in side]) for side in (texts, self._negatives)]
        length_ratio, found_counts = max(1.0, float(lengths[0] / lengths[1].clip(1))), np.zeros(2)
        for fold in (0, 1):
            fitted = np.flatnonzero(folds != fold)
            phrases = _select_phrases(
                [texts[k] for k in fitted],
                [anchors[k] & repeated for k in fitted],
                self._compute_shares([1 - fold], repeated, length_ratio),
                self._template,
            )
            for side, (words, word_folds) in enumerate(
                [(texts, folds), (self._negatives, self._folds)]
            ):
                held_out = (words[k] for k in np.flatnonzero(word_folds == fold))
                found_counts[side] += sum(any(map(x.find_phrase, phrases)) for x in held_out)
        shares = found_counts / [len(texts), len(self._negatives)]
        if shares[0] - _scale_share(shares[1], length_ratio) < _MIN_SHARE_DIFFERENCE:
            return None
        phrases = _select_phrases(
            texts, anchors, self._compute_shares([0, 1], repeated, length_ratio), self._template
        )
        lacks_concept = [not any(map(text.find_phrase, phrases)) for text in self._negatives]
        return [text.find_spans(phrases) for text in texts], np.flatnonzero(lacks_concept)
