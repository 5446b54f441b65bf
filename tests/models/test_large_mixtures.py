"""The published configs of GPT-OSS, DeepSeek V3 and GLM-4, and what sets these models apart."""

import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest

from edtrainer.config.optimizer import TrainOptimizerOptions
from edtrainer.io.errors import UserError
from edtrainer.models.families import read_architecture
from edtrainer.models.kv_cache import abstract_cache
from edtrainer.optimizers.rule import OPTIMIZERS, UpdateRule
from edtrainer.optimizers.updates import ParameterKind, build_optimizer
from edtrainer.training.by_name import own_rates
from tests.helpers import mesh_of


def example(name):
    return json.loads((Path(__file__).parents[2] / "examples/models" / name / "config.json").read_text())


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


def read(settings, **changes):
    return read_architecture(settings | changes, "config.json")


def count(model):
    return sum(weight.size for weight in model.weights.values())


def test_published_configs_give_the_published_counts_with_no_warning(capsys):
    assert round(count(read(GPT_OSS)) / 1e9, 2) == 20.91
    large = read(GPT_OSS, num_hidden_layers=36, num_local_experts=128, layer_types=None)
    assert round(count(large) / 1e9, 2) == 116.83
    assert [count(read(each)) // 10**9 for each in (DEEPSEEK, AIR)] == [671, 106]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("settings", "in_files"), [(FLASH, 31_221_488_576), (DEEPSEEK, 684_531_386_000)])
def test_the_weights_and_the_carried_layer_are_all_that_the_published_files_hold(settings, in_files, capsys):
    model = read(settings, num_hidden_layers=settings["num_hidden_layers"] + 1)
    # Multi-token prediction adds a layer, two tables, a matrix that joins two states, and three norms.
    width = model.config.width
    total = count(model) + width * (2 * model.config.vocab + 2 * width + 3)
    for weight in model.weights.values():
        if weight.role == "matrix" and model.quantization:
            total += math.prod(weight.shape[:-2]) * math.prod(-(-size // 128) for size in weight.shape[-2:])
    assert total == in_files and not capsys.readouterr().err


def test_the_published_balancing_coefficient_of_gpt_oss_counts_only_as_in_transformers():
    weights = [read(GPT_OSS, output_router_logits=on).config.experts.balance_weight for on in (False, True)]
    assert weights == [0, 0.9]


def test_latent_attention_caches_only_the_latent():
    (stack,) = abstract_cache(read(DEEPSEEK).config, mesh_of(), "float32", 2, 1024).values()
    assert stack.size == 61 * 2 * 1024 * (512 + 64)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_optimizer_and_no_glob_moves_the_routing_bias(name):
    """The suite checks that its gradient is zero."""
    model, key = read(FLASH, num_hidden_layers=3, n_routed_experts=4), "router_correction"
    weight, bias = model.weights[key], np.full((2, 4), 3, np.float32)
    own = own_rates(TrainOptimizerOptions(decay_by_name=["*=0.5"]), model, model.weights)
    kinds = {key: ParameterKind(weight.role, weight.stacked)}
    own = own._replace(decay={each: own.decay[each] for each in own.decay.keys() & kinds.keys()})
    optimizer = build_optimizer(UpdateRule(name, weight_decay=0.5), kinds, own)
    update = jax.jit(lambda zeros, bias: optimizer.update(zeros, optimizer.init(bias), bias, step=1)[0])
    assert not np.any(update({key: 0 * bias}, {key: bias})[key])


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (DEEPSEEK, {"scoring_func": "softmax"}),
        (DEEPSEEK, {"topk_method": "greedy"}),
        (DEEPSEEK, {"moe_layer_freq": 2}),
        (DEEPSEEK, {"n_group": 7}),
        (DEEPSEEK, {"topk_group": 9}),
        (DEEPSEEK, {"num_experts_per_tok": 129}),
        (DEEPSEEK, {"num_key_value_heads": 8}),
        (DEEPSEEK, {"qk_rope_head_dim": 63}),
        (DEEPSEEK, {"quantization_config": {"quant_method": "compressed-tensors"}}),
        (DEEPSEEK, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 0]}}),
        (FLASH, {"first_k_dense_replace": 2}),
        (FLASH, {"mlp_layer_types": ["dense"]}),
        (GPT_OSS, {"hidden_act": "gelu"}),
    ],
)
def test_a_setting_that_would_change_the_maths_is_refused_by_name(settings, changes):
    with pytest.raises(UserError, match=f"config.json: {next(iter(changes))}"):
        read(settings, **changes)
