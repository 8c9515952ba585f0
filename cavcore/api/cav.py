"""One CAV from two sets of inputs, with the interface of Xplique's `Cav`."""

import inspect
import math
from numbers import Real
from typing import Any

import numpy as np

from cavcore.api.tcav import Tcav
from cavcore.cav.fit import fit_cavs
from cavcore.config.base import normalize_case
from cavcore.config.defaults import DEFAULT_METHODS, DEFAULT_SEED
from cavcore.datasets.user_code import wrap_user_errors
from cavcore.linalg.stack import flatten_examples
from cavcore.utils.arrays import Array, make_rng
from cavcore.utils.errors import InputError, suggest_choices

_CLASSIFIER_NAMES = ("sgd", "svc", *DEFAULT_METHODS)


def _parse_classifier(classifier: Any) -> Any:
    """Return a lower-case method name, or an estimator with a `fit` method."""
    if callable(getattr(classifier, "fit", None)):
        return classifier
    name = str(normalize_case(classifier))
    if name not in _CLASSIFIER_NAMES:
        hint = suggest_choices(classifier, _CLASSIFIER_NAMES)
        advice = "Or pass a linear scikit-learn classifier."
        raise InputError(f"There is no classifier {classifier!r}. {hint} {advice}")
    if name == "svc":
        from sklearn.svm import LinearSVC  # slow to import, and needed only here

        return LinearSVC(random_state=DEFAULT_SEED)
    return name


class Cav:
    """Fits one concept activation vector (CAV) at a layer of a model.

    The interface is that of Xplique's ``Cav``. Unlike there, the CAV is fitted to all examples.

    Parameters
    ----------
    model : torch.nn.Module or keras.Model
        The model whose activations are classified.
    target_layer : str, int or layer
        The layer's name, its index among the model's top-level children, or the layer itself.
    classifier : {"SGD", "SVC", "logistic", "hinge", "dom"} or estimator, default="SGD"
        "SGD" gives the exact optimum of the hinge loss that Xplique's default approximates, and
        "SVC" is scikit-learn's ``LinearSVC``. The other names are methods of `fit_cavs`. An
        estimator needs ``fit`` and ``coef_``, and is fitted in place.
    test_fraction : float, default=0.2
        The share of each set that is held out for the accuracy that `verbose` prints. It is at
        least 0 and less than 1, and has no effect on the CAV.
    batch_size : int or None, default=64
        The number of inputs in each forward pass. None passes all inputs at once.
    verbose : bool, default=False
        Whether `fit` prints the held-out accuracy, which takes a second fit.
    **options
        Keyword arguments of `Tcav`, such as ``pooling`` and ``preprocess``.

    Raises
    ------
    InputError
        If an argument is invalid.

    See Also
    --------
    Tcav : Score a class against the CAV.
    fit_cavs : Fit many CAVs to activations.

    Examples
    --------
    >>> cav = cavcore.Cav(model, "layer3", classifier="logistic")(stripes, photos)
    >>> score = cavcore.Tcav(model, "layer3")(zebras, 340, cav)
    """

    def __init__(
        self,
        model: Any,
        target_layer: Any,
        classifier: Any = "SGD",
        test_fraction: float = 0.2,
        batch_size: int | None = 64,
        verbose: bool = False,
        **options: Any,
    ) -> None:
        parameters = inspect.signature(Tcav).parameters
        if unknown := min(options.keys() - parameters.keys(), default=None):
            hint = suggest_choices(unknown, parameters)
            raise InputError(f"Cav has no argument {unknown!r}. {hint}")
        self._tcav = Tcav(model, target_layer, batch_size, **options)
        self.model, self.classifier = model, _parse_classifier(classifier)
        self.test_fraction, self.verbose = test_fraction, verbose
        if not isinstance(verbose, int):
            raise InputError(f"verbose must be True or False, not {verbose!r}.")
        if not (isinstance(test_fraction, Real) and 0 <= float(test_fraction) < 1):
            raise InputError(
                f"test_fraction must be at least 0 and less than 1, not {test_fraction!r}."
            )

    def _fit_hyperplane(self, positives: Array, negatives: Array) -> tuple[Array, float]:
        """Return the classifier's weights (width,) and its intercept."""
        classifier = self.classifier
        if isinstance(classifier, str):
            method = classifier if classifier in DEFAULT_METHODS else "hinge"
            cavs = fit_cavs(positives, negatives, np.arange(len(negatives))[None], method)
            return cavs.vectors()[0], cavs.intercepts[0]
        rows = np.concatenate([positives, negatives])
        labels = np.repeat([1, 0], [len(positives), len(negatives)])
        wrap_user_errors("classifier", classifier.fit)(rows, labels)
        if not hasattr(classifier, "coef_"):
            raise InputError(
                f"classifier must be linear, but the {type(classifier).__name__} has no `coef_`."
            )
        return np.ravel(classifier.coef_), float(np.mean(getattr(classifier, "intercept_", 0)))

    def _split_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return the training rows, of which there is at least one, and the test rows."""
        order = make_rng(DEFAULT_SEED, "held out").permutation(len(rows))
        test_count = min(len(rows) - 1, math.ceil(self.test_fraction * len(rows)))
        return rows[order[test_count:]], rows[order[:test_count]]

    def _compute_test_accuracy(self, positives: Array, negatives: Array) -> float:
        train_positives, test_positives = self._split_rows(positives)
        train_negatives, test_negatives = self._split_rows(negatives)
        weights, intercept = self._fit_hyperplane(train_positives, train_negatives)
        true_positives = test_positives @ weights + intercept > 0
        true_negatives = test_negatives @ weights + intercept < 0
        return float(np.concatenate([true_positives, true_negatives]).mean())

    def fit(self, positive_dataset: Any, negative_dataset: Any) -> Array:
        """Fit the classifier to the activations of two sets, and return the CAV.

        Calling the `Cav` object does the same.

        Parameters
        ----------
        positive_dataset : array, tensor, dict, tuple, list, DataFrame, Dataset or DataLoader
            Examples of the concept, as for `Tcav.activations`.
        negative_dataset : array, tensor, dict, tuple, list, DataFrame, Dataset or DataLoader
            Examples without the concept, or random examples.

        Returns
        -------
        ndarray of shape layer_shape, or (channels,) with pooling
            The CAV in float32. It points towards the positive examples, and its L1 norm is 1.

        Raises
        ------
        InputError
            If the model fails on the examples, if the layer's shape differs between them, or if
            the classifier's weights are all zero.
        """
        activations = self._tcav.activations(positive_dataset)
        positives, shape = flatten_examples("positive_dataset", activations)
        activations = self._tcav.activations(negative_dataset)
        negatives, _ = flatten_examples("negative_dataset", activations, shape)
        if self.verbose and self.test_fraction and max(len(positives), len(negatives)) > 1:
            print(f"Held-out accuracy: {self._compute_test_accuracy(positives, negatives):.1%}")
        weights, _ = self._fit_hyperplane(positives, negatives)
        if not weights.any():
            raise InputError(
                "The optimal classifier assigns every example the same class, so it has no "
                'direction. Pass as many positives as negatives, or classifier="logistic".'
            )
        return (weights / np.abs(weights).sum()).astype(np.float32).reshape(shape)

    __call__ = fit
