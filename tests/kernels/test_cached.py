"""Attention over a KV cache. The Triton kernel is interpreted."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from edtrainer.kernels.cached import blockwise_cached
from edtrainer.kernels.cached_triton import triton_cached
from edtrainer.kernels.trial import AttentionCase, cached_error

interpreted = partial(triton_cached, interpret=True)


@pytest.mark.parametrize("kernel", [blockwise_cached, interpreted], ids=["blockwise", "triton"])
@pytest.mark.parametrize(
    ("group", "head_dim", "dtype", "softcap", "tolerance"),
    [(3, 24, "float32", 2.0, 1e-5), (4, 128, "bfloat16", None, 5e-3), (2, 272, "float32", None, 1e-5)],
)
def test_a_step_matches_a_softmax_over_the_visible_slots(kernel, group, head_dim, dtype, softcap, tolerance):
    assert cached_error(kernel, AttentionCase(0, group, head_dim, dtype, softcap=softcap)) < tolerance


def test_the_kernel_matches_the_loop_wherever_the_ring_stands():
    random = np.random.default_rng(0)
    keys, values = jnp.float32(random.normal(size=(2, 3, 2, 1, 64, 16)))
    query = jnp.float32(random.normal(size=(2, 1, 5, 7, 16)))
    fast, plain = (jax.jit(partial(each, softcap=None, size=16)) for each in (interpreted, blockwise_cached))
    for slot in range(0, 140, 3):
        first = np.maximum(slot + np.arange(7) - random.integers(0, 58, (2, 1)), 0).astype(np.int32)
        arguments = query, keys, values, slot % 3, slot, first
        for got, expected in zip(fast(*arguments), plain(*arguments), strict=True):
            np.testing.assert_allclose(got, expected, atol=2e-5)
