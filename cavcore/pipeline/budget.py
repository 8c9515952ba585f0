"""The disk space and memory that a study will need, estimated before extraction."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from cavcore.config.base import FrozenModel
from cavcore.config.inputs import Run, Setup
from cavcore.extraction.metadata import LayerSize
from cavcore.linalg.representation import uses_gram
from cavcore.utils.errors import InputError
from cavcore.utils.system import get_usable_memory_bytes

_INTERPRETER_BYTES = 300e6  # Python and its libraries
_TABLE_BYTES_PER_CASE = 25_000  # for one concept, class and layer


class StudySize(FrozenModel):
    """The numbers of a study's examples, concepts and classes."""

    pool_count: int
    activation_count: int  # rows of the pool and the concepts
    gradient_count: int
    concept_count: int
    class_count: int

    @classmethod
    def from_setup(cls, setup: Setup, example_counts: Sequence[int]) -> Self:
        """Count a setup whose sets have `example_counts` examples."""
        sets = zip(setup.sets, example_counts, strict=True)
        gradient_count = sum(count for named, count in sets if named.role == "class")
        return cls(
            pool_count=example_counts[0],
            activation_count=sum(example_counts) - gradient_count,
            gradient_count=gradient_count,
            concept_count=sum(named.role == "concept" for named in setup.sets),
            class_count=len(setup.classes),
        )

    @property
    def row_count(self) -> int:
        """The rows of all sets at one layer."""
        return self.activation_count + self.gradient_count

    def uses_gram(self, width: int) -> bool:
        """Return whether a layer of `width` values is reduced to a Gram matrix."""
        return uses_gram(width, self.pool_count, self.activation_count)

    def estimate_table_memory(self, layer_count: int) -> int:
        """Return the bytes that the tables of an analysis take."""
        return _TABLE_BYTES_PER_CASE * self.concept_count * self.class_count * layer_count

    def estimate_measurement_memory(self, widths: Sequence[int]) -> int:
        """Return the bytes of each concept's shift, error and mean, and each class's gradient."""
        vectors = sum(widths) * (20 * self.concept_count + 28 * self.class_count)
        return vectors + self.estimate_table_memory(len(widths))

    def estimate_reduced_disk(self, width: int) -> int:
        """Return the bytes of a reduced layer's file."""
        return self.row_count * (8 * self.activation_count if self.uses_gram(width) else 4 * width)

    def estimate_reduced_memory(self, width: int) -> int:
        """Return the bytes that reducing a layer, or fitting on it, takes."""
        return self.row_count * (
            24 * self.activation_count if self.uses_gram(width) else 32 * width
        )


def get_memory_limit(run: Run, is_local: bool) -> float:
    """Return the limit in bytes. Jobs on a cluster request what they need from its scheduler."""
    if run.memory_gb:
        return run.memory_gb * 1e9
    return get_usable_memory_bytes() if is_local else float("inf")


def check_budget(
    size: StudySize,
    layers: Sequence[LayerSize],
    pending_row_counts: Sequence[int],
    directory: Path,
    memory_limit: float,
) -> None:
    """Raise `InputError` if the study exceeds `memory_limit` or the free space in `directory`.

    `pending_row_counts` has, for each of `layers`, the number of rows that are not stored yet.
    """
    free = shutil.disk_usage(directory).free

    def describe_shortfall(widths: list[int]) -> str | None:
        disk = sum(
            4 * row_count * width + size.estimate_reduced_disk(width)
            for row_count, width in zip(pending_row_counts, widths, strict=True)
            if row_count
        )
        peak = _INTERPRETER_BYTES + max(
            size.estimate_measurement_memory(widths), *map(size.estimate_reduced_memory, widths)
        )
        if disk > free:
            return f"{disk / 1e9:.3g} GB of disk, and {free / 1e9:.3g} GB is free in {directory}"
        if peak > memory_limit:
            limit = f"{memory_limit / 1e9:.3g} GB (run.memory_gb)"
            return f"{peak / 1e9:.3g} GB of memory, and there is {limit}"
        return None

    if not (shortfall := describe_shortfall([layer.width for layer in layers])):
        return
    widest = max(layers, key=lambda layer: layer.width)
    remedy = (
        "Set a `limit` on the examples, or split the concepts over several studies."
        if describe_shortfall([layer.pooled_width for layer in layers])
        else "With `pooling: mean` it fits."
    )
    raise InputError(
        f"The study needs {shortfall}: it has {size.row_count:,} examples, and the layer "
        f"{widest.name!r} has {widest.width:,} values for each. {remedy}"
    )
