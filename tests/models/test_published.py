"""The settings of published models, and the sizes that they must come to."""

import pytest

from edtrainer.models.families import read_architecture
from edtrainer.planning.chips import parse_topology
from edtrainer.planning.layouts import Constraints, rank_layouts
from edtrainer.planning.workload import Workload
from tests.models.families import auto_class
from tests.planning.test_tpu_lowering import lowered

SLIDING, FULL = "sliding_attention", "full_attention"


def sizes(model_type, vocab, hidden, mlp, layers, heads, kv_heads, **more):
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    values = dict(zip(names, (vocab, hidden, mlp, layers, heads), strict=True))
    return {"model_type": model_type, **values, "num_key_value_heads": kv_heads, **more}


def inside(model_type, text, **outer):
    return {"model_type": model_type, "text_config": text, **outer}


GEMMA3 = {
    "model_type": "gemma3_text",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
}
GEMMA3 |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
GEMMA4 = {"final_logit_softcapping": 30.0, "global_head_dim": 512, "vocab_size_per_layer_input": 262144}
E2B = GEMMA4 | {"layer_types": 7 * [*4 * [SLIDING], FULL], "num_kv_shared_layers": 20}
E2B |= {"use_double_wide_mlp": True, "expert_intermediate_size": None, "use_bidirectional_attention": None}
LARGE = GEMMA4 | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "enable_moe_block": False}
LARGE |= {"sliding_window": 1024, "use_bidirectional_attention": "vision"}
A4B = LARGE | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
QWEN = {"rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}}
QWEN |= {"head_dim": 128, "rope_theta": 5000000}
A3B = QWEN | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
FP8 = {
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
}
YARN = {"rope_type": "yarn", "type": "yarn", "mscale": 1.0, "beta_slow": 1.0}
SMALL_2 = YARN | {"factor": 48.0, "llama_4_scaling_beta": 0.1, "mscale_all_dim": 1.0, "rope_theta": 1e8}
SMALL_2 |= {"original_max_position_embeddings": 8192}
DEVSTRAL_2 = YARN | {"factor": 64.0, "llama_4_scaling_beta": 0.0, "mscale_all_dim": 0.0, "rope_theta": 1e6}
DEVSTRAL_2 |= {"original_max_position_embeddings": 4096, "beta_fast": 4.0}
OLMO = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 8192,
    "attention_factor": 1.2079,
}
GRANITE = {"attention_multiplier": 0.015625, "embedding_multiplier": 12.0, "logits_scaling": 8.0}
GRANITE |= {"residual_multiplier": 0.22, "tie_word_embeddings": True}
# The counts are the language model's, without the towers.
PUBLISHED = {
    "gemma-3-4b": (inside("gemma3", GEMMA3), 3_880_263_168),
    "gemma-4-E2B": (
        inside("gemma4", sizes("gemma4_text", 262144, 1536, 6144, 35, 8, 1, **E2B)),
        4_628_569_344,
    ),
    "gemma-4-12B": (
        inside(
            "gemma4_unified",
            sizes(
                "gemma4_unified_text", 262144, 3840, 15360, 48, 16, 8, num_global_key_value_heads=1, **LARGE
            ),
        ),
        11_907_350_272,
    ),
    "gemma-4-26B-A4B": (
        inside(
            "gemma4", sizes("gemma4_text", 262144, 2816, 2112, 30, 16, 8, num_global_key_value_heads=2, **A4B)
        ),
        25_233_141_760,
    ),
    "gemma-4-31B": (
        inside(
            "gemma4",
            sizes("gemma4_text", 262144, 5376, 21504, 60, 32, 16, num_global_key_value_heads=4, **LARGE),
        ),
        30_697_345_280,
    ),
    "Qwen3-VL-8B": (
        inside("qwen3_vl", sizes("qwen3_vl_text", 151936, 4096, 12288, 36, 32, 8, **QWEN)),
        8_190_735_360,
    ),
    "Qwen3-VL-30B-A3B": (
        inside("qwen3_vl_moe", sizes("qwen3_vl_moe_text", 151936, 2048, 6144, 48, 32, 4, **A3B)),
        30_532_122_624,
    ),
    "Devstral-Small-2-24B": (
        inside(
            "mistral3",
            sizes("ministral3", 131072, 5120, 32768, 40, 32, 8, rope_parameters=SMALL_2),
            tie_word_embeddings=False,
            **FP8,
        ),
        23_572_403_200,
    ),
    "Devstral-2-123B": (
        sizes("ministral3", 131072, 12288, 28672, 88, 96, 8, rope_parameters=DEVSTRAL_2, **FP8),
        125_025_988_608,
    ),
    "Olmo-3.1-32B": (sizes("olmo3", 100278, 5120, 27648, 64, 40, 8, rope_scaling=OLMO), 32_233_522_176),
    "SmolLM3-3B": (sizes("smollm3", 128256, 2048, 11008, 36, 16, 4, max_window_layers=28), 3_075_098_624),
    "granite-3.3-2b": (sizes("granite", 49159, 2048, 8192, 40, 32, 8, **GRANITE), 2_533_539_840),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_its_parameter_count_with_no_warning(name, capsys):
    settings, count = PUBLISHED[name]
    weights = read_architecture(settings, name).weights
    # Gemma 4's layer scales are buffers, which are not counted.
    assert sum(weight.size for name, weight in weights.items() if name != "layer_scale") == count
    assert not capsys.readouterr().err


@pytest.mark.reference
@pytest.mark.parametrize("name", PUBLISHED)
def test_transformers_counts_the_same(name):
    import copy

    import torch
    from transformers import AutoConfig

    settings, count = PUBLISHED[name]
    with torch.device("meta"):
        model = auto_class(settings).from_config(AutoConfig.for_model(**copy.deepcopy(settings)))
    assert sum(each.numel() for each in {*model.get_decoder().parameters(), model.lm_head.weight}) == count


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-4-E2B", "gemma-4-26B-A4B"])
def test_gemma_4_is_planned_and_lowers_for_a_tpu_in_bfloat16(name):
    work = Workload(read_architecture(PUBLISHED[name][0], name).config, 4096, 32, "bfloat16", "adamw")
    machine = parse_topology("v5p-64")
    best = rank_layouts(work, machine, Constraints())[0]
    assert best.fits and "splash_mha" in lowered(machine.chip, work, best.layout)
