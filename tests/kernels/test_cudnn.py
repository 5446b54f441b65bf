"""What we do around cuDNN. The kernel itself needs a GPU, so a model of its contract takes its place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn.fused_attention_stablehlo import _fix_seqlen_offsets

from edtrainer.kernels import cudnn
from edtrainer.kernels.reference import reference_attention
from tests.kernels.test_attention import assert_all_close, inputs, with_gradients


def by_contract(primitive, operands, window, **_):
    """Attention within the listed documents, from the lengths and offsets alone; NaN everywhere else."""
    query, key, value, _, lengths, _, query_offsets, key_offsets, *rest = operands
    lengths, tokens = lengths.ravel(), jnp.arange(query.shape[0] * query.shape[1])[:, None]

    def documents_of(offsets, heads):
        starts = offsets.ravel()[: len(lengths)] // (heads.shape[2] * heads.shape[3])
        inside = (tokens >= starts) & (tokens < starts + lengths)
        return jnp.where(inside.any(1), inside.argmax(1) + 1, 0).reshape(query.shape[:2])

    documents = documents_of(query_offsets, query)
    written = (documents > 0) & (documents == documents_of(key_offsets, key))
    out, pull = jax.vjp(lambda *qkv: reference_attention(*qkv, documents, window), query, key, value)
    if "fwd" in primitive.name:
        return jnp.where(written[..., None, None], out, jnp.nan), documents
    statistics, given_out, d_out = rest[2:]
    written &= (statistics == documents) & (jnp.abs(given_out - out).max((2, 3)) < 1e-4)
    return tuple(jnp.where(written[..., None, None], each, jnp.nan) for each in pull(d_out))


@pytest.mark.parametrize("window", [None, 5])
def test_any_number_of_documents_gives_the_reference(monkeypatch, window):
    monkeypatch.setattr(cudnn, "_bind", by_contract)
    fast, plain = with_gradients(cudnn.cudnn_attention, window), with_gradients(reference_attention, window)
    for seed in range(30):
        query, key, value, _, cotangent = inputs(seed, rows=3, length=24, value_size=window)
        random = np.random.default_rng(seed)
        # From one document a row to one a token, against 2 places a row, and then some padding.
        segments = 1 + np.cumsum(random.random((3, 24)) < [0, 0.05, 0.2, 1][seed % 4], axis=1)
        segments *= np.arange(24) < random.integers(0, 40, (3, 1))
        case = query, key, value, segments.astype(np.int32), cotangent
        assert_all_close(fast(*case), plain(*case))


def test_lengths_and_offsets_are_laid_out_as_jax_lays_them_out():
    query = jnp.zeros((2, 192, 4, 8))
    documents = np.repeat(np.arange(5), [100, 92, 7, 150, 35]).reshape(2, 192)
    ours = cudnn._operands((query,) * 3, cudnn._round(documents, 0))[4:8]
    lengths = np.int32([[100, 92, -1], [7, 150, 35]])
    offsets = np.int32([[0, 100, -1, -1], [0, 7, 157, -1]])
    theirs = _fix_seqlen_offsets(*map(jnp.asarray, (lengths, lengths, offsets, offsets)), query, query)
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one, other)
