"""Locating a concept in its texts: as the whole text, as words, or as one sentence."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from cavcore.concepts.transplants import spans
from cavcore.concepts.transplants.base import (
    NOT_LOCAL,
    NOT_LOCATED,
    NotIsolatedError,
    Sample,
    Span,
    Transplant,
)
from cavcore.concepts.transplants.detector import Bags, Normalizer, detect_concept
from cavcore.concepts.transplants.phrases import PhraseSearch
from cavcore.concepts.transplants.positions import LayerSearch
from cavcore.concepts.transplants.text_pairs import (
    Regions,
    SpanMover,
    compute_span_share,
    remove_regions,
)
from cavcore.concepts.transplants.text_units import UnitReader, list_token_layouts
from cavcore.datasets.example_set import EXTENDED_PAIR_COUNT
from cavcore.datasets.words import find_words
from cavcore.extraction.runner import ModelRunner
from cavcore.utils.arrays import Array, safe_divide

_MAX_CHARACTER_COUNT = 400_000  # of the texts whose words are counted, on each side
_MAX_SNIPPET_WORD_COUNT = 4  # distinct words of an example that is nothing but the concept
_MAX_SENTENCE_SHARE = 0.8  # of an example's characters, on average
_MIN_WHOLE_SENTENCE_SHARE = 0.6  # of the examples, for their phrases to be moved and not removed
_MIN_TOPIC_AUC = 0.6  # the pool has the topic too, so this stays low


def _limit_texts(sample: Sample, pair_count: int) -> Sample:
    """Return the texts whose words are counted, which are more than a layer is read for."""
    sample = sample.select(slice(EXTENDED_PAIR_COUNT))
    lengths = np.cumsum(list(map(len, sample.examples.load_texts())))
    return sample.limit(max(pair_count, int(np.searchsorted(lengths, _MAX_CHARACTER_COUNT))))


def _count_distinct_words(texts: Sequence[str]) -> float:
    words = ({text[slice(*span)] for span in find_words(text)} for text in texts)
    return float(np.median([sum(word[0].isalnum() for word in distinct) for distinct in words]))


def _is_whole_sentence(text: str, region: Sequence[Span]) -> bool:
    starts, stops = zip(*spans.find_sentences(text), strict=True)
    return len(region) == 1 and region[0][0] in starts and region[0][1] in stops


def _standardize_scores(scores: Sequence[Array]) -> list[Array]:
    return [safe_divide(values, np.concatenate(scores).std(), 0.0) for values in scores]


class TextTransplanter:
    """Makes pairs for the concepts that share `negatives`.

    `pool` is given if the negatives are the concept's own, which may then hold its opposite.
    """

    def __init__(
        self, runner: ModelRunner, negatives: Sample, pair_count: int, pool: Sample | None
    ) -> None:
        self._pair_count, self._pool = pair_count, pool
        self._negatives = negatives = _limit_texts(negatives, pair_count)
        self._mover = SpanMover(runner, negatives, pair_count)
        self._layouts = list_token_layouts(runner, negatives.examples)
        self._words = UnitReader(runner, find_words)
        self._sentences = UnitReader(runner, spans.find_sentences)
        searched = negatives.limit(pair_count)
        self._word_search = LayerSearch(searched, self._words.read_bags)
        self._sentence_search = LayerSearch(searched, self._sentences.read_bags)
        self._word_count = _count_distinct_words(searched.examples.load_texts())

    @cached_property
    def _phrase_search(self) -> PhraseSearch:
        return PhraseSearch(self._negatives.examples.load_texts(), self._negatives.folds)

    def _transplant_words(self, concept: Sample) -> Transplant:
        """Remove the words that the first layer recognizes, such as synonyms that never repeat."""
        location = self._word_search.locate_concept(concept, self._layouts[:1])
        threshold = location.detection.threshold
        is_concept = (scores > threshold for scores in location.detection.concept_scores)
        regions = list(map(spans.merge_spans, self._words.list_units(concept.examples), is_concept))
        return replace(remove_regions(concept, regions), layout=location.layout)

    def _score_topic(self, sides: Sequence[Sample], sentences: Regions) -> list[Array] | None:
        """Score the `sentences` of both `sides` by the words that tell both from the pool.

        Praise and complaints about the service differ in any praise, but share only the service.
        """
        if self._pool is None or not self._pool.folds.any():
            return None
        pool = self._pool.limit(self._pair_count)
        *side_bags, pool_bags = (self._words.read_bags(x, self._layouts[0]) for x in (*sides, pool))
        if not (pool_bags and all(side_bags)):
            return None
        normalizer = Normalizer(pool_bags)
        bags = Bags([bag for side in side_bags for bag in side or ()], normalizer)
        folds = np.concatenate([side.folds for side in sides]), pool.folds
        detection = detect_concept(bags, Bags(pool_bags, normalizer), folds)
        if detection.auc < _MIN_TOPIC_AUC:
            return None
        words = (units for side in sides for units in self._words.list_units(side.examples))
        return list(map(spans.compute_maxima, sentences, words, detection.concept_scores))

    def _transplant_sentences(self, concept: Sample) -> Transplant:
        """Move the sentence that shows the concept most, for a topic or a tone."""
        texts, sides = concept.examples.load_texts(), (concept, self._sentence_search.negatives)
        if np.median([len(spans.find_sentences(text)) for text in texts]) < 2:
            raise NotIsolatedError(NOT_LOCATED)
        location = self._sentence_search.locate_concept(concept, self._layouts[1:] or self._layouts)
        detection = location.detection
        sentences = [units for side in sides for units in self._sentences.list_units(side.examples)]
        scores = [*detection.concept_scores, *(-values for values in detection.negative_scores)]
        if topic_scores := self._score_topic(sides, sentences):
            scores = list(
                map(np.add, _standardize_scores(scores), _standardize_scores(topic_scores))
            )
        best = [units[values.argmax()] for units, values in zip(sentences, scores, strict=True)]
        located, candidates = detection.select_examples()
        regions = [[best[index]] if index in located else [] for index in range(len(texts))]
        if compute_span_share(texts, regions) > _MAX_SENTENCE_SHARE:
            raise NotIsolatedError(NOT_LOCAL)
        opposites = best[len(texts) :] if self._pool else []
        transplant = self._mover.move_regions(concept, regions, candidates, opposites)
        return replace(transplant, layout=location.layout)

    def make_pairs(self, sample: Sample) -> Transplant:
        """Return the pairs for a concept's examples, or raise `NotIsolatedError`."""
        concept = _limit_texts(sample, self._pair_count)
        texts = concept.examples.load_texts()
        if _count_distinct_words(texts) <= min(_MAX_SNIPPET_WORD_COUNT, self._word_count / 2):
            return self._mover.insert_examples(concept)
        if found := self._phrase_search.locate_concept(texts, concept.folds):
            regions, candidates = found
            if np.mean(list(map(_is_whole_sentence, texts, regions))) < _MIN_WHOLE_SENTENCE_SHARE:
                return remove_regions(concept, regions)
            longest = [sorted(x, key=lambda span: span[0] - span[1])[:1] for x in regions]
            return self._mover.move_regions(concept, longest, candidates)
        with suppress(NotIsolatedError):
            return self._transplant_words(concept.limit(self._pair_count))
        return self._transplant_sentences(concept.limit(self._pair_count))
