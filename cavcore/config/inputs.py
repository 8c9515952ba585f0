"""The config sections for models, layers and example sets, which are all that extraction reads."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cavcore.config.base import AnyCase, FrozenModel, OneOrMore, Section, Text, normalize_case

# Each of the first three is the module of its name in `cavcore.models.torch.sources`.
Source = Literal["timm", "torchvision", "huggingface", "python", "keras", "train", "activations"]
Pooling = Annotated[Literal["flatten", "mean", "max", "cls", "last"], AnyCase]
Target = Annotated[Literal["auto", "logit", "centered_logit", "log_odds"], AnyCase]
Task = Annotated[Literal["classification", "multilabel", "regression", "next_token"], AnyCase]
Role = Literal["random", "concept", "negatives", "observed", "class", "training"]
DEFAULT_TARGET: Target = "auto"
CLASS_KEYS = ("index", "label", "token", "function")  # each selects the output for a class
# The keys of `model` that only some sources accept.
_SOURCES_BY_KEY = {
    "weights": ("timm", "torchvision", "python", "keras"),
    **dict.fromkeys(("preprocess", "output", "mask", "padding_mask"), ("python", "keras")),
    "task": ("timm", "torchvision", "huggingface", "python", "keras"),
    "columns": ("python", "keras", "train"),
    "max_length": ("huggingface", "python", "train"),
    "chat": ("huggingface", "python"),
    "precision": ("timm", "torchvision", "huggingface", "python"),
    "backend": ("keras",),
    **dict.fromkeys(("table", "target", "epochs"), ("train",)),
}


def _check_token_quoted(value: Any) -> Any:
    if isinstance(value, bool | float):
        raise ValueError('put the token in quotes, as in " Yes"')  # YAML has lost its spelling
    return value


def _parse_text_columns(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) not in (1, 2):
        raise ValueError("name one column, or two for pairs of texts")
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _parse_word(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f'{value!r} is not a text. Put each word in quotes, as in "no"')
    return str(value).strip()


def _parse_words(value: Any) -> list[str] | dict[str, str]:
    """Return the words to delete, or the replacement of each word, which is "" to delete it."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    words = [" ".join(_parse_word(word).split()) for word in (value if is_collection else [value])]
    if not words or not all(words):
        raise ValueError("give at least one word or phrase, and no blank one")
    if not isinstance(value, Mapping):
        return sorted(set(words))
    replacements = ["" if item is None else _parse_word(item) for item in value.values()]
    by_casefold: dict[str, str] = {}
    for word, replacement in zip(words, replacements, strict=True):
        if word == replacement:
            raise ValueError(f"{word!r} is replaced by itself")
        if (
            by_casefold.setdefault(word.casefold(), replacement.casefold())
            != replacement.casefold()
        ):
            raise ValueError(f"{word!r} has two replacements, as words match in any letter case")
    return dict(zip(words, replacements, strict=True))


Token = Annotated[str, BeforeValidator(_check_token_quoted), Field(min_length=1)]


class Condition(Section):
    """A filter on one column: allowed values, excluded values, or an inclusive range."""

    any_of: Annotated[list[Text], OneOrMore] | None = None
    none_of: Annotated[list[Text], OneOrMore] | None = None
    min: float | None = None
    max: float | None = None

    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"any_of": value}

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not self.model_dump(exclude_none=True):
            raise ValueError("give a value, a list of values, or min and max")
        return self


class ExampleSet(Section):
    """Where a set of examples is stored, and how to select and read them."""

    path: Text | None = None
    limit: Annotated[PositiveInt | Literal["all"], AnyCase] | None = None
    where: dict[Text, Condition] = {}
    within: dict[Text, Condition] = {}  # set by `load_study`: the `where` of an inherited table
    column: Annotated[Text | tuple[Text, Text] | None, BeforeValidator(_parse_text_columns)] = None
    sheet: Text | None = None
    pattern: Text | None = None
    encoding: Text | None = None
    image_column: Text | None = None
    root: Text | None = None
    group_by: Text | None = None
    # For a class only.
    index: NonNegativeInt | None = None
    label: Text | None = None
    token: Token | None = None
    against: Token | None = None
    function: Text | None = None

    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | int) else value

    @property
    def text_columns(self) -> list[str]:
        """The names in `column`: none, one, or two for pairs of texts."""
        return [self.column] if isinstance(self.column, str) else list(self.column or ())


class Concept(ExampleSet):
    """A concept's examples, and optionally the negatives that replace the random pool."""

    negatives: ExampleSet | None = None
    paired: bool | None = None
    edit: Text | None = None
    words: Annotated[list[str] | dict[str, str], BeforeValidator(_parse_words)] | None = None
    adjust_for: Annotated[list[Text], OneOrMore, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _check_negatives(self) -> Self:
        if len(keys := [key for key in ("edit", "words", "adjust_for") if getattr(self, key)]) > 1:
            raise ValueError(f"give {keys[0]!r} or {keys[1]!r}, not both")
        if self.words and (self.negatives or self.paired is False):
            raise ValueError("'words' makes its own pairs, so remove 'negatives' and 'paired'")
        if self.adjust_for and self.paired:
            raise ValueError("pairs need no adjustment, so remove 'adjust_for' or 'paired'")
        if self.adjust_for and not (self.negatives or self.where):
            raise ValueError(
                "'adjust_for' needs rows that lack the concept: give 'where' or 'negatives'"
            )
        if self.edit and (self.negatives or self.paired is False):
            raise ValueError("an 'edit' makes its own pairs, so remove 'negatives' and 'paired'")
        if self.paired and not (self.negatives or self.edit or self.words or self.where):
            raise ValueError("'paired' needs the 'negatives' that the examples pair with")
        return self


class Attributes(ExampleSet):
    """A table in which each of `columns` labels the examples that have one concept."""

    columns: Annotated[list[Text], OneOrMore, Field(min_length=1)]


class Layer(Section):
    """A layer by its name or child index, and how its output is selected and pooled."""

    name: StrictInt | Text
    pooling: Pooling | None = None
    channel_axis: int | None = None
    call: PositiveInt | None = None
    output: StrictInt | Text | None = None

    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | int | float) else value

    @field_validator("name", mode="before")
    @classmethod
    def _parse_name(cls, value: Any) -> Any:
        if isinstance(value, float):
            raise ValueError(f'put the name in quotes, as in "{value}"')
        # --config turns numbers into text, and no module has a negative number as its name.
        return int(value) if isinstance(value, str) and re.fullmatch(r"-\d+", value) else value

    def get_qualifier(self, layers: Sequence["Layer"]) -> str:
        """Return the suffix that distinguishes this layer in the tables from others in `layers`."""
        details = [f"call {self.call}"] if self.call else []
        details += [f"output {self.output}"] if self.output is not None else []
        if any(other.name == self.name and other.pooling != self.pooling for other in layers):
            details.append(self.pooling or "default pooling")
        return f" ({', '.join(details)})" if details else ""


class Model(Section):
    """The section `model`: how to load or train a model, and how to call it."""

    source: Annotated[Source, AnyCase]
    name: Text | None = None
    weights: Text | None = None
    preprocess: Text | None = None
    labels: list[Text] | None = None
    task: Task | None = None
    output: StrictInt | Text | None = None
    mask: Text | None = None  # the name of the input that is true at non-padding tokens
    padding_mask: Text | None = None  # or of the input that is true at padding
    max_length: Annotated[int, Field(ge=5)] | None = None
    table: ExampleSet | None = None
    target: Text | None = None
    columns: Annotated[list[Text], OneOrMore] | None = None
    epochs: PositiveInt | None = None
    precision: Annotated[Literal["float32", "bfloat16"], AnyCase] | None = None
    chat: bool | None = None
    backend: Annotated[Literal["jax", "tensorflow", "torch"], AnyCase] | None = None

    @field_validator("name")
    @classmethod
    def _normalize_architecture_name(cls, name: str, info: ValidationInfo) -> str:
        return normalize_case(name) if info.data.get("source") == "train" else name

    @model_validator(mode="after")
    def _check_keys_match_source(self) -> Self:
        for key, sources in _SOURCES_BY_KEY.items():
            if getattr(self, key) is not None and self.source not in sources:
                raise ValueError(f"{key!r} applies only to source {' or '.join(sources)}")
        if self.mask and self.padding_mask:
            raise ValueError("give 'mask' or 'padding_mask', not both")
        if self.task == "next_token" and self.source not in ("huggingface", "python"):
            raise ValueError("the task next_token applies only to source huggingface or python")
        if self.name is None and self.source != "activations":
            raise ValueError("the key 'name' is missing")
        if self.source == "train":
            if self.name not in ("mlp", "text_cnn"):
                raise ValueError("with source train, name must be mlp or text_cnn")
            if self.target is None:
                raise ValueError("the key 'target' is missing: name the column to predict")
        return self

    @property
    def is_user_defined(self) -> bool:
        """Whether the user, rather than a library, defines how examples become model inputs."""
        return self.source in ("python", "keras")

    @property
    def factory_function(self) -> str | None:
        """The name of the user's function that builds the model, or None if there is none."""
        is_file = self.source == "keras" and (self.name or "").lower().endswith((".keras", ".h5"))
        return self.name if self.is_user_defined and not is_file else None

    @property
    def provider_module(self) -> str:
        """The name of the module that provides this model's activations."""
        modules = {"activations": "extraction.stored_source", "keras": "models.keras.startup"}
        return f"cavcore.{modules.get(self.source, 'models.torch.network')}"


class ComparedModel(Model):
    """An entry of `models`. Its `layers` override those of the study."""

    layers: Annotated[list[Layer], OneOrMore, Field(min_length=1)] | None = None


class Download(Section):
    """An entry of `downloads`: a URL and the expected digest of its content."""

    url: Annotated[str, Field(pattern=r"^https?://")]
    sha256: Annotated[str, AnyCase, Field(pattern=r"^[0-9a-f]{64}$")]


class Run(Section):
    """The section `run`: execution settings, which change results only by rounding."""

    device: Annotated[str, AnyCase, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    gpus: NonNegativeInt = 0
    batch_size: PositiveInt | None = None
    memory_gb: PositiveFloat | None = None
    shard_examples: PositiveInt | None = None
    shard_fits: Annotated[int, Field(ge=100)] = 1_000_000


class Pairing(FrozenModel):
    """How a concept's examples are paired with its negatives."""

    kind: Literal["given", "edit", "words", "columns", "adjusted", "attributes"]
    edit: str | None = None
    words: dict[str, str] = {}  # the replacement of each word, or "" to delete it
    covariates: list[str] = []  # the columns of `adjust_for`, or the other attributes


class NamedClass(FrozenModel):
    """A class's name, and the keys that select the model's output for it."""

    name: str
    index: int | None = None
    label: str | None = None
    token: str | None = None
    against: str | None = None
    function: str | None = None


class NamedSet(FrozenModel):
    """An example set with its role in the study.

    For a concept whose pairs are made by editing table columns, the set with the role `observed`
    holds the unedited rows that have the concept.
    """

    role: Role
    name: str
    examples: ExampleSet
    pairing: Pairing | None = None

    @property
    def config_key(self) -> str:
        """The key that defines this set in the config, for error messages."""
        keys = {"random": "random", "training": "model.table", "class": f"classes.{self.name}"}
        if self.role in keys:
            return keys[self.role]
        if self.pairing and self.pairing.kind == "attributes":
            return "attributes"
        if self.role == "negatives" and (
            not self.pairing or self.pairing.kind in ("given", "adjusted")
        ):
            return f"concepts.{self.name}.negatives"
        return f"concepts.{self.name}"


class Setup(FrozenModel):
    """One model with its layers and the example sets to run it on. `sets[0]` is the random pool."""

    model: Model
    layers: list[Layer]
    sets: list[NamedSet]
    classes: list[NamedClass] = []
    target: Target
    data_seed: int
    run: Run

    @property
    def training_set(self) -> NamedSet | None:
        """The table that the model is trained on, or None for a pretrained model."""
        table = self.model.table
        return NamedSet(role="training", name="", examples=table) if table else None
