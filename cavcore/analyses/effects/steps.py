"""Steps: the change in each class's target when a concept's shift is added at a layer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cavcore.analyses.effects.records import TopOutput
from cavcore.concepts.interventions import InterventionRunner
from cavcore.concepts.layer import CONCEPT_BATCH_SIZE, POOL, LayerRows
from cavcore.concepts.sampling_units import SamplingUnits
from cavcore.config.options import Effects
from cavcore.extraction.metadata import SetName
from cavcore.linalg.gram import split_columns
from cavcore.stats.effects import Estimate, Variance, compute_mean_variance, join_variances
from cavcore.utils.arrays import Array, make_rng, safe_divide
from cavcore.utils.threads import make_slices

_TOP_OUTPUT_COUNT = 10
_OVERSHOOT = 0.05  # a second step, longer by this share, gives the slope at the end of the first
_MAX_GRADIENT_CLASS_COUNT = 8  # with more classes, all negatives reuse the pool's gradients


class Step(NamedTuple):
    """A concept's step at one layer. The recipients are the examples that get its shift."""

    changes: list[Array]  # for each class, the change of each recipient
    labels: list[Array]  # for each class, the sampling unit of each recipient
    estimate: Estimate  # its last variance is that of the recipients
    has_shared_recipients: bool  # whether other concepts may have the same recipients


def _compute_recipient_variance(changes: Sequence[Array], labels: Sequence[Array]) -> Variance:
    """Return the variance that sampling the recipients adds for each class."""
    if all(class_labels is labels[0] for class_labels in labels):
        return compute_mean_variance(np.column_stack(changes), labels[0])
    parts = map(compute_mean_variance, (values[:, None] for values in changes), labels)
    return join_variances(list(parts), slice(None))


def _make_step(
    changes: list[Array], labels: list[Array], shift_variances: Sequence[Variance], is_shared: bool
) -> Step:
    means = np.array([values.mean() for values in changes])
    variances = [*shift_variances, _compute_recipient_variance(changes, labels)]
    return Step(changes, labels, Estimate(means, variances), is_shared)


def estimate_first_order_steps(
    layer: LayerRows, classes: Sequence[str], units: SamplingUnits
) -> tuple[dict[str, Step], Array]:
    """Return each concept's step as the stored gradients predict it.

    Also return the projections (rows, classes) of the rows on the classes' mean gradients.
    """
    shifts = np.array(list(layer.shifts.values()), float)
    mean_gradients = np.empty((len(classes), layer.stack.width))
    changes = [np.zeros((layer.gradients[name].shape[0], len(shifts))) for name in classes]
    for columns in split_columns(layer.stack, max(map(len, changes))):
        for k, name in enumerate(classes):
            block = np.asarray(layer.gradients[name][:, columns], float)
            mean_gradients[k, columns] = block.mean(axis=0)
            changes[k] += block @ shifts[:, columns].T
    projections, steps = layer.project_rows(layer.stack, mean_gradients), {}
    labels = units.stack_labels(layer.spans)
    class_labels = [units.get_labels(("class", name)) for name in classes]
    for k, concept in enumerate(layer.concepts):
        variances = layer.make_comparison(concept).estimate_effect(projections, labels).variances
        concept_changes = [values[:, k] for values in changes]
        steps[concept] = _make_step(concept_changes, class_labels, variances, is_shared=True)
    return steps, projections


def estimate_relative_steps(layer: LayerRows, steps: Mapping[str, Step]) -> dict[str, Estimate]:
    """Return each concept's step minus the mean of the others, weighted by their example counts."""
    sizes = np.array([layer.metadata["concept", name].examples for name in steps], float)
    values = np.array([step.estimate.values for step in steps.values()])
    is_shared = all(step.has_shared_recipients for step in steps.values())
    # The variances are of the concept, the negatives and the recipients. Shared ones cancel.
    if all(layer.get_negatives_name(name) == POOL for name in steps):
        independent = slice(1)
    else:
        independent = slice(-1 if is_shared else None)
    variances = [step.estimate.variances[independent] for step in steps.values()]
    totals = np.array([sum(part.values for part in parts) for parts in variances])
    degrees = np.array([min(part.degrees_of_freedom for part in parts) for parts in variances])
    changes_by_class = zip(*(step.changes for step in steps.values()), strict=True)
    changes = list(map(np.array, changes_by_class)) if is_shared else []  # (concepts, recipients)
    estimates = {}
    for k, (concept, step) in enumerate(steps.items()):
        weights = -sizes / (sizes.sum() - sizes[k])
        weights[k] = 0
        others = Variance.from_values(weights**2 @ totals, degrees.sum() - degrees[k])
        weights[k] = 1
        parts = [*variances[k], others]
        if is_shared:
            differences = [weights @ class_changes for class_changes in changes]
            parts.append(_compute_recipient_variance(differences, step.labels))
        estimates[concept] = Estimate(weights @ values, parts)
    return estimates


class _GroupResult(NamedTuple):
    """The measurements of one concept at one layer on one set of recipients."""

    class_indices: list[int]
    changes: Array  # (recipients, classes)
    labels: Array
    shift_variances: Sequence[Variance]
    output_changes: Array  # the mean change in each of the model's outputs


def _estimate_shift_variances(
    layer: LayerRows,
    concepts: Sequence[str],
    gradients: Array,
    steps: Array,
    end_slopes: Array | None,
    units: SamplingUnits,
) -> Iterator[Sequence[Variance]]:
    """Yield for each concept the variances that the error of its shift adds to its steps.

    `gradients` (classes, width) are means before the shift. `steps` and `end_slopes` have the shape
    (concepts, classes). The exact result needs the mean gradient after the shift, which costs a
    backward pass for every concept and class. So only the gradient's component along the shift is
    updated, to `end_slopes` or else to the end slope of the parabola through the step.
    """
    class_count = len(gradients)
    for batch in make_slices(len(concepts), CONCEPT_BATCH_SIZE):
        shifts = [layer.shifts[concept] for concept in concepts[batch]]
        vectors = np.concatenate([gradients, shifts], dtype=layer.stack.dtype)
        projections = layer.project_sets(concepts[batch], vectors)
        for k in range(batch.start, batch.stop):
            sets: list[SetName] = [("concept", concepts[k]), layer.get_negatives_name(concepts[k])]
            columns = [*range(class_count), class_count + k - batch.start]
            values = np.concatenate([projections[name][:, columns] for name in sets])
            comparison = layer.make_comparison(concepts[k])
            rows = np.split(np.arange(len(values)), [len(comparison.concept)])
            comparison = replace(comparison, concept=rows[0], negatives=rows[1])
            *slopes, squared_norm = comparison.compute_weights(len(values)) @ values
            end_slope = 2 * steps[k] - slopes if end_slopes is None else end_slopes[k]
            curvature = safe_divide(end_slope - slopes, squared_norm, 0.0)
            values = values[:, :-1] + values[:, -1:] * curvature
            yield comparison.estimate_effect(values, units.stack_labels(sets)).variances


@dataclass
class StepMeasurement:
    """The steps of a study that has a model. Construction runs each set through the model once."""

    options: Effects
    layers: Sequence[LayerRows]
    runner: InterventionRunner
    units: SamplingUnits

    def __post_init__(self) -> None:
        self._classes = [entry.name for entry in self.runner.extractor.setup.classes]
        self._results = [{name: list[_GroupResult]() for name in x.concepts} for x in self.layers]
        self._pool_gradients: list[Array] = []
        self._recipient_classes = list(filter(self._is_recipient_class, range(len(self._classes))))
        for k in self._recipient_classes:
            self._measure_group(("class", self._classes[k]), self.layers[0].concepts, [k])
        if others := sorted(set(range(len(self._classes))) - set(self._recipient_classes)):
            self._measure_negatives(others)

    def _is_recipient_class(self, index: int) -> bool:
        """Return whether a class's steps are measured on its examples, not on the negatives."""
        if self.options.add_to != "auto":
            return self.options.add_to == "class"
        is_token = self.runner.targets.class_targets[index].task.endswith("_token")
        return is_token and self._classes[index] in self.layers[0].gradients

    def _measure_negatives(self, classes: list[int]) -> None:
        # The pool comes first, since other groups may reuse its gradients.
        concepts_by_negatives: dict[SetName, list[str]] = {POOL: []}
        layer = self.layers[0]
        for concept in layer.concepts:
            concepts_by_negatives.setdefault(layer.get_negatives_name(concept), []).append(concept)
        for negatives, concepts in concepts_by_negatives.items():
            if concepts or len(classes) > _MAX_GRADIENT_CLASS_COUNT:
                self._measure_group(negatives, concepts, classes)

    def _measure_group(self, name: SetName, concepts: list[str], classes: list[int]) -> None:
        """Add the shifts of `concepts` to the set `name`, and record the steps of `classes`."""
        layers, seed = self.layers, self.runner.extractor.setup.data_seed
        order = make_rng(seed, "recipients").permutation(layers[0].metadata[name].examples)
        recipients = np.sort(order[: self.options.examples])
        labels = self.units.get_labels(name)[recipients]
        shifts = [(k, layer.shifts[c]) for k, layer in enumerate(layers) for c in concepts]
        # A model of a table is cheap to run, and often strongly nonlinear, as at a threshold.
        is_table = self.runner.extractor.get_examples(name).kind == "rows"
        longer_shifts = [(k, (1 + _OVERSHOOT) * shift) for k, shift in shifts if is_table]
        reuses_gradients = name[0] == "negatives" and len(classes) > _MAX_GRADIENT_CLASS_COUNT
        response = self.runner.measure_shifts(
            name, recipients, shifts + longer_shifts, [] if reuses_gradients else classes
        )
        gradients = self._pool_gradients if reuses_gradients else response.gradients
        if name == POOL:
            self._pool_gradients = gradients
        for k, rows in enumerate(make_slices(len(shifts), len(concepts))):  # one for each layer
            changes = response.target_changes[rows][:, :, classes]
            steps, end_slopes = changes.mean(axis=1), None
            if longer_shifts:
                longer_changes = response.target_changes[len(shifts) :][rows][:, :, classes]
                end_slopes = (longer_changes.mean(axis=1) - steps) / _OVERSHOOT
            shift_variances = _estimate_shift_variances(
                layers[k], concepts, gradients[k], steps, end_slopes, self.units
            )
            for concept, concept_changes, variances, output_changes in zip(
                concepts, changes, shift_variances, response.output_changes[rows], strict=True
            ):
                result = _GroupResult(classes, concept_changes, labels, variances, output_changes)
                self._results[k][concept].append(result)

    def get_steps(self, layer_index: int) -> dict[str, Step]:
        """Return each concept's step at a layer, with the classes in the study's order."""
        steps, uses_only_classes = {}, len(self._recipient_classes) == len(self._classes)
        for concept, results in self._results[layer_index].items():
            order = np.argsort(np.concatenate([result.class_indices for result in results]))
            changes = [values for result in results for values in result.changes.T]
            labels = [result.labels for result in results for _ in result.class_indices]
            sources = zip(*(result.shift_variances for result in results), strict=True)
            steps[concept] = _make_step(
                [changes[k] for k in order],
                [labels[k] for k in order],
                [join_variances(parts, order) for parts in sources],
                is_shared=uses_only_classes or self.layers[0].get_negatives_name(concept) == POOL,
            )
        return steps

    def list_top_outputs(self, layer_index: int) -> Iterator[TopOutput]:
        """Yield for each concept the model's outputs that its shift at a layer raises most."""
        layer = self.layers[layer_index].name
        for concept, results in self._results[layer_index].items():
            changes = np.mean([result.output_changes for result in results], axis=0)
            for rank, index in enumerate(np.argsort(-changes)[:_TOP_OUTPUT_COUNT].tolist(), 1):
                label, effect = self.runner.targets.get_label(index), float(changes[index])
                yield TopOutput(rank, index, label, effect, layer=layer, concept=concept)
