from functools import partial

import jax
import numpy as np
import pytest

from edtrainer.hf.weights.tensor_files import TensorFiles
from edtrainer.kernels.masks import Tree
from edtrainer.models.decoder import Decoder
from edtrainer.models.families import read_architecture
from edtrainer.models.inputs import Inputs
from edtrainer.models.settings import read_json
from tests.exhaustive import exhaustive_case
from tests.helpers import TINY, architecture, mesh_of, noisy_params, packed_batch
from tests.kernels.forests import path_to, random_depths
from tests.models.families import FAMILIES


def logits_function(decoder):
    return jax.jit(lambda params, *inputs: decoder.logits(params, decoder.hidden(params, *inputs)))


def test_a_packed_document_gives_the_logits_that_it_gives_alone():
    decoder = Decoder(architecture().config, mesh_of())
    params, logits, batch = (
        noisy_params(decoder.config, decoder.mesh),
        logits_function(decoder),
        packed_batch(3),
    )
    packed = np.asarray(logits(params, batch["tokens"], batch["segments"], batch["positions"]))
    for row, segments in enumerate(batch["segments"]):
        for number in range(1, segments.max() + 1):
            own = batch["tokens"][row, segments == number]
            tokens = np.pad(own, (0, 32 - len(own)))[None]
            alone = np.asarray(logits(params, tokens, np.ones_like(tokens), np.arange(32)[None]))
            np.testing.assert_allclose(packed[row, segments == number], alone[0, : len(own)], atol=2e-5)


def merged_and_packed(seed, groups=2, sources=3, length=72):
    """Return two rows of trees for each group, some of their paths as packed rows, and each token's node."""
    random = np.random.default_rng(seed)
    depths = random_depths(seed, 2 * groups, length)
    tree, tokens = Tree.from_depths(depths), random.integers(0, 264, depths.shape)
    parents = np.asarray(tree.parents)
    nodes, segments = np.zeros((2, groups * sources, 2 * length), np.int32)
    counts = np.zeros((groups, 2 * length, sources), np.int32)
    for group, source, example in np.ndindex(groups, sources, 2):
        half = random.integers(2)
        row, packed_row = 2 * group + half, group * sources + source
        path = np.array(path_to(parents[row], random.integers(length * 3 // 4, length)))
        places = np.count_nonzero(segments[packed_row]) + np.arange(len(path))
        nodes[packed_row, places] = row * length + path
        segments[packed_row, places] = example + 1
        counts[group, half * length + path, source] += 1
    merged = Inputs(tokens, np.ones_like(tokens), depths, tree=tree, counts=counts)
    return merged, Inputs(tokens.ravel()[nodes], segments, depths.ravel()[nodes]), nodes


def slow(family, remat="none", **sizes):
    return pytest.param(family, remat, sizes, marks=pytest.mark.slow, id=family)


@pytest.mark.parametrize(
    ("family", "remat", "sizes"),
    [
        pytest.param("qwen3_5_moe_text", "tiled", {"fsdp": 2, "sp": 2}, id="qwen3_5_moe_text"),
        slow("gemma2", tp=2, sp=2),
        slow("lfm2", sp=2),
        *map(slow, ["gpt2", "glm4_moe_lite", "nemotron_h"]),
        *(exhaustive_case(name, "none", {}, id=name) for name in ["gpt_oss", "gemma4", "qwen4"]),
    ],
)
def test_a_tree_gives_the_hidden_states_balance_and_gradients_of_its_examples_packed(family, remat, sizes):
    config = read_architecture(FAMILIES[family], "config.json").config
    params = jax.device_get(noisy_params(config, mesh_of()))

    @partial(jax.jit, static_argnums=0)
    @partial(jax.grad, argnums=1, has_aux=True)
    def run(decoder, params, inputs, nodes, real):
        hidden, metrics = decoder.forward(params, inputs)
        hidden = real[..., None] * (hidden if nodes is None else hidden.reshape(-1, config.width)[nodes])
        loss = (hidden * np.cos(np.arange(hidden.size)).reshape(hidden.shape)).sum()
        return (loss + (metrics["balance"].total if metrics else 0)) / real.sum(), (hidden, metrics)

    for seed in range(4):
        merged, packed, nodes = merged_and_packed(seed)
        got = run(Decoder(config, mesh_of(**sizes), remat=remat), params, merged, nodes, packed.segments > 0)
        expected = run(Decoder(config, mesh_of()), params, packed, None, packed.segments > 0)
        for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max() + 1e-6)


SHORT = {"original_max_position_embeddings": 32}


@pytest.mark.reference
@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "rope_theta": 500.0, "rms_norm_eps": 1e-2},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "hidden_act": "gelu"},
        {
            "num_key_value_heads": 4,
            "hidden_act": "gelu_pytorch_tanh",
            "rope_scaling": {"type": "linear", "factor": 3.0},
        },
        {"hidden_act": "relu", "rope_scaling": {"type": "dynamic", "factor": 3.0}},
        {
            "head_dim": 32,
            "rope_theta": 5e5,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            }
            | SHORT,
        },
        {
            "head_dim": 32,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 300.0, "factor": 2.0} | SHORT,
        },
        {
            "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "mscale": 0.7, "mscale_all_dim": 2.0}
            | {"beta_fast": 4.0, "truncate": False}
            | SHORT
        },
    ],
    ids=["tied", "biases", "linear", "dynamic", "llama3", "yarn", "yarn with scales"],
)
def test_logits_match_transformers(tmp_path, settings):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    ours = architecture(**settings).config
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig.from_dict(TINY | settings)).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    model.save_pretrained(tmp_path)
    saved = read_architecture(read_json(tmp_path / "config.json"), "config.json")
    assert saved.config == ours

    tokens = packed_batch(0, rows=2, length=60)["tokens"]
    decoder = Decoder(ours, mesh_of())
    params = TensorFiles(tmp_path, saved).params(decoder.mesh)
    got = logits_function(decoder)(params, tokens, np.ones_like(tokens), np.tile(np.arange(60), (2, 1)))
    np.testing.assert_allclose(got, model(torch.tensor(tokens)).logits.detach(), atol=1e-4)
