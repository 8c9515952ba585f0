"""Metadata of a model, its layers and its example sets.

The field names are part of the file formats. The Snakefile imports this module, so it must load
without NumPy.
"""

import operator
from collections.abc import Sequence
from typing import Any, Self, get_args

from cavcore.config.base import FrozenModel
from cavcore.config.inputs import Layer, Role
from cavcore.datasets.design import Design, InputProfile
from cavcore.utils.errors import InputError

SetName = tuple[Role, str]

_OUTPUT_TOLERANCE = 1e-3  # relative to the largest absolute output


class Site(FrozenModel):
    """The location of a layer's tensor in a forward pass."""

    module: str
    call: int  # 1-based number of the module's call
    calls: int  # number of calls of the module in one forward pass
    output: int | str  # key of the tensor in the module's output
    batch_axis: int


class SetMetadata(FrozenModel):
    """The description of one example set, or of one shard of it, at one layer."""

    role: Role
    name: str
    examples: int  # number of examples
    shape: tuple[int, ...]  # of one example, after pooling
    layer: str = ""
    depth: int = 0  # rank of the layer in execution order
    site: Site | None = None
    channel_axis: int | None = None  # of one example, before pooling
    pooling: str = "flatten"
    position_mean: list[float] = []  # channel means over all positions, for max, cls, last pooling
    design: Design = Design()
    groups: list[int] = []  # group label of each example; empty if no two are known to share one
    inputs: InputProfile = InputProfile()
    available: int | None = None  # number of examples before `limit`
    cut: int = 0  # number of texts truncated to the model's maximum length
    index: int | None = None  # of a class, among the model's outputs
    label: str = ""
    hits: int | None = None  # number of a class's examples for which the model predicts that class
    model_accuracy: float | None = None
    model_key: str = ""
    versions: dict[str, str] = {}

    @property
    def set_name(self) -> SetName:
        """The (role, name) pair that identifies the set."""
        return self.role, self.name

    @classmethod
    def from_shards(cls, shards: Sequence[Self]) -> Self:
        """Merge the metadata of a set's shards, which are in example order."""
        shards = [shard for shard in shards if shard.examples]
        example_count = sum(shard.examples for shard in shards)
        weights = [shard.examples / example_count for shard in shards]
        channel_means = zip(*(shard.position_mean for shard in shards), strict=True)
        return shards[0].replace(
            position_mean=[sum(map(operator.mul, weights, means)) for means in channel_means],
            examples=example_count,
            groups=[label for shard in shards for label in shard.groups],
            cut=sum(shard.cut for shard in shards),
            hits=None if shards[0].hits is None else sum(shard.hits or 0 for shard in shards),
        )


SetRows = tuple[SetMetadata, Any]  # the rows are any object that can be sliced like a matrix


def sort_sets(sets: Sequence[SetRows]) -> list[SetRows]:
    """Sort by role, random pool first, then by name, so that the config's order has no effect."""
    return sorted(sets, key=lambda entry: (get_args(Role).index(entry[0].role), entry[0].name))


def check_same_model(sets: Sequence[SetMetadata]) -> None:
    """Raise `InputError` unless all `sets` have the same `model_key`."""
    for metadata in sets:
        if metadata.model_key != sets[0].model_key:
            raise InputError(
                f"The rows of {metadata.name!r} and of {sets[0].name!r} at the layer "
                f"{metadata.layer!r} come from different models. Delete the study's activations/ "
                "directory and run again."
            )


class LayerSize(FrozenModel):
    """The number of values per example at a layer."""

    name: str
    layer: Layer  # the config entry, after pattern expansion
    width: int  # with the configured pooling
    pooled_width: int  # if the positions were pooled


class TrainingMetadata(FrozenModel):
    """The input encoding, labels and accuracy of a model that the study trained."""

    encoding: dict
    labels: list[str]
    held_out_accuracy: float


class ModelIdentity(FrozenModel):
    """The fingerprint of a loaded model. All values but `outputs` are digests."""

    weights: str = ""
    settings: str = ""  # layer options, labels and preprocessing
    files: dict[str, str] = {}  # the user's code and the files that it read, by path
    libraries: dict[str, str] = {}  # the installed modules that the user's code imported
    outputs: list[float] = []  # of a user-defined model, on the first examples of the random pool

    def is_numerically_equivalent(self, other: Self) -> bool:
        """Return whether the weights are equal and the outputs are equal up to rounding."""
        if self.weights != other.weights or len(self.outputs) != len(other.outputs):
            return False
        atol = _OUTPUT_TOLERANCE * max(map(abs, self.outputs), default=0)
        return all(abs(a - b) <= atol for a, b in zip(self.outputs, other.outputs, strict=True))

    def is_same_as(self, other: Self) -> bool:
        """Return whether the settings, files and libraries match as well as the computation."""
        # Some modules are imported in some runs only, such as those for a download.
        common = self.libraries.keys() & other.libraries.keys()
        return (
            self.is_numerically_equivalent(other)
            and self.settings == other.settings
            and sorted(self.files.values()) == sorted(other.files.values())
            and all(self.libraries[name] == other.libraries[name] for name in common)
        )
