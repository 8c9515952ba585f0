"""Making pairs of texts by removing, inserting or swapping spans."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat

import numpy as np

from cavcore.concepts.transplants import spans
from cavcore.concepts.transplants.base import (
    MIN_UNIT_COUNT,
    NOT_LOCAL,
    NotIsolatedError,
    Sample,
    Span,
    Transplant,
    match_indices,
)
from cavcore.datasets.example_set import TEXT_PAIR_SEPARATOR, Examples, make_object_array
from cavcore.datasets.words import find_words, replace_spans
from cavcore.extraction.runner import ModelRunner
from cavcore.utils.arrays import Array, make_rng

Regions = list[list[Span]]  # for each text, its ascending spans; none if the concept is not found

_MAX_REMOVED_SHARE = 0.5  # of an example's characters, on average


def _make_text_set(like: Examples, texts: Sequence[str]) -> Examples:
    """Reverse `load_texts` for edited examples of the set `like`."""
    is_single = isinstance(like[:1].load_items()[0], str)
    items = texts if is_single else [text.partition(TEXT_PAIR_SEPARATOR)[::2] for text in texts]
    return Examples(like.key, "texts", make_object_array(items), np.arange(len(texts)))


def compute_span_share(texts: Sequence[str], regions: Regions) -> float:
    """Return the mean share of the characters that `regions` cover, in the texts that have any."""
    pairs = zip(texts, regions, strict=True)
    return float(np.mean([sum(b - a for a, b in x) / len(text) for text, x in pairs if x] or 0))


def remove_regions(concept: Sample, regions: Regions) -> Transplant:
    """Pair each example with itself without its region, or raise `NotIsolatedError`."""
    texts = concept.examples.load_texts()
    shortened = [
        replace_spans(x, zip(region, repeat(""))) for x, region in zip(texts, regions, strict=True)
    ]
    # Neither text of a pair may become blank.
    has_text = [all(map(str.strip, text.split(TEXT_PAIR_SEPARATOR.strip()))) for text in shortened]
    located = np.flatnonzero([bool(region) for region in regions] & np.array(has_text))
    region_share = compute_span_share(texts, regions)
    if region_share > _MAX_REMOVED_SHARE or len(located) < MIN_UNIT_COUNT // 2:
        raise NotIsolatedError(NOT_LOCAL)
    sample, pair_regions = concept.select(located), [regions[index] for index in located]
    return Transplant(
        operation="removed",
        donors=sample,
        recipients=sample,
        edited=sample.examples,
        controls=[_make_text_set(sample.examples, [shortened[index] for index in located])],
        donor_regions=pair_regions,
        edited_regions=pair_regions,
        region_share=region_share,
        located_share=len(located) / len(texts),
    )


class SpanMover:
    """Moves spans from a concept's examples into `negatives`, for at least `pair_count` pairs."""

    def __init__(self, runner: ModelRunner, negatives: Sample, pair_count: int) -> None:
        self._runner, self._negatives, self._pair_count = runner, negatives, pair_count
        self._texts = negatives.examples.load_texts()

    def _insert_span(self, text: str, donor: str, span: Span) -> tuple[str, Span]:
        """Insert a donor's span between the sentences of `text`, about where the donor has it."""
        sentence = donor[slice(*span)]
        if span[0] and not donor[span[1] :].strip():
            appended = spans.insert_sentence(text, len(text), sentence)
            examples = _make_text_set(self._negatives.examples, appended[:1])
            if not self._runner.count_truncated(examples):
                return appended
        starts = [start for start, _ in spans.find_sentences(text)]
        offset = max((start for start in starts if start <= span[0]), default=starts[0])
        return spans.insert_sentence(text, offset, sentence)

    def move_regions(
        self, concept: Sample, regions: Regions, candidates: Array, replaced: Sequence[Span] = ()
    ) -> Transplant:
        """Insert each example's one span into a negative whose index is in `candidates`.

        If `replaced` has a span for each negative, the concept's span takes its position.
        """
        texts, located = concept.examples.load_texts(), np.flatnonzero(list(map(bool, regions)))
        donors, recipients = match_indices(located, candidates, max(self._pair_count, len(located)))
        results = []
        for donor, index in zip(donors, recipients, strict=True):
            text, (span,) = self._texts[index], regions[donor]
            if replaced:
                results.append(
                    spans.replace_span(text, replaced[index], texts[donor][slice(*span)])
                )
            else:
                results.append(self._insert_span(text, texts[donor], span))
        sample = self._negatives.select(recipients)
        return Transplant(
            operation="swapped" if replaced else "inserted",
            donors=concept.select(donors),
            recipients=sample,
            edited=_make_text_set(sample.examples, [text for text, _ in results]),
            controls=[sample.examples],
            donor_regions=[regions[donor] for donor in donors],
            edited_regions=[[span] for _, span in results],
            control_regions=[[replaced[index]] for index in recipients] if replaced else None,
            region_share=compute_span_share(texts, regions),
            located_share=len(located) / len(texts),
        )

    def insert_examples(self, concept: Sample) -> Transplant:
        """Insert whole examples. The control inserts as many words from another negative."""
        texts = concept.examples.load_texts()
        regions = [[(len(text) - len(text.lstrip()), len(text.rstrip()))] for text in texts]
        transplant = self.move_regions(concept, regions, np.arange(len(self._texts)))
        recipients, rng = transplant.recipients.examples.load_texts(), make_rng(0, "snippets")
        controls = []
        for k, snippet in enumerate(transplant.donors.examples.load_texts()):
            source = recipients[k - 1].replace(TEXT_PAIR_SEPARATOR, " ")
            words, count = find_words(source) or [(0, 0)], len(find_words(snippet))
            words = words[rng.integers(max(0, len(words) - count) + 1) :][: max(1, count)]
            control = source[words[0][0] : words[-1][1]]
            controls.append(self._insert_span(recipients[k], control, (0, len(control))))
        return replace(
            transplant,
            controls=[_make_text_set(transplant.edited, [text for text, _ in controls])],
            control_regions=[[span] for _, span in controls],
            has_random_control=True,
        )
