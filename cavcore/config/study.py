"""`Study`, the schema of a whole config, and `load_study`, which validates and resolves one."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, NonNegativeInt, field_validator

from cavcore.config.base import OneOrMore, Text
from cavcore.config.inputs import (
    CLASS_KEYS,
    DEFAULT_TARGET,
    Attributes,
    ComparedModel,
    Concept,
    Condition,
    Download,
    ExampleSet,
    Layer,
    Model,
    NamedClass,
    NamedSet,
    Pairing,
    Pooling,
    Role,
    Run,
    Setup,
    Target,
)
from cavcore.config.options import Options
from cavcore.config.patterns import expand_patterns
from cavcore.utils.errors import InputError, format_values

_DEFAULT_LIMITS: dict[Role, int | str | None] = {
    "random": None,  # it depends on the layers
    "concept": 200,
    "negatives": 500,
    "class": 500,
    "training": "all",
}
_MAX_NAME_BYTES = 200
# The keys that a set without a path inherits from the table that it selects from.
_INHERITED_KEYS = ("column", "sheet", "pattern", "encoding", "image_column", "root", "group_by")
SetT = TypeVar("SetT", bound=ExampleSet)
ModelT = TypeVar("ModelT", bound=Model)
SectionT = TypeVar("SectionT", ExampleSet, Model)


class Study(Options):
    """A whole config. `load_study` returns one with all defaults applied."""

    name: Text
    data_seed: NonNegativeInt = 0
    model: Model | None = None
    models: Annotated[dict[Text, ComparedModel], Field(max_length=100)] = {}
    layers: Annotated[list[Layer], OneOrMore] = []
    pooling: Pooling | None = None
    target: Target = DEFAULT_TARGET
    random: ExampleSet
    concepts: dict[Text, Concept] = {}
    attributes: Attributes | None = None
    classes: Annotated[dict[Text, ExampleSet], Field(min_length=1)]
    downloads: dict[Annotated[str, Field(pattern=r"^[a-z0-9_]+$")], Download | Text] = {}
    run: Run = Run()

    @field_validator("name")
    @classmethod
    def _check_directory_name(cls, name: str) -> str:
        is_portable = all(
            char.isalnum() or char in " .,+=-_" or (not char.isascii() and char.isprintable())
            for char in name
        )
        if not is_portable or len(name.encode()) > _MAX_NAME_BYTES or name != name.strip(" .-"):
            raise ValueError(
                f"it names a directory, so use at most {_MAX_NAME_BYTES} bytes of letters, digits, "
                "spaces and . , + = - _ and start and end it with a letter or digit"
            )
        return name

    @property
    def output_directory(self) -> Path:
        """The directory of the results, relative to the working directory."""
        return Path("results") / self.name

    @property
    def concept_names(self) -> list[str]:
        """The names of `concepts`, followed by the columns of `attributes`."""
        return [*self.concepts, *(self.attributes.columns if self.attributes else [])]

    @property
    def models_by_name(self) -> dict[str, Model]:
        """The models by name. The name is empty for the single `model`."""
        if self.model:
            return {"": self.model}
        return {name: _upcast(Model, model) for name, model in self.models.items()}

    def _is_tabular_input(self, examples: ExampleSet) -> bool:
        """Return whether every model takes the rows of `examples` as its input."""
        holds_rows = not (examples.column or examples.pattern or examples.image_column)
        models = self.models_by_name.values()
        return holds_rows and all(model.is_user_defined or model.name == "mlp" for model in models)

    def _iterate_concept_sets(self, name: str, concept: Concept) -> Iterator[NamedSet]:
        examples, negatives, pairing = _upcast(ExampleSet, concept), concept.negatives, None
        if concept.edit:
            negatives, pairing = examples, Pairing(kind="edit", edit=concept.edit)
        elif words := concept.words:
            replacements = words if isinstance(words, dict) else dict.fromkeys(words, "")
            negatives, pairing = examples, Pairing(kind="words", words=replacements)
        elif concept.adjust_for:
            # The loader removes the rows that have the concept.
            negatives = negatives or examples.replace(where={})
            pairing = Pairing(kind="adjusted", covariates=list(dict.fromkeys(concept.adjust_for)))
        elif negatives:
            pairing = Pairing(kind="given") if concept.paired else None
        elif concept.where and concept.paired is not False and self._is_tabular_input(concept):
            negatives, pairing = examples, Pairing(kind="columns")
            yield NamedSet(role="observed", name=name, examples=examples)
        elif concept.paired:
            raise InputError(
                f"concepts.{name}: 'where' makes pairs only for a model that reads a table's rows. "
                "Give the 'negatives' that the examples pair with."
            )
        yield NamedSet(role="concept", name=name, examples=examples, pairing=pairing)
        if negatives:
            yield NamedSet(role="negatives", name=name, examples=negatives, pairing=pairing)

    def _iterate_attribute_sets(self, attributes: Attributes) -> Iterator[NamedSet]:
        for name in attributes.columns:
            others = sorted(set(attributes.columns) - {name})
            pairing = Pairing(kind="attributes", covariates=others)
            examples = _upcast(ExampleSet, attributes)
            yield NamedSet(role="concept", name=name, examples=examples, pairing=pairing)
            yield NamedSet(role="negatives", name=name, examples=examples, pairing=pairing)

    @property
    def sets(self) -> list[NamedSet]:
        """The example sets that every model is run on. The first is the random pool."""
        sets = [NamedSet(role="random", name="random", examples=self.random)]
        for name, concept in self.concepts.items():
            sets += self._iterate_concept_sets(name, concept)
        if self.attributes:
            sets += self._iterate_attribute_sets(self.attributes)
        for name, examples in self.classes.items():
            if examples.path:
                sets.append(NamedSet(role="class", name=name, examples=examples))
        return sets

    @property
    def setups(self) -> dict[str, Setup]:
        """The `Setup` of each model, by the model's name."""
        sets = self.sets
        keys = {*CLASS_KEYS, "against"}
        classes = [
            NamedClass(name=name, **section.model_dump(include=keys))
            for name, section in self.classes.items()
        ]
        return {
            name: Setup(
                model=model,
                layers=(self.models[name].layers if name else None) or self.layers,
                sets=sets,
                classes=classes,
                target=self.target,
                data_seed=self.data_seed,
                run=self.run,
            )
            for name, model in self.models_by_name.items()
        }

    def dump_for_report(self) -> dict[str, Any]:
        """Return the config for the report: inputs before options, without `run` or empty keys."""
        values = self.model_dump(mode="json", exclude={"run"}, exclude_none=True)
        keys = sorted(values, key=lambda key: key in Options.model_fields)
        return {key: values[key] for key in keys if values[key] not in ({}, [])}


def _upcast(base_class: type[SectionT], section: SectionT) -> SectionT:
    """Return `section` as an instance of `base_class`, without the keys that its subclass adds."""
    return base_class(**{key: getattr(section, key) for key in base_class.model_fields})


def _uses_stored_activations(study: Study) -> bool:
    return study.model is not None and study.model.source == "activations"


def _get_default_table(study: Study) -> ExampleSet:
    """Return the training table if all trained models share one, and otherwise the random pool."""
    tables = [model.table for model in study.models_by_name.values() if model.table]
    return tables[0] if tables and tables.count(tables[0]) == len(tables) else study.random


def _check_output_keys(study: Study, key: str, role: Role, examples: ExampleSet) -> None:
    """Check the keys that select a class's output. `key` is the set's config key."""
    output_keys = [name for name in CLASS_KEYS if getattr(examples, name) is not None]
    if examples.against and not examples.token:
        raise InputError(f"{key}: 'against' needs a 'token' to be compared with.")
    if output_keys and role != "class":
        raise InputError(f"{key}: {output_keys[0]!r} applies only to a class.")
    if len(output_keys) > 1:
        raise InputError(f"{key}: give {output_keys[0]!r} or {output_keys[1]!r}, not both.")
    if (examples.token or examples.function) and _uses_stored_activations(study):
        raise InputError(f"{key}: {output_keys[0]!r} needs a model to run, not stored activations.")


def _select_class_rows(study: Study, key: str, examples: SetT) -> SetT:
    """Add the default `where` of a class without a path: the trained target equals its label."""
    models = study.models_by_name.values()
    targets = list(dict.fromkeys(model.target for model in models if model.target))
    if examples.where or not (targets and examples.label):
        return examples
    if len(targets) > 1:
        raise InputError(
            f"{key}: the models predict different columns, {format_values(targets)}. Set `where` "
            "to select the rows of this class."
        )
    return examples.replace(where={targets[0]: Condition(any_of=[examples.label])})


def _resolve_set(
    study: Study, role: Role, name: str, examples: SetT, table: ExampleSet | None = None
) -> SetT:
    """Apply a set's defaults: its limit, its label, and the `table` that it selects from."""
    key = NamedSet(role=role, name=name, examples=examples).config_key
    _check_output_keys(study, key, role, examples)
    examples = examples.replace(limit=examples.limit or _DEFAULT_LIMITS[role])
    if role == "class" and all(getattr(examples, field) is None for field in CLASS_KEYS):
        examples = examples.replace(label=name)
    if examples.path is not None:
        return examples
    if role == "class":
        examples = _select_class_rows(study, key, examples)
        if not examples.where:
            if _uses_stored_activations(study) or study.effects.add_to == "class":
                raise InputError(
                    f"{key}: the key 'path' is missing. A class needs examples with stored "
                    "activations, or with `effects.add_to: class`."
                )
            return examples
    is_edit = isinstance(examples, Concept) and (examples.edit or examples.words)
    table = table or (study.random if is_edit else _get_default_table(study))
    if table.path is None or not (examples.where or is_edit):
        raise InputError(f"{key}: the key 'path' is missing.")
    inherited = {
        field: getattr(examples, field) or getattr(table, field) for field in _INHERITED_KEYS
    }
    return examples.replace(path=table.path, within=table.within | table.where, **inherited)


def _resolve_concepts(study: Study) -> dict[str, Concept]:
    names = study.concept_names
    if not names:
        raise InputError("The config is not valid:\n  concepts: give at least one, or attributes")
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"attributes: {duplicates[0]!r} is named twice among the concepts.")
    concepts = {}
    for name, concept in study.concepts.items():
        concept = _resolve_set(study, "concept", name, concept)
        table = concept.replace(where={}) if concept.adjust_for else None
        if negatives := concept.negatives:
            negatives = _resolve_set(study, "negatives", name, negatives, table)
        concepts[name] = concept.replace(negatives=negatives)
    return concepts


def _resolve_layers(study: Study, layers: list[Layer]) -> list[Layer]:
    layers = [layer.replace(pooling=layer.pooling or study.pooling) for layer in layers]
    identities = [layer.replace(channel_axis=None) for layer in layers]
    for index, layer in enumerate(identities):
        if layer in identities[:index]:
            raise InputError(f"layers: {layer.name!r} is listed twice.")
    return layers


def _resolve_training_table(study: Study, model: ModelT) -> ModelT:
    if model.source != "train":
        return model
    table = model.table or study.random.replace(limit=None)
    return model.replace(table=_resolve_set(study, "training", "", table))


def _resolve_models(study: Study) -> dict[str, ComparedModel]:
    models, first_name_by_config = {}, dict[str, str]()
    for name, model in study.models.items():
        if model.source == "activations":
            raise InputError(
                f"models.{name}: models share their examples, and stored activations belong to one "
                "model. Run a study for each."
            )
        layers = model.layers and _resolve_layers(study, model.layers)
        models[name] = _resolve_training_table(study, model).replace(layers=layers)
        first_name = first_name_by_config.setdefault(_upcast(Model, model).model_dump_json(), name)
        if models[first_name].layers != layers:
            raise InputError(
                f"models.{name} is the same model as {first_name!r}. List its layers once."
            )
    return models


def _check_models_and_layers(study: Study) -> None:
    if bool(study.model) == bool(study.models):
        problem = "give it or 'models', not both" if study.model else "this key is missing"
        raise InputError(f"The config is not valid:\n  model: {problem}")
    needs_layers = study.model or not all(model.layers for model in study.models.values())
    if needs_layers and not study.layers:
        raise InputError("The config is not valid:\n  layers: this key is missing, or it is empty")


def load_study(config: Mapping[str, Any]) -> Study:
    """Validate a config, expand its path patterns and apply its defaults, or raise `InputError`."""
    study = Study.from_values(expand_patterns(config), "The config is not valid")
    _check_models_and_layers(study)
    model = study.model and _resolve_training_table(study, study.model)
    study = study.replace(model=model, models=_resolve_models(study))
    if attributes := study.attributes:
        if not attributes.path:
            raise InputError("attributes: the key 'path' is missing.")
        attributes = attributes.replace(limit=attributes.limit or _DEFAULT_LIMITS["concept"])
    return study.replace(
        layers=_resolve_layers(study, study.layers),
        random=_resolve_set(study, "random", "random", study.random),
        concepts=_resolve_concepts(study),
        attributes=attributes,
        classes={
            name: _resolve_set(study, "class", name, examples)
            for name, examples in study.classes.items()
        },
    )
