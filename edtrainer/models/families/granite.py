"""Granite: a Llama with multipliers on its embedding, attention scores, blocks' outputs and logits."""

from dataclasses import replace

from edtrainer.models.config import DecoderConfig
from edtrainer.models.families import llama
from edtrainer.models.families.family import Family
from edtrainer.models.settings import Settings


def read_config(settings: Settings) -> DecoderConfig:
    return replace(
        llama.read_config(settings),
        embedding_scale=settings.number("embedding_multiplier", 1.0),
        query_scale=settings.number("attention_multiplier", 1.0),
        residual_scale=settings.number("residual_multiplier", 1.0),
        logit_scale=1 / settings.number("logits_scaling", 1.0),
    )


GRANITE = Family("GraniteForCausalLM", read_config, llama.MODULES)
