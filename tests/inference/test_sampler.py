"""The sampler's log-probabilities are held to those of one pass with no cache."""

import gc
import weakref
from functools import cache

import jax
import numpy as np
import pytest

from edtrainer.inference import sampler as module
from edtrainer.inference.requests import TokenRequest, random_keys
from edtrainer.inference.sampler import Sampler
from edtrainer.inference.sampling import Sampling
from edtrainer.models.decoder import Decoder
from edtrainer.models.families import read_architecture
from edtrainer.planning.generation import Generation
from tests.helpers import mesh_of, noisy_params
from tests.models.families import FAMILIES

RANDOM = np.random.default_rng(0)
VOCAB, LENGTH, TEMPERATURE = 266, 192, 0.7
WARM = Sampling(temperature=TEMPERATURE)
SIZES = Generation.open_ended(4, LENGTH, kept=2)


def ids(count):
    return RANDOM.integers(2, 250, count).tolist()


# It wraps round a window's ring while it is prefilled.
SYSTEM = ids(133)
PROMPTS = [
    *[ids(3)] * 3,
    *(SYSTEM + ids(count) for count in (1, 30, 0, 16, 17)),
    *[SYSTEM + ids(9)] * 5,
    *map(ids, (1, 140, 33, 16)),
]
LENGTHS = [20, 1, *RANDOM.integers(1, 21, len(PROMPTS) - 2).tolist()]


@pytest.fixture(autouse=True)
def as_for_a_large_model(monkeypatch):
    monkeypatch.setattr(module, "_THRIFTY_FROM", 0)
    monkeypatch.setattr(module, "_WEIGHTS_PER_COMPILE", 0)


@cache
def model(name, **sizes):
    decoder = Decoder(read_architecture(FAMILIES[name], "config.json").config, mesh_of(**sizes))
    return decoder, noisy_params(decoder.config, decoder.mesh)


@cache
def uncached(name):
    decoder, params = model(name)
    whole = jax.jit(lambda params, *inputs: decoder.logits(params, decoder.hidden(params, *inputs)))

    def logits(tokens):
        padded = np.pad([tokens], ((0, 0), (0, LENGTH - len(tokens))))
        return np.asarray(whole(params, padded, np.ones_like(padded), np.arange(LENGTH)[None]))[0]

    return logits


def requests_for(prompts, lengths, samplings=None):
    samplings = samplings or [WARM] * len(prompts)
    return list(map(TokenRequest, prompts, lengths, samplings, random_keys(0, prompts)))


def run(sampler, requests=()):
    """Return the tokens of each step, until the sampler is idle."""
    for request in requests:
        sampler.submit(request)
    return list(iter(sampler.step, []))


def assert_chances_are_the_uncached_ones(name, requests, steps):
    for request in requests:
        made = [token for step in steps for token in step if token.request is request]
        logits = uncached(name)([*request.prompt, *request.tokens])[len(request.prompt) - 1 :][: len(made)]
        raw, warm = (np.asarray(jax.nn.log_softmax(each)) for each in (logits, logits / TEMPERATURE))
        chosen = range(len(made)), request.tokens
        expected = warm[chosen], -(np.exp(warm) * warm).sum(-1), raw[chosen]
        got = [(token.log_prob, token.entropy, token.model_log_prob) for token in made]
        np.testing.assert_allclose(got, np.transpose(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gemma2", {}),
        ("lfm2", {}),
        pytest.param("qwen3_5_text", {"fsdp": 2, "tp": 2}, marks=pytest.mark.slow),
        pytest.param("nemotron_h", {}, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {}, marks=pytest.mark.slow),
        pytest.param("gemma4_text", {}, marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_cache_survives_refills_shared_starts_and_further_turns(name, sizes):
    sampler = Sampler(*model(name, **sizes), VOCAB, SIZES)
    requests = requests_for(PROMPTS, LENGTHS)
    assert_chances_are_the_uncached_ones(name, requests, run(sampler, requests))
    assert {request.cached_tokens for request in requests[4:13]} == {len(SYSTEM)}

    turns = requests_for([SYSTEM[:50], ids(5)], [9, 9])
    run(sampler, turns)
    for more in (ids(19), []), ([], ids(70)):
        known = [request.length for request in turns]
        for request, tokens in zip(turns, more, strict=True):
            sampler.extend(request, tokens, 6)
        assert_chances_are_the_uncached_ones(name, turns, run(sampler))
        assert [request.cached_tokens for request in turns] == known


def test_an_answer_is_the_same_alone_and_among_others_with_other_settings():
    others = [WARM, Sampling(), Sampling(1.5, 1.2, 20), Sampling(temperature=1, frequency_penalty=1)]
    samplings = [others[at % 4] for at in range(len(PROMPTS))]
    alone, together = (requests_for(PROMPTS, LENGTHS, samplings) for _ in range(2))
    sampler = Sampler(*model("gemma2"), VOCAB, SIZES)
    for request in alone:
        run(sampler, [request])
    steps = run(sampler, together)
    assert [request.tokens for request in together] == [request.tokens for request in alone]
    # A row is refilled at once.
    assert sum(map(len, steps)) == sum(LENGTHS) and len(steps) <= sum(LENGTHS) // 4 + max(LENGTHS)
    # More steps have passed than any ring has slots, and the count of slots has not grown with them.
    assert sampler._rows.slot < LENGTH + np.lcm.reduce(list(sampler._rows.rings.values()))


@pytest.mark.parametrize(("longest", "rows_at_the_end"), [(6, 8), (20, 4)])
def test_a_cpu_shrinks_its_batch_only_if_the_steps_left_repay_the_compiling(
    longest, rows_at_the_end, monkeypatch
):
    sampler = Sampler(*model("gemma2"), VOCAB, Generation.open_ended(8, LENGTH))
    # As long as ten steps of the four rows that it would drop.
    monkeypatch.setattr(module, "_WEIGHTS_PER_COMPILE", 40 * sampler._weight_count)
    requests = requests_for([PROMPTS[0]] * 8, [longest, *[2] * 7])
    assert_chances_are_the_uncached_ones("gemma2", requests, run(sampler, requests))
    assert sampler._rows.count == rows_at_the_end


@pytest.mark.parametrize("kept", [0, 2])
def test_a_paused_request_goes_on_as_if_it_had_not_paused_with_or_without_its_cache(kept):
    sampler = Sampler(*model("gemma2"), VOCAB, SIZES._replace(kept=kept))
    [whole], [paused] = (requests_for([PROMPTS[3]], [12]) for _ in range(2))
    run(sampler, [whole])
    sampler.submit(paused)
    first = [sampler.step()[0].id for _ in range(5)]
    sampler.pause(paused)
    assert paused.finish == "paused" and not len(sampler)
    run(sampler, requests_for([ids(9)], [30]))
    sampler.extend(paused, [], 7)
    run(sampler)
    assert first + paused.tokens == whole.tokens
    assert (paused.cached_tokens == len(paused.prompt)) == bool(kept)


def test_a_cache_that_two_requests_share_is_kept_until_both_have_gone_on():
    sampler = Sampler(*model("gemma2"), VOCAB, SIZES)
    early, late = requests_for([PROMPTS[0]] * 2, [3] * 2, [Sampling()] * 2)
    run(sampler, [early, late])
    for going_on in [early, late], [early]:
        for request in going_on:
            sampler.extend(request, [7], 3)
        run(sampler)
    sampler.extend(late, [8], 3)
    run(sampler)
    assert late.cached_tokens == len(late.prompt) - 1


def test_requests_join_and_leave_at_any_step_and_leave_nothing_behind():
    sampler = Sampler(*model("gemma2"), VOCAB, SIZES._replace(batch_size=8, kept=0))
    random = np.random.default_rng(1)
    requests = requests_for(PROMPTS * 4, [20] * (4 * len(PROMPTS)))
    steps = []
    for number, request in enumerate(requests):
        sampler.submit(request)
        if random.random() < 0.4:
            sampler.cancel(requests[random.integers(max(number - 8, 0), number + 1)])
        steps += [sampler.step() for _ in range(random.choice([0, 0, 1, 3, 25]))]
    steps += run(sampler)
    assert {request.finish for request in requests} == {"length", "cancelled"}
    assert {len(step) for step in steps} >= {1, 8}
    assert_chances_are_the_uncached_ones("gemma2", [each for each in requests if each.tokens], steps)
    references = list(map(weakref.ref, requests))
    del requests, request, steps
    gc.collect()
    assert not any(each() for each in references)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "lfm2"])
def test_requests_are_paused_cancelled_and_extended_at_any_step_with_too_few_caches_to_keep(name):
    sampler = Sampler(*model(name), VOCAB, SIZES)
    random = np.random.default_rng(2)
    requests = requests_for(PROMPTS[2:10], [6] * 8)
    steps = {request: [] for request in requests}
    for request in requests:
        sampler.submit(request)
    for _ in range(150):
        for token in sampler.step():
            steps[token.request].append([token])
        request = requests[random.integers(len(requests))]
        random.choice([sampler.pause, sampler.pause, sampler.cancel])(request)
        if request.tokens:
            assert_chances_are_the_uncached_ones(name, [request], steps[request])
        steps[request] = []
        if request.length > LENGTH - 12:
            request.prompt, request.tokens = request.prompt[:20], []
        sampler.extend(request, random.integers(2, 250, random.integers(3)).tolist(), 6)


def test_logits_that_are_not_finite_end_only_their_own_request():
    decoder, params = model("lfm2")
    # With the head tied to it, an id beyond those that are drawn spoils only the prompts that hold it.
    damaged = params | {"embedding": params["embedding"].at[VOCAB - 1].set(np.nan)}
    prompts = [[*SYSTEM, 0, VOCAB - 1], *PROMPTS[3:]]
    sound, beside = (requests_for(prompts, [9] * len(prompts)) for _ in range(2))
    run(Sampler(decoder, params, VOCAB - 1, SIZES), sound)
    run(Sampler(decoder, damaged, VOCAB - 1, SIZES), beside)
    assert beside[0].finish == "not_finite"
    assert [request.tokens for request in beside[1:]] == [request.tokens for request in sound[1:]]


def test_a_request_that_does_not_fit_is_refused():
    sampler = Sampler(*model("gemma2"), VOCAB, SIZES)
    with pytest.raises(ValueError, match="133 tokens with 60 new ones does not fit"):
        sampler.submit(*requests_for([SYSTEM], [60]))
