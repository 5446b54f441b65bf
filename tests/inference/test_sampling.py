import numpy as np
import pytest

from edtrainer.inference.sampler import random_keys
from edtrainer.inference.sampling import NOT_FINITE, Sampling, filtered, pick
from tests.helpers import mesh_of

RANDOM = np.random.default_rng(0)
LOGITS = (RANDOM.normal(size=(64, 200)) * RANDOM.uniform(0.1, 6, (64, 1))).astype(np.float32)
SEEN = RANDOM.random(LOGITS.shape) < 0.2
CASES = [
    Sampling(1.0, 0.7, 5),
    Sampling(1.0, 1.5, 0, 0.8),
    Sampling(1.3, 0.9, 40, 0.5),
    Sampling(1, 1, 999, 1e-9),
]


def chances(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(-1, keepdims=True)


def plain_chances(sampling, logits, seen):
    logits = (
        logits * sampling.repetition_penalty ** np.where(seen, -np.sign(logits), 0) / sampling.temperature
    )
    best = np.argsort(-logits)[: sampling.top_k or None]
    best = best[: 1 + np.searchsorted(np.cumsum(chances(logits[best])), sampling.top_p)]
    return np.bincount(best, chances(logits[best]), len(logits))


@pytest.mark.parametrize("sampling", CASES)
def test_filters_equal_a_plain_sort(sampling):
    expected = np.array([plain_chances(sampling, *row) for row in zip(LOGITS, SEEN, strict=True)])
    got = np.asarray(filtered(sampling, LOGITS, SEEN))
    np.testing.assert_array_equal(np.isfinite(got), expected > 0)
    np.testing.assert_allclose(chances(got), expected, atol=1e-5)


@pytest.mark.reference
def test_filters_equal_those_of_transformers():
    import torch
    from transformers.generation import logits_process as theirs

    sampling, history = CASES[2], RANDOM.integers(0, 200, (64, 30))
    steps = [
        theirs.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        theirs.TemperatureLogitsWarper(sampling.temperature),
        theirs.TopKLogitsWarper(sampling.top_k),
        theirs.TopPLogitsWarper(sampling.top_p),
    ]
    expected = theirs.LogitsProcessorList(steps)(torch.tensor(history), torch.tensor(LOGITS)).numpy()
    got = np.asarray(filtered(sampling, LOGITS, (history[..., None] == np.arange(200)).any(1)))
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(expected))
    np.testing.assert_allclose(chances(got), chances(expected), atol=1e-5)


def test_draws_follow_the_chances_and_pass_over_ids_that_the_tokenizer_lacks():
    sampling, rows = Sampling(temperature=2.0, top_k=3), 4000
    logits = np.tile(np.log(np.array([1, 36, 0.5, 9, 1e6], np.float32)), (rows, 1))
    logits[0, 2] = np.nan
    keys = random_keys(0, [[7]] * rows)
    draws = [pick(sampling, mesh_of(), 4, logits, None, keys, np.full(rows, n))[0] for n in (0, 1)]
    first, second = (np.asarray(each.tokens) for each in draws)
    assert first[0] == NOT_FINITE
    np.testing.assert_allclose(np.bincount(first[1:]) / rows, [0.1, 0.6, 0, 0.3], atol=0.025)
    assert np.mean(first == second) == pytest.approx(0.1**2 + 0.6**2 + 0.3**2, abs=0.03)


def test_draws_across_blocks_of_ids_follow_the_chances_and_report_them():
    ids, odds, rows = [3, 255, 256, 699], np.array([0.1, 0.2, 0.3, 0.4]), 4000
    logits = np.full((rows, 700), -99, np.float32)
    logits[:, ids] = np.log(odds) + 7
    keys, counts = random_keys(0, [[7]] * rows), np.zeros(rows, int)
    tokens, log_probs, entropies = pick(
        Sampling(temperature=1, by_block=True), mesh_of(), 700, logits, None, keys, counts
    )[0]
    np.testing.assert_allclose(np.bincount(tokens)[ids] / rows, odds, atol=0.025)
    np.testing.assert_allclose(log_probs, logits[0, tokens] - 7, atol=1e-5)
    np.testing.assert_allclose(entropies, -odds @ np.log(odds), atol=1e-5)
