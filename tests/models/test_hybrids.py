"""The recurrent and convolutional families: published sizes, refusals, random weights and meshes."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from edtrainer.io.errors import UserError
from edtrainer.models.families import read_architecture
from edtrainer.models.tuning.tuning import Lora, Tuning
from edtrainer.models.weights import random_params
from edtrainer.planning.chips import parse_topology
from edtrainer.planning.layouts import Constraints, rank_layouts
from edtrainer.planning.workload import Workload
from tests.helpers import mesh_of
from tests.models.families import FAMILIES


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
# The counts leave out vision towers and multi-token prediction.
PUBLISHED = {
    "Qwen3.5-4B": (
        with_tower("qwen3_5", NINE_B | {"hidden_size": 2560, "intermediate_size": 9216}, True),
        4_205_751_296,
    ),
    "Qwen3.5-9B": (with_tower("qwen3_5", NINE_B), 8_953_803_264),
    "Qwen3.5-35B-A3B": (with_tower("qwen3_5_moe", example("qwen3.5-35b-a3b")), 34_660_610_688),
    "Qwen3-Next-80B-A3B": (NEXT, 79_674_391_296),
    "LFM2-350M": (LFM2, 354_483_968),
    "Nemotron-Nano-9B-v2": (NANO_9B, 8_888_227_328),
    # The routers' biases are not counted as parameters there.
    "Nemotron-3-Nano-30B-A3B": (NANO_30B, 31_577_937_344 + 23 * 128),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_real_configs_give_the_published_parameter_counts_with_no_warning(name, capsys):
    settings, count = PUBLISHED[name]
    assert sum(weight.size for weight in read_architecture(settings, name).weights.values()) == count
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_5_text", {"layer_types": ["sliding_attention"]}),
        ("qwen3_5_text", {"linear_num_value_heads": 6}),
        ("qwen3_5_text", {"attn_output_gate": False}),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}),
        ("lfm2", {"full_attn_idxs": 2}),
        ("lfm2", {"block_use_swiglu": False}),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}),
        ("nemotron_h", {"layers_block_type": ["mamba", ["moe"]]}),
        ("nemotron_h", {"num_hidden_layers": 3}),
        ("nemotron_h", {"mamba_num_heads": 6}),
        ("nemotron_h", {"time_step_limit": [1, 0]}),
    ],
)
def test_what_is_wrong_or_not_implemented_is_refused_by_name(name, change):
    with pytest.raises(UserError, match=f"config.json: {next(iter(change))} is"):
        read_architecture(FAMILIES[name] | change, "config.json")


def test_context_parallelism_that_would_split_a_recurrent_head_is_refused_and_never_chosen():
    config = read_architecture(NANO_30B, "config.json").config
    work, machine = Workload(config, 65536, 16, "bfloat16", "adamw"), parse_topology("v5p-128")
    meshes = [each.layout.mesh for each in rank_layouts(work, machine, Constraints())]
    assert {mesh["sp"] * mesh["tp"] for mesh in meshes} == {4, 8}
    with pytest.raises(
        UserError, match=r"mesh.sp=16 .* 8 Mamba groups. Set --mesh.sp to one of \[1, 2, 4, 8\]"
    ):
        rank_layouts(work, machine, Constraints({"sp": 16}))


def test_random_weights_start_the_recurrences_where_their_authors_do():
    delta, mamba = (
        jax.device_get(random_params(read_architecture(FAMILIES[name], name).config, mesh_of(), 0))
        for name in ("qwen3_5_text", "nemotron_h")
    )
    # The gated norm's scale is plain, among norms that add one to theirs.
    assert (delta["delta_norm"] == 1).all() and not delta["attention_norm"].any()
    assert (mamba["mamba_skip"] == 1).all() and (delta["step_offset"] == 1).all()
    for values, low, high in [
        (np.exp(delta["log_decay_rate"]), 0.01, 16),
        (np.exp(mamba["log_decay_rate"]), 1, 8),
        (np.log1p(np.exp(mamba["step_offset"])), 1e-3, 0.1),
    ]:
        assert low <= values.min() < values.max() <= high


def test_decay_rates_stay_float32_among_frozen_bfloat16_weights():
    """Qwen3.5's files hold these two in float32."""
    frozen = Tuning("bfloat16", lora=Lora(1, 1.0, ())).frozen(read_architecture(NINE_B, "9B").config)
    assert {"log_decay_rate", "delta_norm"} <= {
        name for name, each in frozen.items() if each.dtype == "float32"
    }
