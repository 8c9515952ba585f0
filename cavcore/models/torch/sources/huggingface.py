"""Loading Hugging Face text and image models, each with the head that it was saved with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import utils as hub_utils

from cavcore.config.inputs import Model
from cavcore.extraction.encoders import make_image_encoder
from cavcore.extraction.network import LoadedModel
from cavcore.models.torch.checkpoints import format_keys
from cavcore.models.torch.tokenization import attach_tokenizer
from cavcore.models.torch.transformers_config import add_config_metadata, is_backbone
from cavcore.utils.errors import InputError


def _resolve_model_class(config: Any, spec: Model) -> Any:
    """Return the class that saved the model. Old checkpoints name none, or a removed one."""
    saved_class = getattr(transformers, (config.architectures or [""])[0], None)
    if saved_class is None and spec.task == "next_token":
        return transformers.AutoModelForCausalLM
    return saved_class or transformers.AutoModelForSequenceClassification


def _attach_preprocessing(name: str, module: Any, spec: Model) -> LoadedModel:
    if module.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        encoder = make_image_encoder(
            lambda image: processor(image, return_tensors="pt").pixel_values[0]
        )
        return LoadedModel(module, {"images": encoder}, description=processor.to_json_string())
    is_generator = module.can_generate() and module.config.is_encoder_decoder
    if is_generator or (is_backbone(module) and hasattr(module, "get_image_features")):
        raise InputError(
            f"model.name: a {type(module).__name__} needs more than one text or image. Wrap it in "
            "a module that supplies its other inputs, with `source: python`."
        )
    module.config.get_text_config().use_cache = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return attach_tokenizer(tokenizer, module, spec)


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Turn off the warnings and progress bars of transformers, and restore them afterwards."""
    logging = transformers.logging
    with ExitStack() as undo:
        logger = logging.get_logger("transformers")
        undo.callback(logger.setLevel, logger.level)
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            if hub_utils.are_progress_bars_disabled():  # the next callback turns these on too
                undo.callback(hub_utils.disable_progress_bars)
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def load_model(spec: Model) -> LoadedModel:
    """Load the model `spec.name`, a hub name or a directory, with its tokenizer or processor."""
    name = str(Path(spec.name or "").expanduser())
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        module, loading_info = _resolve_model_class(config, spec).from_pretrained(
            name, config=config, dtype=torch.float32, weights_only=True, output_loading_info=True
        )
        loaded = _attach_preprocessing(name, module, spec)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: {name!r} cannot be loaded: {error}") from error
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"model.name: {name!r} is not a trained {type(module).__name__}, so its outputs would "
            f"be random: it lacks {format_keys(missing_keys)}. Name a fine-tuned model."
        )
    loaded.description += config.to_json_string()
    return add_config_metadata(loaded, module)
