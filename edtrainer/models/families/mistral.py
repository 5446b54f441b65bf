"""Mistral, and its mixture of experts, Mixtral."""

from dataclasses import replace

from edtrainer.models.config import DecoderConfig
from edtrainer.models.families.family import Family, in_layers, read_experts, read_sizes, windowed
from edtrainer.models.families.llama import MODULES
from edtrainer.models.families.names import fused_experts
from edtrainer.models.settings import Settings


def read_mistral(settings: Settings) -> DecoderConfig:
    settings.assume(num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096)
    config = read_sizes(settings)
    return replace(config, attention=windowed(config, settings.count_or_none("sliding_window")))


def read_mixtral(settings: Settings) -> DecoderConfig:
    settings.assume(
        sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5, num_experts=8, num_experts_per_tok=2
    )
    config = read_mistral(settings)
    return replace(config, experts=read_experts(settings, config.mlp_width, range(config.layers), True))


MISTRAL = Family("MistralForCausalLM", read_mistral, MODULES)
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
