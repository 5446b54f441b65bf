"""Judge the settings of a config.json that its family did not read."""

from typing import Any

from edtrainer.io.terminal import warn
from edtrainer.models.config import DecoderConfig
from edtrainer.models.families.family import FULL, SLIDING
from edtrainer.models.settings import Settings

# Settings that change the maths wherever they appear. Unless a family reads one, it must be off.
_OFF: dict[str, list[Any]] = {
    **{name: [None, 0.0] for name in ("attention_dropout", "hidden_dropout", "resid_pdrop", "embd_pdrop")},
    **{name: [None, False] for name in ("rope_interleaved", "use_qk_norm", "use_sliding_window", "alibi")},
    **{
        name: [None, False]
        for name in ("add_cross_attention", "is_encoder_decoder", "use_bidirectional_attention")
    },
    **{name: [None, 1.0] for name in ("embedding_multiplier", "residual_multiplier", "logits_scaling")},
    **{name: [None] for name in ("sliding_window", "attention_chunk_size", "clip_qkv", "logit_scale")},
    **{
        name: [None] for name in ("attn_logit_softcapping", "final_logit_softcapping", "attention_multiplier")
    },
    **{
        name: [None] for name in ("quantization_config", "num_local_experts", "num_experts", "no_rope_layers")
    },
    **{name: [None, {}] for name in ("auto_map", "per_layer_config", "pruned_heads")},
    "is_causal": [None, True],
}
_NO_EFFECT = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id", "tokenizer_class"),
    *(
        "dtype",
        "torch_dtype",
        "use_cache",
        "cache_implementation",
        "pretraining_tp",
        "is_llama_config",
        "unsloth_fixed",
    ),
    *("transformers_version", "transformers.js_config", "unsloth_version", "max_sequence_length"),
}


def check_unread(settings: Settings, config: DecoderConfig, model_type: str) -> None:
    """Refuse those that would change the maths, and name the others in a warning."""
    if "layer_types" in settings.unread():
        windows = (config.attention_of(layer).window for layer in range(config.layers))
        settings.choice("layer_types", [[SLIDING if window else FULL for window in windows]])
    for name in settings.unread():
        if name in _OFF and settings.get(name) not in _OFF[name]:
            settings.refuse(
                name, "Choose another model, or remove the setting if the model works without it."
            )
    unknown = [name for name in settings.unread() if name not in _NO_EFFECT and not name.startswith("_")]
    if unknown:
        warn(f"{settings.place}: not part of a {model_type} model, so not used: {', '.join(unknown)}.")


def check_quantization(settings: Settings) -> None:
    """Refuse files that are quantised in a way that cannot be read."""
    quantization = settings.group("quantization_config")
    if quantization.values and quantization.get("quant_method") not in ("fp8", "mxfp4"):
        quantization.invalid("quant_method", "fp8 or mxfp4. Choose this model's unquantised release instead")
    match quantization.get("weight_block_size", [1, 1]):
        case [int(rows), int(columns)] if rows > 0 < columns:
            return
    quantization.invalid("weight_block_size", "two positive whole numbers")


def pass_over_unread(settings: Settings) -> None:
    """Leave unread only those that would change the maths."""
    for name in settings.unread():
        if name not in _OFF:
            settings.get(name)
