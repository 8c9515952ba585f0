"""Targets: the scalar that is measured for each class, as a function of the model's outputs.

The outputs are an (examples, outputs) matrix. Its columns are the logits, if any class needs them,
and then the value of each class that has a `function`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from cavcore.config.inputs import NamedClass
from cavcore.extraction.network import LoadedModel
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, prefix_errors, suggest_choices

PROBABILITY_OUTPUT_MESSAGE = (
    "The model returns probabilities or log-probabilities, whose gradients differ from the "
    "logit's. Remove its final softmax or sigmoid, or make that a single module or layer that "
    "returns the output. Or give each class a `function` of the output, or set the task to "
    "regression. For log-probabilities, `target: centered_logit` works too."
)
_PROBABILITY_SUM_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Target:
    """The target of one class: `sign * outputs[:, column]`, minus at most one baseline."""

    task: str  # the model's task, or "function"
    units: str
    index: int | None  # of the class among the model's classes
    label: str
    column: int
    sign: int = 1
    baseline_column: int | None = None  # the baseline is this output
    is_one_vs_rest: bool = False  # the baseline is the logsumexp of the other logits
    is_centered: bool = False  # the baseline is the mean of all logits


def _resolve_label(spec: NamedClass, labels: Sequence[Sequence[str]]) -> tuple[int, str]:
    """Return the index and the label of a class. `labels` has the synonyms for each output."""
    if spec.index is not None:
        return spec.index, labels[spec.index][0] if 0 <= spec.index < len(labels) else ""
    if not labels:
        raise InputError("the model has no labels. Give the class's `index`, or model.labels.")
    from cavcore.datasets.tables.columns import normalize_category  # loads pandas

    def normalize_label(label: str) -> str:
        return normalize_category(label.replace("_", " "))

    label = normalize_label(spec.label or "")
    matches = [index for index, names in enumerate(labels) if label in map(normalize_label, names)]
    if not matches:
        hint = suggest_choices(spec.label, (name for names in labels for name in names))
        raise InputError(
            f"the model has no label {spec.label!r}. {hint} Or give the class's `index`."
        )
    if len(matches) > 1:
        raise InputError(
            f"the classes {matches} are all labelled {spec.label!r}. Give the `index`."
        )
    return matches[0], labels[matches[0]][0]


def _check_class_index(index: int, class_count: int) -> None:
    if not 0 <= index < class_count:
        raise InputError(
            f"The class index {index} is out of range: the model has 0 to {class_count - 1}."
        )


def _are_probabilities(values: Array) -> bool:
    if values.shape[1] < 2 or values.min() < 0:
        return False
    return bool(np.abs(values.sum(axis=1) - 1).max() < _PROBABILITY_SUM_TOLERANCE)


def _check_not_probabilities(logits: Array, target: Target) -> None:
    # A log-softmax does not change a difference of logits.
    has_baseline = target.is_one_vs_rest or target.is_centered or target.baseline_column is not None
    may_be_logarithms = not has_baseline and logits.max() <= 0
    if _are_probabilities(logits) or (may_be_logarithms and _are_probabilities(np.exp(logits))):
        raise InputError(PROBABILITY_OUTPUT_MESSAGE)


def _compute_logsumexp_of_others(logits: Array, columns: Array) -> Array:
    """Return, for each of `columns`, the logsumexp of all other columns: (examples, columns)."""
    top = logits.argmax(axis=1)[:, None]
    is_top = np.arange(logits.shape[1]) == top
    without_top = logsumexp(np.where(is_top, -np.inf, logits), axis=1, keepdims=True)
    total = np.logaddexp(without_top, np.take_along_axis(logits, top, 1))
    # Only the top probability can exceed 0.5, and its column uses `without_top` instead.
    probabilities = np.exp(logits[:, columns] - total).clip(max=0.5)
    return np.where(columns == top, without_top, total + np.log1p(-probabilities))


@dataclass
class Targets:
    """The targets of a study's classes, in the order of `classes`.

    A `task` of None means classification, and an ambiguous class then raises `InputError`.
    `target_kind` is the config's `target`.
    """

    classes: Sequence[NamedClass]
    loaded: LoadedModel
    output_count: int
    task: str | None
    target_kind: str

    def __post_init__(self) -> None:
        self._function_names = [spec.name for spec in self.classes if spec.function]
        self._logit_count = self.output_count - len(self._function_names)
        self.class_targets: list[Target] = []
        for spec in self.classes:
            with prefix_errors(spec.name and f"classes.{spec.name}"):
                self.class_targets.append(self._resolve_target(spec))

    def get_effect_targets(self) -> "Targets":
        """Return the targets of findings and effects, which ignore an offset of all logits.

        Under `target: auto`, TCAV scores keep the raw logit of the paper's definition.
        """
        if self.target_kind != "auto" or self.task == "next_token" or self._logit_count < 3:
            return self
        return replace(self, target_kind="centered_logit")

    def _resolve_target(self, spec: NamedClass) -> Target:
        if spec.function:
            column = self._logit_count + self._function_names.index(spec.name)
            return Target("function", "the function's units", None, "", column)
        if self.task == "next_token":
            return self._resolve_token_target(spec)
        if spec.token:
            raise InputError("`token` needs a language model. Give `index` or `label`.")
        index, label = _resolve_label(spec, self.loaded.labels)
        if self.task in ("multilabel", "regression"):
            _check_class_index(index, self._logit_count)
            units = "log-odds" if self.task == "multilabel" else "the output's units"
            return Target(self.task or "", units, index, label, index)
        _check_class_index(index, max(2, self._logit_count))
        if self._logit_count > 1:
            use_log_odds = self.target_kind == "auto" and self._logit_count == 2
            return self._make_logit_target("classification", index, label, use_log_odds)
        if index == 0 and self.task is None and len(self.loaded.labels) != 2:
            raise InputError(
                "The model has one output, so index 0 could mean that output or the negative "
                "class. Set the model's task to regression or multilabel for the first, or to "
                "classification for the second."
            )
        # A single logit is the log-odds of class 1 against class 0.
        return Target("classification", "log-odds", index, label, 0, sign=1 if index else -1)

    def _make_logit_target(self, task: str, index: int, label: str, use_log_odds: bool) -> Target:
        """Return the target of the configured kind, or the log-odds if `use_log_odds`."""
        if use_log_odds or self.target_kind == "log_odds":
            return Target(task, "log-odds", index, label, index, is_one_vs_rest=True)
        if self.target_kind == "centered_logit":
            return Target(task, "centered logit", index, label, index, is_centered=True)
        return Target(task, "logit", index, label, index)

    def _resolve_token_target(self, spec: NamedClass) -> Target:
        vocabulary, index, baseline = self.loaded.vocabulary, spec.index, None
        if index is None:
            if not spec.token:
                raise InputError(
                    f'the model predicts a token. Say which, as in `token: " {spec.label}"`, '
                    "with the space before a word."
                )
            if vocabulary is None:
                raise InputError(
                    "`token` needs the model's tokenizer. Or give the token's `index`."
                )
            index = vocabulary.get_index(spec.token)
            baseline = vocabulary.get_index(spec.against) if spec.against else None
        if index == baseline:
            raise InputError("`token` and `against` are the same token.")
        _check_class_index(index, self._logit_count)
        label = f"“{spec.token or self.get_label(index) or index}”"
        label += f" over “{spec.against}”" if spec.against else ""
        task = "masked_token" if self.loaded.is_masked_lm else "next_token"
        if baseline is not None:
            return Target(task, "log-odds", index, label, index, baseline_column=baseline)
        # A language model's logits have an arbitrary offset that varies by text.
        return self._make_logit_target(task, index, label, use_log_odds=self.target_kind == "auto")

    def compute_values(self, outputs: Array) -> Array:
        """Return the (examples, classes) target values."""
        targets, logits = self.class_targets, outputs[:, : self._logit_count]
        columns = np.array([target.column for target in targets], int)
        values = outputs[:, columns] * np.array([target.sign for target in targets], float)
        for k, target in enumerate(targets):
            if target.baseline_column is not None:
                values[:, k] -= outputs[:, target.baseline_column]
        if indices := [k for k, target in enumerate(targets) if target.is_one_vs_rest]:
            baselines = _compute_logsumexp_of_others(logits.astype(float), columns[indices])
            values[:, indices] -= baselines
        if indices := [k for k, target in enumerate(targets) if target.is_centered]:
            values[:, indices] -= logits.mean(1, float, keepdims=True)
        return values

    def compute_output_gradients(self, outputs: Array, class_index: int) -> Array:
        """Return the gradient of one class's target with respect to `outputs`, in their shape.

        Raise `InputError` if the logits turn out to be probabilities.
        """
        target, gradients = self.class_targets[class_index], np.zeros_like(outputs)
        logits = outputs[:, : self._logit_count].astype(float)
        if target.task not in ("function", "regression"):
            _check_not_probabilities(logits, target)
        if target.is_one_vs_rest:
            logits[:, target.column] = -np.inf
            gradients[:, : self._logit_count] = -softmax(logits, axis=1)
        if target.baseline_column is not None:
            gradients[:, target.baseline_column] = -1
        gradients[:, target.column] = target.sign
        if target.is_centered:
            gradients[:, : self._logit_count] -= 1 / self._logit_count
        return gradients

    @property
    def stores_all_outputs(self) -> bool:
        """False for a language model, which has too many logits to store."""
        return self.task != "next_token"

    def select_stored_outputs(self, outputs: Array) -> Array:
        """Return what is stored for each example: `outputs`, or only the target values."""
        if self.stores_all_outputs:
            return outputs
        return self.compute_values(outputs).astype(np.float32)

    def compute_values_from_stored(self, stored: Array) -> Array:
        """Return the (examples, classes) target values for a result of `select_stored_outputs`."""
        return self.compute_values(stored) if self.stores_all_outputs else stored.astype(float)

    def compute_predicted_fractions(self, stored: Array) -> Array:
        """Return the fraction of the examples predicted as each class, or NaN if not applicable."""
        logits, predictions = stored[:, : self._logit_count], None
        fractions = np.full(len(self.class_targets), np.nan)
        for k, target in enumerate(self.class_targets):
            if target.task == "multilabel":
                fractions[k] = np.mean(logits[:, target.column] > 0)
            elif target.task == "classification":
                if predictions is None:
                    predictions = logits[:, 0] > 0 if self._logit_count == 1 else logits.argmax(1)
                fractions[k] = np.mean(predictions == target.index)
        return fractions

    def compute_ranking_values(self, outputs: Array) -> Array:
        """Return the (examples, model classes) values whose increase `top_classes` ranks."""
        logits = outputs[:, : self._logit_count] if self._logit_count else outputs
        if self._logit_count and self.task == "next_token":
            return log_softmax(logits, axis=1)
        if any(target.is_centered or target.is_one_vs_rest for target in self.class_targets):
            return logits - logits.mean(1, float, keepdims=True)
        return logits

    def get_label(self, column: int) -> str:
        """Return the label of a column of `compute_ranking_values`, or "" if it has none."""
        if not self._logit_count:
            return self._function_names[column]
        if self.task == "next_token" and self.loaded.vocabulary:
            return self.loaded.vocabulary.get_text(column)
        labels = self.loaded.labels
        return labels[column][0] if column < len(labels) and self._logit_count > 1 else ""
