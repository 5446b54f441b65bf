from functools import partial

import jax
import numpy as np
import pytest

from edtrainer.kernels.attention import attend
from edtrainer.kernels.blockwise import blockwise_attention
from edtrainer.kernels.reference import reference_attention
from tests.helpers import mesh_of, random_segments


def inputs(seed, rows=2, length=40, heads=6, kv_heads=2, size=8, value_size=None):
    random, value_size = np.random.default_rng(seed), value_size or size
    query, key, value, cotangent = (
        random.normal(size=(rows, length, *shape)).astype(np.float32)
        for shape in [(heads, size), (kv_heads, size), (kv_heads, value_size), (heads, value_size)]
    )
    segments = random_segments(random, rows, length)
    return query * size**-0.5, key, value, segments, cotangent


def with_gradients(kernel, window=None, softcap=None, sinks=False):
    @jax.jit
    def run(query, key, value, segments, cotangent):
        real = (segments > 0)[..., None, None]
        # The last sink would overflow a plain exponential.
        extra = [np.float32([*np.linspace(-2, 3, query.shape[2] - 1), 100])] * sinks
        out, pull = jax.vjp(
            lambda *all: kernel(*all[:3], segments, window, softcap, *all[3:]) * real,
            query,
            key,
            value,
            *extra,
        )
        return out, *pull(cotangent)

    return run


def assert_all_close(got, expected, tolerance=2e-5):
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("softcap", "sinks"), [(None, None), (1.5, np.arange(6.0) - 2)])
def test_reference_is_a_softmax_over_the_window_of_its_own_document(softcap, sinks):
    query, key, value, segments, _ = inputs(0)
    out = np.asarray(
        jax.jit(reference_attention, static_argnums=(4, 5))(query, key, value, segments, 5, softcap, sinks)
    )
    for row, index, head in np.ndindex(query.shape[:3]):
        seen = [at for at in range(max(0, index - 4), index + 1) if segments[row, at] == segments[row, index]]
        scores = key[row, seen, head // 3] @ query[row, index, head]
        weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
        expected = (
            weights
            @ value[row, seen, head // 3]
            / (weights.sum() + (0 if sinks is None else np.exp(sinks[head])))
        )
        np.testing.assert_allclose(out[row, index, head], expected, atol=1e-5)


@pytest.mark.parametrize(("window", "softcap", "block"), [(None, None, 16), (7, 1.5, 12), (None, None, 128)])
def test_blockwise_matches_the_reference(window, softcap, block):
    fast = with_gradients(partial(blockwise_attention, block=block), window, softcap)
    plain = with_gradients(reference_attention, window, softcap)
    for seed in range(20):
        assert_all_close(fast(*inputs(seed)), plain(*inputs(seed)))


def assert_takes_sinks_and_other_value_sizes(kernel, window, **sizes):
    case = inputs(0, heads=4, **sizes)
    fast, plain = (with_gradients(each, window, sinks=True) for each in (kernel, reference_attention))
    assert_all_close(fast(*case), plain(*case), tolerance=1e-4)


def test_blockwise_takes_sinks_and_other_value_sizes():
    assert_takes_sinks_and_other_value_sizes(partial(blockwise_attention, block=12), 7, value_size=5)


def test_blockwise_memory_is_linear_in_length():
    def scratch(length):
        compiled = with_gradients(blockwise_attention).lower(*inputs(0, rows=1, length=length)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 4.5 * scratch(2048)


@pytest.mark.parametrize(
    ("sizes", "heads", "kv_heads"),
    [({"fsdp": 2, "sp": 2, "tp": 2}, 8, 2), ({"sp": 4}, 9, 3), ({"sp": 2}, 4, 4)],
    ids=["repeated keys", "padded heads", "whole groups"],
)
def test_sharded_attention_matches_one_device(sizes, heads, kv_heads):
    case = inputs(1, heads=heads, kv_heads=kv_heads)
    sharded = with_gradients(partial(attend, blockwise_attention, mesh_of(**sizes)), 11, 1.5, sinks=True)
    assert_all_close(sharded(*case), with_gradients(reference_attention, 11, 1.5, sinks=True)(*case))
