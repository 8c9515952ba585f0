"""Loading timm's image classifiers."""

from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import timm
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config

from cavcore.config.inputs import Model
from cavcore.extraction.encoders import make_image_encoder
from cavcore.extraction.network import LoadedModel
from cavcore.models.torch.checkpoints import build_from_state, read_checkpoint, resolve_architecture
from cavcore.utils.errors import InputError, suggest_choices

# Options of create_model that name files or hosts, which a checkpoint must not choose.
_LOADING_OPTIONS = (
    *("model_name", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay"),
    *("checkpoint_path", "cache_dir", "device"),
)


def _read_labels(module: Any) -> list[list[str]]:
    config = module.pretrained_cfg
    class_count = getattr(module, "num_classes", config.get("num_classes"))
    names = config.get("label_names")
    if names and class_count == config.get("num_classes"):  # otherwise the head was replaced
        if isinstance(names, Mapping):  # by index, which JSON stores as a string
            by_index = {str(index): name for index, name in names.items()}
            names = [by_index.get(str(index), index) for index in range(class_count)]
        return [[str(name)] for name in names]
    if not (subset := infer_imagenet_subset(module)):
        return []
    info = ImageNetInfo(subset)
    return [info.index_to_description(k).split(", ") for k in range(info.num_classes())]


def _resolve_name(name: str, arguments: Namespace, is_file_name: bool) -> str:
    """Return the name that `timm.create_model` takes. `is_file_name` if `name` is a file's stem."""
    directory = Path(name).expanduser()
    if (directory / "config.json").exists():
        return f"local-dir:{directory}"
    # The training run's tag selects the default preprocessing, as in resnet50.tv_in1k.
    trained_name = str(getattr(arguments, "model", ""))
    if timm.is_model(trained_name) and (
        trained_name.partition(".")[0] == name or (is_file_name and not timm.is_model(name))
    ):
        return trained_name
    if "/" in name and ":" not in name:
        return f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        raise InputError(
            f"model.name: timm has no {name!r}. {suggest_choices(name, timm.list_models())}"
        )
    return name


def _normalize_arguments(arguments: Namespace) -> Namespace:
    """Rename a scalar `input_size`, which scripts derived from DeiT's store, to `img_size`."""
    size = getattr(arguments, "input_size", None)
    changes = {"input_size": None, "img_size": size} if isinstance(size, int) else {}
    return Namespace(**vars(arguments) | changes)


def _get_model_options(arguments: Namespace) -> dict[str, Any]:
    """Return the keywords with which timm's training script built the model."""
    values = vars(arguments)
    keywords = values.get("model_kwargs") or {}
    options = {key: value for key, value in keywords.items() if key not in _LOADING_OPTIONS}
    flags = {"global_pool": values.get("gp"), "bn_eps": values.get("bn_eps")}
    flags["in_chans"] = (values.get("input_size") or [values.get("in_chans")])[0]
    return {key: value for key, value in flags.items() if value is not None} | options


def _resolve_preprocessing(module: Any, arguments: Namespace) -> dict[str, Any]:
    values, size = dict(vars(arguments)), _get_model_options(arguments).get("img_size")
    if size and not (values.get("img_size") or values.get("input_size")):
        height, width = (size, size) if isinstance(size, int) else size
        values["input_size"] = values.get("in_chans") or 3, height, width
    config = resolve_data_config(values, model=module)
    if config["input_size"][0] == 1:  # as timm's loader does with the RGB defaults
        config |= {key: (fmean(config[key]),) for key in ("mean", "std")}
    return config


def _build_model(name: str, arguments: Namespace, **overrides: Any) -> Any:
    options = _get_model_options(arguments) | overrides
    module = timm.create_model(name, **options)
    default_size = tuple(module.pretrained_cfg.get("input_size", ())[1:])
    size = tuple(_resolve_preprocessing(module, arguments)["input_size"][1:])
    is_fixed = module.pretrained_cfg.get("fixed_input_size") and not options.get("dynamic_img_size")
    if is_fixed and size != default_size and "img_size" not in options:
        return timm.create_model(name, img_size=size, **options)
    return module


def load_model(spec: Model) -> LoadedModel:
    """Load a pretrained model, or a checkpoint with the options of its training run."""
    name, file = resolve_architecture(spec)
    state, arguments = read_checkpoint(file) if file else ({}, Namespace())
    arguments = _normalize_arguments(arguments)
    name = _resolve_name(name, arguments, is_file_name=name != spec.name)
    if file:
        try:
            module, _ = build_from_state(partial(_build_model, name, arguments), state, file)
        except InputError:
            raise
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"timm cannot build {name!r} with the `args` of {file}: {error}"
            ) from error
    else:
        try:
            module = timm.create_model(name, pretrained=True)
        except (OSError, RuntimeError) as error:
            raise InputError(f"model.name: timm cannot load {name!r}: {error}") from error
    config = _resolve_preprocessing(module, arguments)
    transform, is_grayscale = create_transform(**config), config["input_size"][0] == 1
    encoder = make_image_encoder(
        lambda image: transform(image.convert("L") if is_grayscale else image)
    )
    labels, has_head = _read_labels(module), getattr(module, "num_classes", None) != 0
    encoders = {"images": encoder}
    return LoadedModel(module, encoders, labels, description=repr(transform), has_head=has_head)
