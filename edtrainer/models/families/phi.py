"""Phi-3, and the later Phi models that share its config."""

from dataclasses import replace
from functools import partial

from edtrainer.models.config import DecoderConfig
from edtrainer.models.families.family import Family, in_layers, read_sizes, windowed
from edtrainer.models.families.llama import MODULES
from edtrainer.models.rope import read_rope
from edtrainer.models.settings import Settings


def read_config(settings: Settings) -> DecoderConfig:
    settings.assume(max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
    # The first releases name code of their own, which transformers has since taken in.
    settings.get("auto_map")
    settings.fixed(attention_bias=False, mlp_bias=False, lm_head_bias=False)
    config = read_sizes(settings, rope_reader=partial(read_rope, phi=True))
    attention = windowed(config, settings.count_or_none("sliding_window"))
    return replace(config, attention=attention, fused_qkv=True, mlp="fused")


PHI3 = Family(
    "Phi3ForCausalLM", read_config, MODULES | in_layers(qkv="self_attn.qkv_proj", gate_up="mlp.gate_up_proj")
)
