"""The settings of published models, and their parameter counts."""

import json
from pathlib import Path

SLIDING, FULL = "sliding_attention", "full_attention"


def sizes(model_type, vocab, hidden, mlp, layers, heads, kv_heads, **more):
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    values = dict(zip(names, (vocab, hidden, mlp, layers, heads), strict=True))
    return {"model_type": model_type, **values, "num_key_value_heads": kv_heads, **more}


def inside(model_type, text, **outer):
    return {"model_type": model_type, "text_config": text, **outer}


def example(name):
    return json.loads((Path(__file__).parents[2] / "examples/models" / name / "config.json").read_text())


def with_tower(model_type, text, tied=False):
    """As Qwen publishes them, with the settings that only servers read."""
    text = text | {"attn_output_gate": True, "mlp_only_layers": [], "mamba_ssm_dtype": "float32"}
    text |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "attention_dropout": 0.0}
    text["rope_parameters"] = text["rope_parameters"] | {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    }
    return {"model_type": model_type, "text_config": text, "vision_config": {}, "tie_word_embeddings": tied}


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
NINE_B = example("qwen3.5-9b")
LFM2 = {"model_type": "lfm2", "vocab_size": 65536, "hidden_size": 1024, "num_hidden_layers": 16}
LFM2 |= {"num_attention_heads": 16, "block_ff_dim": 6656, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
LFM2 |= {"block_dim": 1024, "block_use_swiglu": True, "conv_dim": 1024, "tie_embedding": True}
NEMOTRON = {"model_type": "nemotron_h", "vocab_size": 131072, "auto_map": {"AutoConfig": "own.Config"}}
NEMOTRON |= {"expand": 2, "rope_theta": 10000, "use_mamba_kernels": True, "sliding_window": None}
NANO_9B = NEMOTRON | {"hidden_size": 4480, "intermediate_size": 15680, "num_attention_heads": 40}
NANO_9B |= {"mamba_head_dim": 80, "mamba_num_groups": 8, "mamba_state_dim": 128}
NANO_9B["hybrid_override_pattern"] = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"
NANO_30B = NEMOTRON | {"hidden_size": 2688, "intermediate_size": 1856, "num_attention_heads": 32}
NANO_30B |= {
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
}
NANO_30B |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
NANO_30B["hybrid_override_pattern"] = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
NEXT = {"model_type": "qwen3_next", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632}
NEXT |= {"num_hidden_layers": 48, "num_attention_heads": 16}
# With the keys that the examples leave out.
GPT_OSS = example("gpt-oss-20b") | {"experts_per_token": 4, "initial_context_length": 4096}
GPT_OSS |= {"layer_types": ["sliding_attention", "full_attention"] * 12, "hidden_act": "silu"}
DEEPSEEK = example("deepseek-v3") | {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
DEEPSEEK |= {"aux_loss_alpha": 0.001, "seq_aux": True, "ep_size": 1, "moe_layer_freq": 1, "pretraining_tp": 1}
DEEPSEEK |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "attention_dropout": 0.0}
GLM = {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "first_k_dense_replace": 1, "rope_scaling": None}
GLM |= {"rope_theta": 1_000_000, "norm_topk_prob": True, "num_nextn_predict_layers": 1, "rms_norm_eps": 1e-5}
FLASH = GLM | {"model_type": "glm4_moe_lite", "vocab_size": 154_880, "num_hidden_layers": 47}
FLASH |= {"hidden_size": 2048, "intermediate_size": 10_240, "moe_intermediate_size": 1536}
FLASH |= {"n_routed_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8}
FLASH |= {"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512}
FLASH |= {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
FLASH |= {"partial_rotary_factor": 1.0, "topk_method": "noaux_tc"}
AIR = GLM | {"model_type": "glm4_moe", "vocab_size": 151_552, "num_hidden_layers": 46}
AIR |= {"hidden_size": 4096, "intermediate_size": 10_944, "moe_intermediate_size": 1408}
AIR |= {"n_routed_experts": 128, "num_experts_per_tok": 8, "routed_scaling_factor": 1.0}
AIR |= {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128}
AIR |= {"attention_bias": True, "partial_rotary_factor": 0.5, "use_qk_norm": False}
# The counts are the language model's parameters, without towers, multi-token prediction and buffers.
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
    "Qwen3.5-4B": (
        with_tower("qwen3_5", NINE_B | {"hidden_size": 2560, "intermediate_size": 9216}, True),
        4_205_751_296,
    ),
    "Qwen3.5-9B": (with_tower("qwen3_5", NINE_B), 8_953_803_264),
    "Qwen3.5-35B-A3B": (with_tower("qwen3_5_moe", example("qwen3.5-35b-a3b")), 34_660_610_688),
    "Qwen3-Next-80B-A3B": (NEXT, 79_674_391_296),
    "LFM2-350M": (LFM2, 354_483_968),
    "Nemotron-Nano-9B-v2": (NANO_9B, 8_888_227_328),
    "Nemotron-3-Nano-30B-A3B": (NANO_30B, 31_577_937_344),
    "gpt-oss-20b": (GPT_OSS, 20_914_757_184),
    "gpt-oss-120b": (
        GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128, "layer_types": None},
        116_829_156_672,
    ),
    "DeepSeek-V3": (DEEPSEEK, 671_026_404_352),
    "GLM-4.5-Air": (AIR, 106_852_245_504),
    "GLM-4.7-Flash": (FLASH, 29_943_390_976),
}
