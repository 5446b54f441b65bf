"""Gemma 2, and Gemma 3 with and without vision."""

from dataclasses import replace
from functools import partial

from edtrainer.models.config import Attention, DecoderConfig
from edtrainer.models.families import family, llama
from edtrainer.models.families.family import FULL, SLIDING, Family
from edtrainer.models.families.multimodal import wrapping
from edtrainer.models.rope import Rope
from edtrainer.models.settings import Settings

MODULES = llama.MODULES | family.in_layers(
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    # Older names that some configs still carry, and that transformers passes over.
    "hidden_act": None,
    "sliding_window_size": None,
}


def read_gemma2(settings: Settings) -> DecoderConfig:
    settings.assume(**_DEFAULTS, max_position_embeddings=8192)
    settings.assume(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    config = family.read_sizes(settings, "hidden_activation")
    config = _read_shared(settings, config, config.attention[0].rope, period=2)
    return replace(config, attention_softcap=settings.number_or_none("attn_logit_softcapping"))


def read_gemma3(settings: Settings) -> DecoderConfig:
    settings.assume(**_DEFAULTS, max_position_embeddings=131_072)
    base, local_base = settings.number("rope_theta", 1e6), settings.number("rope_local_base_freq", 1e4)
    config = family.read_sizes(settings, "hidden_activation", partial(family.read_rope_of, FULL, base=base))
    local = family.read_rope_of(SLIDING, settings, config.head_size, config.max_length, local_base)
    config = _read_shared(settings, config, local, settings.count("sliding_window_pattern", 6))
    return replace(config, head_norms=True)


def _read_gemma3_inside(settings: Settings) -> DecoderConfig:
    # The published configs leave these out, and the class with vision caps no logits.
    settings.assume(vocab_size=262_208, num_attention_heads=8)
    return replace(read_gemma3(settings), logit_softcap=None)


def _read_shared(settings: Settings, config: DecoderConfig, local: Rope | None, period: int) -> DecoderConfig:
    """The last of each `period` layers has full attention."""
    slides = [(layer + 1) % period > 0 for layer in range(config.layers)]
    sliding = Attention(local, settings.count_or_none("sliding_window"))
    return replace(
        config,
        attention=family.read_layer_types(settings, slides, config.attention[0], sliding),
        biases=family.attention_biases(settings),
        norm="rms_plus_one",
        output_norms=True,
        embedding_scale=config.width**0.5,
        query_scale=settings.number("query_pre_attn_scalar", 256) ** -0.5,
        logit_softcap=settings.number_or_none("final_logit_softcapping"),
    )


GEMMA2 = Family("Gemma2ForCausalLM", read_gemma2, MODULES)
GEMMA3_TEXT = Family("Gemma3ForCausalLM", read_gemma3, MODULES)
GEMMA3 = wrapping(
    "Gemma3ForConditionalGeneration",
    {"gemma3_text": replace(GEMMA3_TEXT, read_config=_read_gemma3_inside)},
    ("vision_tower", "multi_modal_projector"),
    llava_names=True,
)
# transformers 5 saves the tower without `vision_model`, and transformers 4 would then start it at random.
_SHORT_TOWER = r"^(model\.)?vision_tower\.(?!vision_model\.)"
GEMMA3 = replace(GEMMA3, carried_renaming=(_SHORT_TOWER, "vision_tower.vision_model."))
