"""What the `check` rule is given, and what it finds by opening the sets and loading the models."""

from cavcore.config.base import FrozenModel
from cavcore.config.inputs import Layer, Setup
from cavcore.extraction.metadata import LayerSize, ModelIdentity

INSPECTION_FILE = "state/checked.json"


class InspectedSet(FrozenModel):
    """One opened example set."""

    example_count: int
    is_table: bool = False  # a table's rows cost far less than images and texts
    input_digest: str = ""  # of what the user's `preprocess` or `edit` makes of it
    linked_files: dict[str, str] = {}  # the digests of the files that it links to or lists


class Inspection(FrozenModel):
    """One loaded model, with its sets and its layers."""

    check_key: str
    config_digest: str  # of the model's config keys and the files that they name
    model_key: str  # stays the same for as long as the same model is loaded
    identity: ModelIdentity
    trained_files: dict[str, str] = {}  # the digest of the file of a model that the study trained
    sets: dict[str, InspectedSet]  # by their keys
    extended_pairs: str = ""  # a digest of the pairs past a concept's `limit`
    configured_layers: list[Layer]  # with their patterns
    layers: list[LayerSize]

    @property
    def files(self) -> dict[str, str]:
        """The digests of the files that were read, though the config does not name them."""
        linked = {file: d for s in self.sets.values() for file, d in s.linked_files.items()}
        return self.identity.files | self.trained_files | linked


class Inspections(FrozenModel):
    """The content of `INSPECTION_FILE`."""

    models: dict[str, Inspection]  # by their names


class ModelCheck(FrozenModel):
    """The settings for checking one model."""

    key: str
    setup: Setup
    config_digest: str
    set_keys: list[str]
    trained_files: list[str]
    previous: Inspection | None


class CheckJob(FrozenModel):
    """The settings of the `check` rule."""

    models: dict[str, ModelCheck]


class CheckedModel(FrozenModel):
    """A setup, with what its model and its files were when the run began."""

    setup: Setup
    model_key: str
    set_digests: list[str | None]
