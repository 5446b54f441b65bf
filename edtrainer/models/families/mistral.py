"""Mistral, its mixture of experts (Mixtral), Ministral 3, and Mistral 3, which adds vision to either."""

from dataclasses import replace
from functools import partial

from edtrainer.models.config import DecoderConfig
from edtrainer.models.families.family import Family, in_layers, read_experts, read_sizes, windowed
from edtrainer.models.families.llama import MODULES
from edtrainer.models.families.multimodal import wrapping
from edtrainer.models.families.names import fused_experts
from edtrainer.models.rope import read_rope
from edtrainer.models.settings import Settings

_MINISTRAL3_ROPE = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL3_ROPE |= {"original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1}


def read_mistral(settings: Settings) -> DecoderConfig:
    settings.assume(num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096)
    config = read_sizes(settings)
    return replace(config, attention=windowed(config, settings.count_or_none("sliding_window")))


def read_ministral3(settings: Settings) -> DecoderConfig:
    settings.assume(num_key_value_heads=8, head_dim=128, max_position_embeddings=262_144, rms_norm_eps=1e-5)
    if not settings.get("rope_scaling"):
        settings.assume(rope_parameters=_MINISTRAL3_ROPE)
    rope = settings.group("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")
    beta, length = "llama_4_scaling_beta", "original_max_position_embeddings"
    growth = None if rope.get(beta) == 0 else (rope.number(beta), rope.count(length))
    config = read_sizes(
        settings, rope_reader=partial(read_rope, passed_over=(beta, "max_position_embeddings"))
    )
    (attention,) = windowed(config, settings.count_or_none("sliding_window"))
    return replace(config, attention=(replace(attention, query_growth=growth),))


def read_mixtral(settings: Settings) -> DecoderConfig:
    settings.assume(
        sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5, num_experts=8, num_experts_per_tok=2
    )
    config = read_mistral(settings)
    return replace(config, experts=read_experts(settings, config.mlp_width, range(config.layers), True))


MISTRAL = Family("MistralForCausalLM", read_mistral, MODULES)
MINISTRAL3 = Family("Ministral3ForCausalLM", read_ministral3, MODULES)
MISTRAL3 = wrapping(
    "Mistral3ForConditionalGeneration",
    {"mistral": MISTRAL, "ministral3": MINISTRAL3},
    ("vision_tower", "multi_modal_projector"),
    llava_names=True,
)
MIXTRAL = Family(
    "MixtralForCausalLM",
    read_mixtral,
    MODULES
    | in_layers(
        router="block_sparse_moe.gate",
        experts_gate="block_sparse_moe.experts.{}.w1",
        experts_up="block_sparse_moe.experts.{}.w3",
        experts_down="block_sparse_moe.experts.{}.w2",
    ),
    file_names=({}, fused_experts() | in_layers(router="mlp.gate")),
)
