import re
from functools import partial

import jax
import numpy as np
import pytest

from edtrainer.kernels.cached_triton import triton_cached
from edtrainer.kernels.choice import Kernels
from edtrainer.models.decoder import Decoder
from edtrainer.models.families import read_architecture
from edtrainer.models.kv_cache import abstract_cache, advance, empty_cache
from edtrainer.models.layers.lora import Lora
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.models.weights import abstract_params
from tests.helpers import TINY, architecture, mesh_of, noisy_params

GEMMA = TINY | {"model_type": "gemma2", "head_dim": 8, "num_hidden_layers": 3, "sliding_window": 5}
GEMMA |= {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}
GPT2 = {"model_type": "gpt2", "vocab_size": 264, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 520}
MIXTRAL = TINY | {"model_type": "mixtral", "num_local_experts": 4}
# A window's ring of 256 slots wraps round within a chunk of the prompts, and again in the tokens after them.
CHUNK, END, LENGTH = 40, 480, 520
STARTS = np.array([0, 37, 285, 479], np.int32)


def assert_cached_equals_uncached(plain, params, sharded, placed, tolerance=5e-5):
    tokens = np.random.default_rng(0).integers(0, 264, (4, LENGTH), dtype=np.int32)
    positions = np.arange(LENGTH) - STARTS[:, None]
    whole = jax.jit(lambda params, *inputs: plain.logits(params, plain.hidden(params, *inputs)))
    expected = np.asarray(whole(params, tokens, (positions >= 0).astype(np.int32), np.maximum(positions, 0)))
    cache, slot = empty_cache(sharded, 4, LENGTH), 0
    for end in [*range(CHUNK, END, CHUNK), *range(END, LENGTH + 1)]:
        logits, cache = advance(sharded, placed, cache, tokens[:, slot:end], slot, STARTS)
        begun, slot = end > STARTS, end
        np.testing.assert_allclose(np.asarray(logits)[begun], expected[begun, end - 1], atol=tolerance)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        pytest.param(GEMMA, {"fsdp": 2, "tp": 2}, id="windows and soft caps"),
        pytest.param(GPT2, {}, id="learned positions"),
        pytest.param(MIXTRAL, {"ep": 2, "sp": 2, "tp": 2}, id="experts", marks=slow),
    ],
)
def test_cached_logits_equal_uncached_ones(settings, sizes):
    config = read_architecture(settings, "config.json").config
    plain, sharded = Decoder(config, mesh_of()), Decoder(config, mesh_of(**sizes))
    params = [noisy_params(config, decoder.mesh) for decoder in (plain, sharded)]
    assert_cached_equals_uncached(plain, params[0], sharded, params[1])


def test_a_gpus_unrolled_layers_and_its_kernel_give_the_same_logits(monkeypatch):
    monkeypatch.setattr("edtrainer.models.decoder.platform_of", lambda _: "gpu")
    config = read_architecture(GEMMA, "config.json").config
    kernels = Kernels(cached_attention=partial(triton_cached, interpret=True))
    plain, params = Decoder(config, mesh_of()), noisy_params(config, mesh_of())
    assert_cached_equals_uncached(plain, params, Decoder(config, mesh_of(), kernels=kernels), params)


@pytest.mark.parametrize(("sizes", "is_scanned"), [({"dp": 2, "tp": 2}, False), ({"fsdp": 2}, True)])
def test_a_gpu_unrolls_only_where_no_weight_is_gathered(monkeypatch, sizes, is_scanned):
    monkeypatch.setattr("edtrainer.models.decoder.platform_of", lambda _: "gpu")
    decoder = Decoder(architecture(num_hidden_layers=5).config, mesh_of(**sizes))
    cache = abstract_cache(decoder.config, decoder.mesh, "float32", 4, 64)
    params = abstract_params(decoder.config, decoder.mesh)
    traced = advance.trace(decoder, params, cache, np.zeros((4, 1), np.int32), 0, STARTS)
    assert ("length=5" in str(traced.jaxpr)) == is_scanned


def test_a_sliding_window_keeps_no_more_than_itself_and_one_chunk():
    decoder = Decoder(read_architecture(GEMMA | {"sliding_window": 400}, "").config, mesh_of())
    cache = abstract_cache(decoder.config, decoder.mesh, "float32", 4, 2**20)
    assert sorted((len(each), each.shape[3]) for each in cache.values()) == [(1, 2**20)] * 2 + [(2, 512)] * 2
    with pytest.raises(ValueError, match="overwrite the window"):
        params = abstract_params(decoder.config, decoder.mesh)
        advance.trace(decoder, params, cache, np.zeros((4, 128), np.int32), 0, STARTS)


@slow
def test_the_cache_serves_an_unmerged_adapter_on_quantised_weights_in_bfloat16():
    tuning = Tuning("float32", 8, Lora(2, 4.0, ("query", "value")))
    decoder, random = (
        Decoder(architecture().config, mesh_of(), "bfloat16", tuning=tuning),
        np.random.default_rng(0),
    )
    spreads = {"codes": 30, "scales": 0.005}
    params = {
        name: random.normal(0, spreads.get(name.partition(".")[2], 0.3), weight.shape).astype(weight.dtype)
        for name, weight in (decoder.frozen | decoder.trained).items()
    }
    assert_cached_equals_uncached(decoder, params, decoder, params, tolerance=0.05)


@pytest.mark.parametrize(("dtype", "slots", "length"), [("bfloat16", 2**15, 1), ("float32", 2**15, 64)])
def test_the_cache_is_updated_in_place_and_no_scratch_grows_with_it(dtype, slots, length):
    decoder = Decoder(architecture().config, mesh_of(), dtype)
    cache, params = empty_cache(decoder, 2, slots), abstract_params(decoder.config, decoder.mesh)
    program = advance.lower(decoder, params, cache, np.zeros((2, length), np.int32), 0, STARTS[:2]).compile(
        {"xla_backend_optimization_level": 0}
    )
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes == 2 * cache["keys"].nbytes
    assert memory.temp_size_in_bytes < cache["keys"].nbytes / 4
    assert not re.search(rf"{slots},8\]\S* (copy|convert)\(", program.as_text())
