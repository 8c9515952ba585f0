"""Loading torchvision's image classifiers, named as `resnet50` or `resnet50.IMAGENET1K_V1`."""

import math
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torchvision import models

from cavcore.config.inputs import Model
from cavcore.extraction.encoders import make_image_encoder
from cavcore.extraction.network import LoadedModel
from cavcore.models.torch.checkpoints import build_from_state, read_checkpoint, resolve_architecture
from cavcore.utils.digests import compute_file_digest
from cavcore.utils.errors import InputError, suggest_choices

_AUXILIARY_HEAD = re.compile(r"(^|\.)(aux1|aux2|AuxLogits)\.")


def _find_published_weights(file: Path, architectures: Iterable[str]) -> tuple[str, Any] | None:
    """Return the architecture and the published weights that `file` contains, if any.

    Their file names end in their checksum, and can start with a variant, as `vit_b_16_swag` does.
    """
    checksum = compute_file_digest(file).hex() if file.is_file() else ""
    variant = None
    for architecture in architectures:
        for weights in models.get_model_weights(architecture):
            name = Path(weights.url).stem
            prefix, _, suffix = name.rpartition("-")
            if name == file.stem or checksum.startswith(suffix):
                return architecture, weights
            if prefix != architecture and prefix in (file.stem, file.stem.rpartition("-")[0]):
                variant = architecture, weights
    return variant


def _infer_image_size(state: dict[str, Any]) -> int | None:
    """Return the input size of a vision transformer, which its position embedding fixes."""
    positions, patches = (
        next((value for key, value in state.items() if key.endswith(suffix)), None)
        for suffix in ("encoder.pos_embedding", "conv_proj.weight")
    )
    if positions is None or patches is None:
        return None
    return math.isqrt(positions.shape[1] - 1) * patches.shape[-1]


def _select_weights(architecture: str, version: str, image_size: int | None) -> Any:
    """Return the named version, or else the default one unless only another has this size."""
    versions = models.get_model_weights(architecture).__members__
    if version and version.upper() not in versions:
        raise InputError(
            f"model.name: there are no weights {version!r}. {suggest_choices(version, versions)}"
        )
    default = versions[version.upper() or "DEFAULT"]
    candidates = [default] if version else [default, *versions.values()]
    return next((w for w in candidates if w.transforms().crop_size == [image_size]), default)


def load_model(spec: Model) -> LoadedModel:
    """Load published weights or a checkpoint, with the preprocessing of the matching weights."""
    name, file = resolve_architecture(spec)
    architecture, _, version = name.lower().partition(".")
    architectures, published = models.list_models(models), None
    if file and (architecture in architectures or name != spec.name):
        candidates = [architecture] if architecture in architectures else architectures
        published = _find_published_weights(Path(file).expanduser(), candidates)
    if published and not (architecture in architectures and version):
        architecture, version = published[0], published[1].name
    if architecture not in architectures:
        suggestion = suggest_choices(architecture, architectures)
        raise InputError(f"model.name: torchvision has no {name!r}. {suggestion}")
    state = read_checkpoint(file).state if file else {}
    image_size = _infer_image_size(state) if architecture.startswith("vit_") else None
    weights = _select_weights(architecture, version, image_size)
    if file:
        options: dict[str, Any] = {"image_size": image_size} if image_size else {}
        if architecture in ("googlenet", "inception_v3"):
            # The auxiliary heads run only in training, and may still have the old class count.
            state = {key: value for key, value in state.items() if not _AUXILIARY_HEAD.search(key)}
            # The published weights need `transform_input`, as do any fine-tuned from them.
            options = {"transform_input": bool(version), "init_weights": False, "aux_logits": False}
        build = partial(models.get_model, architecture, **options)
        module, has_default_classes = build_from_state(build, state, file)
    else:
        try:
            module, has_default_classes = models.get_model(architecture, weights=weights), True
        except OSError as error:
            raise InputError(
                f"model.name: the weights of {name!r} cannot be fetched ({error}). "
                "Give a local checkpoint as model.weights."
            ) from error
    labels = [[label] for label in weights.meta["categories"]] if has_default_classes else []
    transform = weights.transforms()
    if image_size is not None:
        resize_size = round(image_size * transform.resize_size[0] / transform.crop_size[0])
        transform = weights.transforms(crop_size=image_size, resize_size=resize_size)
    encoders = {"images": make_image_encoder(transform)}
    return LoadedModel(module, encoders, labels, description=repr(transform))
