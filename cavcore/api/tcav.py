"""TCAV on a torch or Keras model in memory, with the interface of Xplique's `Tcav`."""

import operator
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from cavcore.api.in_memory import get_layer_name, get_model_source
from cavcore.api.inputs import BatchResult, check_preprocess, merge_batches, read_inputs
from cavcore.config.base import Section
from cavcore.config.inputs import DEFAULT_TARGET, Layer, Model, NamedClass, Run, Setup, Target
from cavcore.extraction.extractor import open_source
from cavcore.extraction.pooling import make_pooler
from cavcore.extraction.source import InMemoryModel
from cavcore.utils.arrays import Array, to_numpy
from cavcore.utils.errors import InputError

Label = int | Callable[[Any], Any]  # a class's index, or a function of the model's output


class _Arguments(Section):
    """The arguments of `Tcav`, as the config sections that validate them."""

    target: Target
    model: Model
    layer: Layer
    run: Run


def _parse_label(label: Any) -> NamedClass:
    if callable(label):
        return NamedClass(name="", function="label")
    try:
        return NamedClass(name="", index=operator.index(label))
    except TypeError:
        raise InputError(
            f"label must be one class's index, or a function of the model's output, not {label!r}."
        ) from None


def _parse_cav(cav: Any) -> Array:
    with suppress(ValueError):
        vector = to_numpy(cav)
        if vector.dtype.kind in "fiu" and vector.ndim:
            return vector.astype(float)
    raise InputError(f"cav must be an array of numbers, not {type(cav).__name__}.")


@dataclass(eq=False, repr=False)
class Tcav:
    """Activations, gradients and TCAV scores at one layer of a model.

    The interface is that of Xplique's ``Tcav``. The model runs on its current device, in
    evaluation mode and in at least float32. Its state is restored after each call.

    Parameters
    ----------
    model : torch.nn.Module or keras.Model
        The model to explain. A torch classifier must return logits, not probabilities. For a Keras
        model that ends in a softmax or sigmoid, the logits before it are used.
    target_layer : str, int or layer
        The layer's name, its index among the model's top-level children, or the layer itself.
    batch_size : int or None, default=64
        The number of inputs in each forward pass. None passes all inputs at once.
    target : {"auto", "logit", "centered_logit", "log_odds"}, default="auto"
        The function of the logits to differentiate. "auto" is the log-odds for two classes or a
        token, and otherwise the logit.
    call : int, optional
        Which call of the layer to use, counted from 1, if it runs several times in a pass.
    output : str or int, optional
        The key or index of the tensor to use, if the layer returns a dict or a tuple. The default
        is the first tensor that the logits depend on.
    task : {"classification", "multilabel", "regression", "next_token"}, optional
        How to interpret the model's outputs, as ``model.task`` in a config.
    model_output : str or int, optional
        The key or index of the logits, if the model returns a dict or a tuple.
    pooling : {"flatten", "mean", "max", "cls", "last"}, optional
        How to reduce the layer's positions to one vector of channels. By default nothing is
        pooled, and padded positions are zero.
    channel_axis : int, optional
        The axis that pooling keeps, counting the batch axis as 0. It is needed only if it cannot
        be inferred.
    preprocess : callable, optional
        A function from one example to the model's input, or a Hugging Face tokenizer. Texts need
        it.
    mask : str, optional
        The name of the model's input that is true at real tokens.
    padding_mask : str, optional
        The name of the model's input that is true at padding. It excludes `mask`.

    Raises
    ------
    InputError
        If an argument is invalid.

    See Also
    --------
    Cav : Fit the CAV that `score` takes.
    run_study : Test concepts with intervals and significance tests.

    Examples
    --------
    >>> tcav = cavcore.Tcav(model, "layer3")
    >>> cav = cavcore.Cav(model, "layer3")(stripes, photos)
    >>> score = tcav.score(zebras, 340, cav)  # the same as tcav(zebras, 340, cav)
    """

    model: Any
    target_layer: Any
    batch_size: int | None = 64
    target: str = DEFAULT_TARGET
    call: int | None = None
    output: str | int | None = None
    task: str | None = None
    model_output: str | int | None = None
    _: KW_ONLY
    pooling: str | None = None
    channel_axis: int | None = None
    preprocess: Callable[[Any], Any] | None = None
    mask: str | None = None
    padding_mask: str | None = None

    def __post_init__(self) -> None:
        self.target_layer = get_layer_name(self.model, self.target_layer)
        check_preprocess(self.preprocess)
        if "*" in self.target_layer:
            raise InputError(
                f"target_layer must be one layer, not the pattern {self.target_layer!r}. For a "
                "pattern of layers, use run_study."
            )
        self._make_setup(example_count=1, classes=[])  # validates the other arguments

    def _make_setup(self, example_count: int, classes: list[NamedClass]) -> Setup:
        layer = {"name": self.target_layer, "call": self.call, "output": self.output}
        pooling = "flatten" if self.pooling is None else self.pooling
        model = {"source": get_model_source(self.model), "name": "model", "task": self.task}
        masks = {"mask": self.mask, "padding_mask": self.padding_mask}
        sections = {
            "target": self.target,
            "model": model | masks | {"output": self.model_output},
            "layer": layer | {"pooling": pooling, "channel_axis": self.channel_axis},
            "run": {"batch_size": example_count if self.batch_size is None else self.batch_size},
        }
        arguments = _Arguments.from_values(sections, "An argument is not valid")
        return Setup(
            model=arguments.model,
            layers=[arguments.layer],
            sets=[],
            classes=classes,
            target=arguments.target,
            data_seed=0,
            run=arguments.run,
        )

    def _iterate_batches(
        self, inputs: Any, *, gradients: bool, label: Label | None = None
    ) -> Generator[BatchResult, None, None]:
        """Yield each batch's activations, or its gradients for `label`."""
        examples = read_inputs(inputs, self.model, self.preprocess)
        setup = self._make_setup(len(examples), [_parse_label(label)] if gradients else [])
        model = InMemoryModel(self.model, self.preprocess)
        functions = {"label": label} if gradients else {}
        with closing(open_source(setup, examples, model, functions)) as source:
            pooler = make_pooler(setup.layers[0], source.layouts[0], examples.kind)
            for batch in source.read_batches(examples, [0], 0 if gradients else None):
                (values,), (mask,) = batch.values, batch.masks
                if pooler.pooling != "flatten":
                    values = pooler(values, mask, gradients=gradients)
                yield batch.indices, values

    def _read_values(self, inputs: Any, *, gradients: bool, label: Label | None = None) -> Array:
        batches = list(self._iterate_batches(inputs, gradients=gradients, label=label))
        if len({values.shape[1:] for _, values in batches}) > 1:
            raise InputError(
                f"The layer {self.target_layer!r} differs in shape between these inputs. Pass "
                'inputs of one size, or pool the layer, as with pooling="mean".'
            )
        return merge_batches(batches)

    def activations(self, inputs: Any) -> Array:
        """Return the layer's output for each input.

        Parameters
        ----------
        inputs : array, tensor, dict, tuple, list, DataFrame, Dataset or DataLoader
            The examples, in any form that `run_study` accepts for a set, except a path.

        Returns
        -------
        ndarray of shape (examples, *layer_shape), or (examples, channels) with pooling
            The activations, in the order of `inputs`.

        Raises
        ------
        InputError
            If the model fails on `inputs`, or if the layer's shape differs between them.
        """
        return self._read_values(inputs, gradients=False)

    def gradients(self, inputs: Any, label: Label) -> Array:
        """Return the gradient of a class's target with respect to the layer's output.

        Parameters
        ----------
        inputs : array, tensor, dict, tuple, list, DataFrame, Dataset or DataLoader
            The examples, as for `activations`.
        label : int or callable
            The class's index, or a function from the model's output to one value per example.

        Returns
        -------
        ndarray of shape (examples, *layer_shape), or (examples, channels) with pooling
            The gradients. With pooling, they are summed over the pooled positions.

        Raises
        ------
        InputError
            If `label` is invalid, if the output does not depend on the layer, or for the reasons
            that `activations` lists.
        """
        return self._read_values(inputs, gradients=True, label=label)

    def directional_derivative(self, inputs: Any, label: Label, cav: Any) -> Array:
        """Return the derivative of a class's target along a CAV, for each input.

        Parameters
        ----------
        inputs : array, tensor, dict, tuple, list, DataFrame, Dataset or DataLoader
            The examples, as for `activations`.
        label : int or callable
            The class's index, or a function from the model's output to one value per example.
        cav : array or tensor
            The CAV, flat or in the shape of one example's activations. It is not normalised.

        Returns
        -------
        ndarray of shape (examples,)
            The dot product of each gradient with `cav`.

        Raises
        ------
        InputError
            If `cav` does not match the layer's shape, or for the reasons that `gradients` lists.
        """
        vector, derivatives = _parse_cav(cav), []
        with closing(self._iterate_batches(inputs, gradients=True, label=label)) as batches:
            for indices, gradients in batches:
                first = gradients[0]
                if vector.squeeze().shape not in (first.squeeze().shape, (first.size,)):
                    raise InputError(
                        f"cav has the shape {vector.shape}, but the layer {self.target_layer!r} "
                        f"has the shape {first.shape}."
                    )
                rows = gradients.reshape(len(gradients), -1)
                derivatives.append((indices, np.einsum("ij,j->i", rows, vector.ravel())))
        return merge_batches(derivatives)

    def score(self, inputs: Any, label: Label, cav: Any) -> float:
        """Return the TCAV score: the share of inputs with a positive directional derivative.

        Calling the `Tcav` object does the same.

        Parameters
        ----------
        inputs : array, tensor, dict, tuple, list, DataFrame, Dataset or DataLoader
            The examples, as for `activations`. They usually belong to the class.
        label : int or callable
            The class's index, or a function from the model's output to one value per example.
        cav : array or tensor
            The CAV, flat or in the shape of one example's activations.

        Returns
        -------
        float
            A value from 0 to 1. It is NaN if `cav` is zero or if a derivative is NaN.

        Raises
        ------
        InputError
            For the reasons that `directional_derivative` lists.
        """
        derivatives = self.directional_derivative(inputs, label, cav)
        if np.isnan(derivatives).any() or not _parse_cav(cav).any():
            return np.nan
        return float(np.mean(derivatives > 0))

    __call__ = score
