"""What sets GPT-OSS, DeepSeek V3 and GLM-4 apart."""

import math

import pytest

from edtrainer.models.families import read_architecture
from edtrainer.models.kv_cache import abstract_cache
from tests.helpers import mesh_of
from tests.models.published import DEEPSEEK, FLASH, GPT_OSS


def read(settings, **changes):
    return read_architecture(settings | changes, "config.json")


def count(model):
    return sum(weight.size for weight in model.weights.values())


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
