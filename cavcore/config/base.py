"""The base classes of the schema: case-insensitive keys, coercions and readable errors."""

from collections.abc import Iterable, Mapping
from datetime import date
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from cavcore.utils.errors import InputError, suggest_choices

# In the location of a pydantic error, these and any part with brackets are not keys.
_UNION_BRANCH_NAMES = ("int", "constrained-int", "constrained-str", "constrained-float")


def normalize_case(value: Any) -> Any:
    """Return a string stripped and in lower case, and any other value unchanged."""
    return value.strip().lower() if isinstance(value, str) else value


def _coerce_to_list(value: Any) -> Any:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping | BaseModel)
    return list(value) if is_collection else [value]


def _coerce_to_text(value: Any) -> Any:
    """Convert back what YAML parsed as a boolean or a date."""
    return str(value).lower() if isinstance(value, bool | date) else value


AnyCase, OneOrMore = BeforeValidator(normalize_case), BeforeValidator(_coerce_to_list)
Text = Annotated[str, BeforeValidator(_coerce_to_text), Field(min_length=1)]


class FrozenModel(BaseModel):
    """An immutable pydantic model, which can be stored as JSON and digested."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed. The new values are not validated."""
        return self.model_copy(update=changes)


class Section(FrozenModel):
    """A mapping in a config. Keys are case-insensitive, and a null value selects the default."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        """Convert a section's short form, such as a bare path, to a mapping."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, value: Any) -> Any:
        value = cls._expand_shorthand({} if value is None else value)
        if not isinstance(value, dict):
            return value
        normalized = {normalize_case(str(key)): item for key, item in value.items()}
        if len(normalized) < len(value):
            raise ValueError("a key is given twice, in different letter case")
        for key in value:
            if normalize_case(str(key)) not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest_choices(key, cls.model_fields)}")
        return {key: item for key, item in normalized.items() if item is not None}

    @classmethod
    def from_values(cls, values: Any, heading: str) -> Self:
        """Validate `values`, or raise `InputError` with the invalid keys under `heading`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{heading}:\n{_format_validation_error(error)}") from None


def _format_validation_error(error: ValidationError) -> str:
    """Return one indented line for each invalid key."""
    messages_by_key: dict[str, list[str]] = {}
    for detail in error.errors():
        location = map(str, detail["loc"])
        keys = [part for part in location if "[" not in part and part not in _UNION_BRANCH_NAMES]
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "missing":
            message = "this key is missing"
        elif detail["type"] == "model_type":
            message = f"expected keys and values, not {detail['input']!r}"
        elif detail["type"] != "value_error":
            message = f"{message[0].lower()}{message[1:]} (it is {detail['input']!r})"
        messages_by_key.setdefault(".".join(keys) or "top level", []).append(message)
    return "\n".join(f"  {key}: {'; or '.join(texts)}" for key, texts in messages_by_key.items())
