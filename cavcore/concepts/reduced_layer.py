"""A layer reduced to what fitting and scoring CAVs needs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, Self

import numpy as np

from cavcore.cav.fit_config import make_fit_config
from cavcore.concepts.layer import POOL, LayerLayout, stack_activations
from cavcore.concepts.sampling_units import SamplingUnits
from cavcore.config.options import FitSettings
from cavcore.extraction.metadata import SetMetadata, SetRows, check_same_model, sort_sets
from cavcore.linalg.representation import uses_gram
from cavcore.linalg.spaces import FeatureSpace, GramSpace, ProjectedVectors, Space
from cavcore.stats.class_gradients import ClassGradients
from cavcore.stats.contrast import Contrast
from cavcore.stats.units import compute_effective_count
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError

Against = Literal["negatives", "observed", "others"]
_MAX_EFFECTIVE_SHARE = 0.99  # above it, a set has too few duplicates to store its groups


def _store_labels(metadata: SetMetadata, labels: Array) -> SetMetadata:
    is_grouped = compute_effective_count(labels) < _MAX_EFFECTIVE_SHARE * len(labels)
    return metadata.replace(groups=labels.tolist() if is_grouped else [])


def _get_labels(metadata: SetMetadata) -> Array:
    return np.array(metadata.groups) if metadata.groups else np.arange(metadata.examples)


class ReducedLayer(LayerLayout):
    """The activations of all sets in one `space`, and the classes' `gradients` projected on it.

    The `groups` of each of `sets` are the sampling units of its examples.
    """

    def __init__(
        self, name: str, sets: list[SetMetadata], space: Space, gradients: ProjectedVectors
    ) -> None:
        super().__init__(name, sets)
        self.sets, self.space, self.gradients = sets, space, gradients

    @classmethod
    def from_sets(
        cls, sets: Sequence[SetRows], qualifier: str = "", units: SamplingUnits | None = None
    ) -> Self:
        """Reduce the rows of `sets` to their Gram matrix, or load them if the layer is narrow."""
        sets = sort_sets(sets)
        metadata, stack = [entry for entry, _ in sets], stack_activations(sets)
        check_same_model(metadata)
        gradients = [rows for entry, rows in sets if entry.role == "class"]
        space: Space
        if uses_gram(stack.width, metadata[0].examples, stack.row_count):
            space = GramSpace(stack)
            projected = space.compute_gram(gradients)
        else:
            loaded = [(entry, rows[:, :]) for entry, rows in sets if entry.role != "class"]
            space = FeatureSpace(stack_activations(loaded))
            blocks = [np.empty((0, stack.width)), *(rows[:, :] for rows in gradients)]
            projected = space.project_vectors(np.concatenate(blocks))
        units = units or SamplingUnits([sets])
        metadata = [_store_labels(entry, units.get_labels(entry.set_name)) for entry in metadata]
        return cls(metadata[0].layer + qualifier, metadata, space, projected)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example's activations, after pooling."""
        return self.sets[0].shape

    @cached_property
    def classes(self) -> ClassGradients:
        """The gradients of the examples of all classes."""
        sets = [metadata for metadata in self.sets if metadata.role == "class"]
        names = [metadata.name for metadata in sets]
        sizes = np.array([metadata.examples for metadata in sets])
        return ClassGradients(names, sizes, self.gradients, list(map(_get_labels, sets)))

    @cached_property
    def _unit_labels(self) -> Array:
        """The sampling unit of each row of the space. No two sets share one."""
        return np.concatenate(
            [rows[0] + _get_labels(self.metadata[name]) for name, rows in self.spans.items()]
        )

    def make_contrast(
        self,
        concept: str,
        method: str,
        settings: FitSettings,
        runs: int = 1,
        against: Against = "negatives",
    ) -> Contrast:
        """Return the classification problem of `concept`, with negatives chosen by `against`.

        "negatives" uses the concept's negatives, or the pool if it has none. "others" uses the
        other concepts. "observed" equals "negatives" unless pairs were derived from a table. It
        then contrasts the table rows that have the concept with the pool, as the paper does.

        Raise an `InputError` if every negative equals an example of the concept.
        """
        rows, negatives_name = self.spans["concept", concept], self.get_negatives_name(concept)
        if against == "observed" and ("observed", concept) in self.spans:
            rows, negatives_name = self.spans["observed", concept], POOL
        negatives = self.spans[negatives_name]
        if against == "others":
            others = [self.spans["concept", name] for name in self.concepts if name != concept]
            negatives = np.concatenate(others)
        is_auto = settings.class_weight == "auto"
        class_weight = None if is_auto else settings.class_weight
        contrast = Contrast(
            self.space,
            rows,
            negatives,
            make_fit_config(method, settings.penalty[method], class_weight, settings.seed),
            settings.n_random,
            runs,
            self._unit_labels,
            has_dedicated_negatives=against != "others" and negatives_name != POOL,
            may_balance=is_auto,
        )
        if against != "others" and len(contrast.random) == 0:
            location = f" at the layer {self.name!r}" if self.name else ""
            raise InputError(
                f"Every example of the pool equals one of {concept!r}{location}. Give other random "
                "examples, or a layer at which their activations differ."
            )
        if against == "observed" or len(contrast.random) == 0:
            return contrast
        return contrast.balance_if_degenerate(settings.n_random)
