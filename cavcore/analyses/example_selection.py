"""Selecting the examples in which each concept is strongest and weakest, and locating it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from cavcore.analyses.galleries import MIN_RANKING_AUC, ExampleReference, GalleryExample
from cavcore.analyses.moved_pairs import select_moved_pairs
from cavcore.analyses.thumbnails import HeatMap, make_thumbnails
from cavcore.concepts.interventions import InterventionRunner
from cavcore.concepts.layer import CONCEPT_BATCH_SIZE, POOL, LayerRows
from cavcore.concepts.shift import Locator
from cavcore.concepts.shift_estimation import ShiftEstimator
from cavcore.datasets.example_set import Examples
from cavcore.extraction.extractor import Extractor
from cavcore.extraction.metadata import SetName
from cavcore.stats.scoring import compute_auc
from cavcore.utils.arrays import Array, make_rng, safe_divide
from cavcore.utils.tables import PartialResult, Record
from cavcore.utils.threads import make_slices

# A large study has smaller groups, so that its table and its page stay small.
_MAX_TABLE_GROUP_SIZE, _MAX_TABLE_ROW_COUNT = 10, 40_000
_MAX_GALLERY_GROUP_SIZE, _MAX_THUMBNAIL_COUNT, _MAX_GALLERY_CLASS_COUNT = 6, 2400, 3
# Besides two groups for each class. See `_select_extremes` and `make_gallery`.
_BASE_TABLE_GROUP_COUNT, _BASE_GALLERY_GROUP_COUNT = 3, 6
_MAX_LARGE_THUMBNAIL_COUNT, _MAX_MOVED_PAIR_COUNT = 500, 3
_KINDS_WITH_HEAT_MAP = ("sample", "strongest")


@dataclass(frozen=True)
class StrongestExample(Record):
    """An example at one `end` of a set's ranking by the concept's strength."""

    table = "strongest_examples"
    class_name: str  # "" unless the set is a class
    among: str  # the set's role
    end: str
    rank: int
    reference: ExampleReference


class _ConceptStrengths(NamedTuple):
    """The strength of a concept in the examples of each set, at one layer."""

    layer_index: int
    by_set: dict[SetName, Array]  # 0 is the mean of the negatives, and 1 that of the concept
    separation: float  # of the concept's examples from its negatives, in standard deviations
    auc: float  # of the same examples

    @property
    def is_informative(self) -> bool:
        """Whether a ranking by these strengths reflects the concept."""
        return self.auc >= MIN_RANKING_AUC


class _Group(NamedTuple):
    kind: str
    set_name: SetName
    indices: Array


def _compute_strengths(
    layer_index: int, layer: LayerRows, concepts: Sequence[str]
) -> Iterator[_ConceptStrengths]:
    """Project each example on the shift of the half that it is not in.

    The pool is large, so its examples are projected on the shift itself.
    """
    vectors = [v for name in concepts for v in (layer.shifts[name], layer.shift_errors[name])]
    projections = layer.project_sets(concepts, np.array(vectors), include_pool=True)
    for k, concept in enumerate(concepts):
        positives: SetName = "concept", concept
        negatives, halves = layer.get_negatives_name(concept), layer.assign_halves(concept)
        squared_norm = np.einsum("i,i->", layer.shifts[concept], layer.shifts[concept], dtype=float)
        columns = slice(2 * k, 2 * k + 2)  # of the shift and of its error
        origin, by_set = projections[negatives][:, columns].mean(axis=0), {}
        for name in (positives, negatives):
            values, errors = (projections[name][:, columns] - origin).T
            held_out = values - halves[layer.spans[name]] * errors
            by_set[name] = safe_divide(held_out, squared_norm, 0.0)
        difference = by_set[positives].mean() - by_set[negatives].mean()
        deviation = np.sqrt(by_set[positives].var() + by_set[negatives].var())
        by_set[POOL] = safe_divide(projections[POOL][:, 2 * k] - origin[0], squared_norm, 0.0)
        separation = float(safe_divide(difference, deviation, 0.0))
        auc = float(compute_auc(by_set[positives][None], by_set[negatives][None])[0])
        yield _ConceptStrengths(layer_index, by_set, separation, auc)


class _ExampleSelector:
    """Uses for each concept the layer that separates it best, preferring those that allow a map."""

    def __init__(self, layers: Sequence[LayerRows], extractor: Extractor) -> None:
        self._layers, self._extractor = layers, extractor
        self._has_model = extractor.setup.model.source != "activations"
        self._classes = [n for n in layers[0].metadata if n[0] == "class" and self._has_model]
        self._estimators = list(map(ShiftEstimator, layers))
        self._strengths: dict[str, _ConceptStrengths] = {}
        for batch in make_slices(len(layers[0].concepts), CONCEPT_BATCH_SIZE):
            concepts = layers[0].concepts[batch]
            by_layer = (_compute_strengths(k, layer, concepts) for k, layer in enumerate(layers))
            for concept, *candidates in zip(concepts, *by_layer, strict=True):
                self._strengths[concept] = max(candidates, key=self._get_preference)
        self._add_class_strengths()

    def _get_preference(self, entry: _ConceptStrengths) -> tuple[bool, bool, float]:
        has_positions = self._extractor.poolers[entry.layer_index].channel_axis is not None
        return entry.is_informative, has_positions, entry.separation

    def _add_class_strengths(self) -> None:
        """Run the classes' examples, since extraction stored only their gradients."""
        projectors = {}
        for index in sorted({entry.layer_index for entry in self._strengths.values()}):
            concepts = [name for name, s in self._strengths.items() if s.layer_index == index]
            shifts = list(map(self._estimators[index].get_shift, concepts))
            vectors = np.array([shift.vector.ravel() for shift in shifts])
            origins = np.array([np.vdot(shift.negatives_mean, shift.vector) for shift in shifts])
            projectors[index] = concepts, vectors, origins, np.einsum("ij,ij->i", vectors, vectors)
        for name in self._classes:
            examples = self._extractor.get_examples(name)
            for entry in self._strengths.values():
                entry.by_set[name] = np.empty(len(examples))
            for batch, pooled in self._extractor.iterate_rows(examples, list(projectors), None):
                for rows, projector in zip(pooled, projectors.values(), strict=True):
                    concepts, vectors, origins, squared_norms = projector
                    projections = np.einsum("ij,kj->ik", rows, vectors) - origins
                    strengths = safe_divide(projections, squared_norms, 0.0)
                    for concept, values in zip(concepts, strengths.T, strict=True):
                        self._strengths[concept].by_set[name][batch.indices] = values

    def _select_extremes(self, concept: str, classes: Sequence[SetName], size: int) -> list[_Group]:
        """Return the concept's weakest examples, then both ends of the pool and of each class.

        Return no group if the strengths do not tell the concept from its negatives.
        """
        if not self._strengths[concept].is_informative:
            return []
        by_set = self._strengths[concept].by_set
        ascending = np.argsort(by_set["concept", concept], kind="stable")
        groups = [_Group("weakest", ("concept", concept), ascending[:size])]
        for name in (POOL, *classes):
            descending = np.argsort(-by_set[name], kind="stable")
            groups.append(_Group("strongest", name, descending[:size]))
            groups.append(_Group("weakest", name, descending[::-1][:size]))
        return groups

    def _get_examples(self, group: _Group) -> Examples:
        return self._extractor.get_examples(group.set_name)[group.indices]

    def _make_references(self, concept: str, group: _Group) -> Iterator[ExampleReference]:
        column, origins = self._get_examples(group).selected_origins
        strengths = self._strengths[concept].by_set[group.set_name][group.indices]
        for strength, origin in zip(strengths.tolist(), origins.tolist(), strict=True):
            location: dict[str, Any] = {column: str(origin) if column == "file" else origin}
            yield ExampleReference(strength, **location)

    def list_examples(self, concept: str) -> Iterator[StrongestExample]:
        """Yield the concept's rows of the table."""
        group_count = len(self._strengths) * (_BASE_TABLE_GROUP_COUNT + 2 * len(self._classes))
        size = np.clip(_MAX_TABLE_ROW_COUNT // group_count, 1, _MAX_TABLE_GROUP_SIZE)
        layer = self._layers[self._strengths[concept].layer_index].name
        for group in self._select_extremes(concept, self._classes, size):
            role, name = group.set_name
            class_name = name if role == "class" else ""
            for rank, reference in enumerate(self._make_references(concept, group), 1):
                yield StrongestExample(
                    class_name, role, group.kind, rank, reference, layer=layer, concept=concept
                )

    def _compute_maps(
        self, layer_index: int, group: _Group, get_locator: Callable[[], Locator]
    ) -> list[HeatMap]:
        maps: list[HeatMap] = [None] * len(group.indices)
        pooler, source = self._extractor.poolers[layer_index], self._extractor.source
        has_positions = self._has_model and pooler.channel_axis is not None
        if has_positions and group.kind in _KINDS_WITH_HEAT_MAP:
            batches = source.read_batches(self._get_examples(group), [layer_index], None)
            for indices, (values,), (mask,), _ in batches:
                batch_maps = get_locator().compute_strength_map(pooler, values, mask)
                for index, heat in zip(indices, batch_maps, strict=True):
                    maps[index] = heat
        return maps

    def _get_originals(self, group: _Group) -> Examples | None:
        """Return the user's examples from which cavcore made those of `group`, if it did."""
        role, concept = group.set_name
        if role not in ("concept", "negatives"):
            return None
        design = self._layers[0].metadata["concept", concept].design
        if design.evidence != "paired" or design.is_given:
            return None
        # For `words`, the user's texts have the concept, and their negatives are the edits.
        original: SetName = ("negatives" if design.is_derived else "concept"), concept
        is_original = group.set_name == original
        return None if is_original else self._get_examples(group._replace(set_name=original))

    def _count_gallery_groups(self) -> int:
        class_count = min(len(self._classes), _MAX_GALLERY_CLASS_COUNT)
        return len(self._strengths) * (_BASE_GALLERY_GROUP_COUNT + 2 * class_count)

    @property
    def gallery_group_size(self) -> int:
        """The number of examples in each group of a gallery."""
        size = _MAX_THUMBNAIL_COUNT // self._count_gallery_groups()
        return max(1, min(size, _MAX_GALLERY_GROUP_SIZE))

    def make_gallery(self, concept: str) -> Iterator[GalleryExample]:
        """Yield samples of the concept and of its negatives, and then the extreme examples."""
        layer_index, by_set, _, auc = self._strengths[concept]
        layer, size = self._layers[layer_index], self.gallery_group_size
        classes = sorted(self._classes, key=lambda name: -abs(by_set[name].mean()))
        sampled_sets: dict[str, SetName] = {
            "sample": ("concept", concept),
            "negatives": layer.get_negatives_name(concept),
        }
        groups = [  # both use the same seed, so the two examples of a pair are shown together
            _Group(kind, name, make_rng(0, "shown").permutation(len(by_set[name]))[:size])
            for kind, name in sampled_sets.items()
        ]
        groups += self._select_extremes(concept, classes[:_MAX_GALLERY_CLASS_COUNT], size)
        get_locator = cache(partial(self._estimators[layer_index].get_locator, concept))
        maps = [m for group in groups for m in self._compute_maps(layer_index, group, get_locator)]
        sets, originals = [*map(self._get_examples, groups)], [*map(self._get_originals, groups)]
        is_large = size * self._count_gallery_groups() <= _MAX_LARGE_THUMBNAIL_COUNT
        thumbnails = iter(make_thumbnails(self._extractor.runner, sets, maps, originals, is_large))
        is_paired = layer.make_comparison(concept).paired
        for group, original in zip(groups, originals, strict=True):
            header = is_paired, auc, original is not None, group.kind, *group.set_name
            for reference in self._make_references(concept, group):
                thumbnail = next(thumbnails)
                yield GalleryExample(
                    *header, reference, thumbnail, layer=layer.name, concept=concept
                )


def select_examples(
    extractor: Extractor, layers: Sequence[LayerRows], outputs: Mapping[SetName, Array]
) -> PartialResult:
    """Return the table `strongest_examples`, and the galleries and pairs of the examples page."""
    selector, concepts = _ExampleSelector(layers, extractor), layers[0].concepts
    result = PartialResult(row for concept in concepts for row in selector.list_examples(concept))
    runner = InterventionRunner(extractor, outputs) if extractor.runner else None
    pair_count = min(selector.gallery_group_size, _MAX_MOVED_PAIR_COUNT)
    for concept in concepts[: _MAX_THUMBNAIL_COUNT // _BASE_GALLERY_GROUP_COUNT]:
        result.add_records(selector.make_gallery(concept))
        if runner and layers[0].metadata["concept", concept].design.evidence == "paired":
            result.add_records(select_moved_pairs(runner, concept, pair_count))
    return result
