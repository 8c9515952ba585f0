"""Effects of unpaired concepts, from pairs that cavcore makes by moving their located parts."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from cavcore.analyses.effects.pair_changes import make_pair_changes
from cavcore.analyses.effects.pair_previews import make_pair_previews
from cavcore.analyses.effects.pairs import add_unseen_margin, allows_negligible, estimate_pairs
from cavcore.analyses.effects.records import TransplantSummary
from cavcore.analyses.effects.transplant_records import ConceptTransplant, TransplantEffect
from cavcore.concepts.interventions import InterventionRunner
from cavcore.concepts.layer import POOL, LayerRows
from cavcore.concepts.sampling_units import SamplingUnits
from cavcore.concepts.transplants.base import (
    MIN_UNIT_COUNT,
    TOO_FEW,
    NotIsolatedError,
    Sample,
    Transplant,
)
from cavcore.concepts.transplants.detector import compute_auc
from cavcore.concepts.transplants.image_inputs import find_image
from cavcore.concepts.transplants.images import ImageTransplanter
from cavcore.concepts.transplants.texts import TextTransplanter
from cavcore.datasets.example_set import EXTENDED_PAIR_COUNT, Examples
from cavcore.extraction.metadata import SetName
from cavcore.extraction.model_validation import is_gpu_memory_error
from cavcore.stats.effects import Comparison
from cavcore.stats.units import count_units
from cavcore.utils.arrays import Array, make_rng
from cavcore.utils.errors import InputError
from cavcore.utils.tables import Record

_MIN_CARRIED_AUC = 0.8  # of the detector, between the edited inputs and their controls
# Standard deviations of a transplant's own error. benchmarks/truth.py set them on its development
# split: a share of the difference from the alternative pairs, and a share of the effect.
_DISAGREEMENT_SHARE, _RELATIVE_ERROR = 0.7, 0.12
_MAX_NOISE_RATIO = 2  # the spread of the changes over that between the controls
_MAX_PREVIEWED_CONCEPT_COUNT = 100
_REJECTED = "the model rejects the edited examples"  # such as a text without its mask token

Transplanter = ImageTransplanter | TextTransplanter


class _Side(NamedTuple):
    """One side of a transplant's pairs, after its forward passes."""

    examples: Examples
    targets: Array  # (pairs, classes)
    scores: Array  # of the concept's detector, if the transplant has one to check


class _Changes(NamedTuple):
    """Differences of targets, each of the shape (pairs, classes)."""

    values: Array  # within the pairs
    alternative: Array  # within the pairs that were made in another way
    noise: Array  # between two controls; with only one, all of `values` may be noise


@dataclass
class TransplantMeasurement:
    """Makes and measures the pairs of one model's unpaired concepts."""

    layer: LayerRows  # any layer, for the sets' metadata
    runner: InterventionRunner
    units: SamplingUnits
    pair_count: int
    scales: Array  # the standard deviation of each class's target over the pool
    bounds: Sequence[float]
    _pool_transplanter: Transplanter | None = None
    # The latest ones. Pairs share sides with their alternative, and textures share their control.
    _sides: deque[_Side] = field(default_factory=lambda: deque(maxlen=3))

    def _shuffle_set(self, name: SetName) -> Sample:
        extractor, labels = self.runner.extractor, self.units.get_labels(name)
        order = make_rng(extractor.setup.data_seed, "transplants").permutation(len(labels))
        targets = self.runner.get_baseline_targets(name)
        return Sample(extractor.get_examples(name), labels, targets).select(order)

    def _find_modality(self, name: SetName) -> str | None:
        examples = self.runner.extractor.get_examples(name)
        (inputs,) = self.runner.model_runner.encode_each(examples[:1])
        if find_image(inputs) is not None:
            return "images"
        return "texts" if examples.kind == "texts" else None

    def _create_transplanter(self, negatives: SetName, modality: str) -> Transplanter:
        runner, sample = self.runner.model_runner, self._shuffle_set(negatives)
        pair_count = min(self.pair_count, EXTENDED_PAIR_COUNT)
        if modality == "images":
            return ImageTransplanter(runner, sample, pair_count)
        has_pool = negatives != POOL and self._find_modality(POOL) == modality
        pool = self._shuffle_set(POOL) if has_pool else None
        return TextTransplanter(runner, sample, pair_count, pool)

    def _make_pairs(self, concept: str) -> Transplant:
        examples: SetName = "concept", concept
        negatives, modality = self.layer.get_negatives_name(concept), self._find_modality(examples)
        if modality is None or modality != self._find_modality(negatives):
            raise NotIsolatedError("the model's inputs are neither images nor texts")
        if (
            min(count_units(self.units.get_labels(x)) for x in (examples, negatives))
            < MIN_UNIT_COUNT
        ):
            raise NotIsolatedError(TOO_FEW)
        if negatives != POOL:
            transplanter = self._create_transplanter(negatives, modality)
        else:
            transplanter = self._pool_transplanter or self._create_transplanter(POOL, modality)
            self._pool_transplanter = transplanter
        return transplanter.make_pairs(self._shuffle_set(examples))

    def _run_side(self, transplant: Transplant, examples: Examples) -> _Side:
        """Run `examples`, unless their outputs are known."""
        if examples is transplant.recipients.examples:
            return _Side(examples, transplant.recipients.targets, np.empty(0))
        if known := next((side for side in self._sides if side.examples is examples), None):
            return known
        targets, scores = np.empty((len(examples), len(self.bounds))), np.empty(len(examples))
        layouts = [transplant.layout] if transplant.layout and transplant.score_batch else []
        for batch in self.runner.model_runner.read_batches(examples, layouts, None, True):
            assert batch.outputs is not None
            targets[batch.indices] = self.runner.targets.compute_values_from_stored(batch.outputs)
            if transplant.score_batch:
                scores[batch.indices] = transplant.score_batch(batch.values[0])
        if not np.isfinite(targets).all():
            raise NotIsolatedError("the model's output is not finite for the edited examples")
        return _Side(examples, targets, scores)

    def _run_pairs(self, transplant: Transplant) -> _Changes:
        """Return the changes. Raise `NotIsolatedError` if the edited inputs lack the concept."""

        def run(examples: Examples) -> _Side:
            self._sides.append(side := self._run_side(transplant, examples))
            return side

        controls = list(map(run, transplant.controls))
        edited = run(transplant.edited)
        changes = edited.targets - np.mean([side.targets for side in controls], axis=0)
        noise = controls[0].targets - controls[1].targets if len(controls) > 1 else changes
        if transplant.alternative is None:
            return _Changes(changes, changes, noise)
        first, second = map(run, transplant.alternative)
        if transplant.score_batch and compute_auc(edited.scores, second.scores) < _MIN_CARRIED_AUC:
            raise NotIsolatedError("the located part does not show the concept in other examples")
        return _Changes(changes, first.targets - second.targets, noise)

    def _estimate_effects(
        self, concept: str, transplant: Transplant, changes: _Changes
    ) -> Iterator[TransplantEffect]:
        labels = np.r_[transplant.donors.labels, transplant.recipients.labels]
        edited_rows, control_rows = np.split(np.arange(len(labels)), 2)
        comparison = Comparison(edited_rows, control_rows, paired=True)
        rows = estimate_pairs(comparison, np.r_[changes.values, 0 * changes.values], labels)
        effects = changes.values.mean(axis=0)
        own_variances = np.square(
            _DISAGREEMENT_SHARE * (changes.alternative.mean(axis=0) - effects)
        )
        own_variances += np.square(_RELATIVE_ERROR * effects) if transplant.layout else 0
        for k, (estimate, summary) in enumerate(rows):
            estimate = replace(estimate, variance=estimate.variance + own_variances[k].item())
            bound, magnitude = self.bounds[k], summary.largest_change
            max_noise = _MAX_NOISE_RATIO * changes.noise[:, k].std()
            if transplant.has_random_control and summary.spread <= max_noise:
                # Single pairs then say nothing about the concept, so only their mean is judged.
                magnitude, summary = abs(estimate.effect), replace(summary, largest_change=math.nan)
            if magnitude <= bound:
                count = summary.effective_count
                estimate = add_unseen_margin(estimate, count, float(self.scales[k]))
                summary = replace(summary, may_be_negligible=allows_negligible(count, bound))
            yield TransplantEffect(self._classes[k], estimate, bound, summary, concept=concept)

    @property
    def _classes(self) -> list[str]:
        return [entry.name for entry in self.runner.extractor.setup.classes]

    def _measure_concept(self, concept: str, has_previews: bool) -> Iterator[Record]:
        try:
            transplant = self._make_pairs(concept)
            changes = self._run_pairs(transplant)
        except (NotIsolatedError, InputError) as error:
            if is_gpu_memory_error(error.__cause__):
                raise
            reason = _REJECTED if isinstance(error, InputError) else str(error)
            yield ConceptTransplant(TransplantSummary(not_isolated=reason), concept=concept)
            return
        summary = TransplantSummary(
            operation=transplant.operation,
            located_by=transplant.layout.name if transplant.layout else "",
            located_share=transplant.located_share,
            region_share=transplant.region_share,
        )
        yield ConceptTransplant(summary, concept=concept)
        yield from self._estimate_effects(concept, transplant, changes)
        yield make_pair_changes(
            concept, self._classes, transplant.recipients.examples, changes.values
        )
        if has_previews:
            runner = self.runner.model_runner
            yield from make_pair_previews(
                runner, concept, self._classes, transplant, changes.values
            )

    def measure_concepts(self) -> Iterator[Record]:
        """Yield for each unpaired concept its effects, or why no pairs could be made."""
        designs = {
            name: self.layer.metadata["concept", name].design for name in self.layer.concepts
        }
        concepts = [name for name, design in designs.items() if design.evidence == "unpaired"]
        for index, concept in enumerate(concepts):
            yield from self._measure_concept(concept, index < _MAX_PREVIEWED_CONCEPT_COUNT)
