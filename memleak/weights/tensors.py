"""Asks transformers which tensors a model's checkpoint has. They are made on the meta device."""

import contextlib
from typing import Any

import torch
import transformers

from memleak.system.errors import UsageError

# For a config that names no class. The first that knows its type wins, and most have a head for language.
_KINDS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM")


def build_model(settings: dict[str, Any], dtype: str) -> Any:
    """Return the model of a config.json's content. No code that comes with a model is run."""
    kind = settings.get("model_type")
    if not isinstance(kind, str):
        raise UsageError("The config has no model_type, so it is not that of a model of transformers.")
    if kind not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"transformers {transformers.__version__} does not know the model type {kind!r}. "
            "A newer one may. memleak runs no code that comes with a model."
        )
    if settings.get("quantization_config"):
        raise UsageError(
            "The config is that of a quantized checkpoint, and does not describe its tensors. "
            "Name the model that it was made from, and quantize that as it is loaded."
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(dict(settings))
        with torch.device("meta"):
            return _class_of(config)._from_config(config, dtype=getattr(torch, dtype))
    except Exception as error:  # a bad value fails wherever the model first uses it
        raise UsageError(f"transformers cannot build a model from the config: {error}") from None


def _class_of(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for kind in _KINDS:
        with contextlib.suppress(KeyError):
            return getattr(transformers, f"MODEL_FOR_{kind}_MAPPING")[type(config)]
    found = transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found


def saved_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Return what `save_pretrained` would write: one of each tied weight, under the checkpoint's names."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
        from transformers.modeling_utils import remove_tied_weights_from_state_dict
    except ImportError:
        raise UsageError(f"This needs transformers 5 or later, not {transformers.__version__}.") from None

    ignored = model._keys_to_ignore_on_save or ()
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in ignored}
    saved: dict[str, torch.Tensor] = revert_weight_conversion(
        model, remove_tied_weights_from_state_dict(tensors, model)
    )
    return saved
