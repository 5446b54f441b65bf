"""GPT-OSS."""

from dataclasses import replace

from edtrainer.models.config import DecoderConfig
from edtrainer.models.families import family, llama
from edtrainer.models.families.family import Family
from edtrainer.models.families.names import Tensor, fused_experts, in_layers
from edtrainer.models.layers.experts import ClampedExperts
from edtrainer.models.settings import Settings

MODULES = llama.MODULES | fused_experts(transposed=True, interleaved=True)
MODULES |= in_layers(sinks=Tensor("self_attn.sinks"), router="mlp.router")
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read_config(settings: Settings) -> DecoderConfig:
    settings.assume(head_dim=64, num_key_value_heads=8, max_position_embeddings=131_072, rms_norm_eps=1e-5)
    settings.assume(attention_bias=True, sliding_window=128, rope_theta=150_000.0)
    settings.assume(num_experts=128, num_experts_per_tok=4)
    # OpenAI's own names for two of the others, which transformers passes over.
    settings.assume(experts_per_token=None, initial_context_length=None)
    if settings.get("rope_parameters") is None and settings.get("rope_scaling") is None:
        settings.values = {**settings.values, "rope_parameters": _YARN}
    settings.fixed(hidden_act="silu")
    config = family.read_sizes(settings)
    full = replace(config.attention[0], sinks=True)
    sliding = replace(full, window=settings.count_or_none("sliding_window"))
    slides = [layer % 2 == 0 for layer in range(config.layers)]
    routed = family.read_experts(settings, config.mlp_width, range(config.layers), normalised=True)
    assert routed
    # The published coefficient, 0.9, would drown a fine-tuning loss. So it counts only as in transformers.
    if not settings.switch("output_router_logits", False):
        routed = replace(routed, balance_weight=0.0)
    alpha, limit = settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7.0)
    return replace(
        config,
        attention=family.read_layer_types(settings, slides, full, sliding),
        biases=(*family.attention_biases(settings), "router"),
        experts=ClampedExperts(**vars(routed), alpha=alpha, limit=limit),
    )


GPT_OSS = Family("GptOssForCausalLM", read_config, MODULES)
