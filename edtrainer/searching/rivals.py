"""What races beside a language model's subsets: LoRA ranks, quantisation and narrower optimizer state."""

from collections.abc import Iterable

from edtrainer.searching.bench import Bench
from edtrainer.searching.problem import Candidate, Options

_RANKS = (256, 128, 64, 32, 16, 8, 4, 2, 1)
_USUAL_RANK = 16
# Of an estimate, by the last step that was compiled. More might rule out what fits.
_MOST_CORRECTION = 1.1


def find_rivals(bench: Bench) -> tuple[Candidate | None, list[Candidate]]:
    """Return plain LoRA at the highest rank that fits, and the other ways that fit, the likeliest first."""
    narrowest = min(min(unit.shape) for unit in bench.problem.units.values())
    ranks = [rank for rank in _RANKS if rank <= narrowest and bench.problem.takes_lora]
    states: list[Options] = [{}, *({"optimizer.state_dtype": name} for name in bench.problem.state_dtypes)]
    plain = _first_that_fits(bench, ({"lora.rank": rank} for rank in ranks))
    highest = int(plain.options["lora.rank"]) if plain else 0
    rivals = [_first_that_fits(bench, ({"trainable": "all", **state} for state in states))]
    if highest > _USUAL_RANK:
        rivals.append(_first_that_fits(bench, [{"lora.rank": _USUAL_RANK}]))
    if higher := [rank for rank in ranks if rank > highest]:
        rivals.append(_first_that_fits(bench, ({"lora.rank": rank, **states[-1]} for rank in higher)))
    # Quantising costs quality, so it is tried only where ranks are scarce.
    if highest < min(_USUAL_RANK, max(ranks, default=0)):
        usual = [rank for rank in higher if rank <= _USUAL_RANK]
        quantised = ({"lora.rank": rank, "quantize": bits} for rank in usual for bits in ("int8", "nf4"))
        rivals.append(_first_that_fits(bench, quantised))
    return plain, [rival for rival in rivals if rival]


def _first_that_fits(bench: Bench, ways: Iterable[Options]) -> Candidate | None:
    """Only what the planner's estimate leaves possible is compiled, in the faster layout first."""
    correction = 1.0
    for way in ways:
        for options in ({**way, **layout} for layout in bench.problem.layouts):
            estimate = bench.problem.variant(options).estimate()
            if estimate * correction < bench.limit:
                if (peak := bench.variant(options).peak({})) < bench.limit:
                    return Candidate({}, options)
                correction = min(peak / estimate, _MOST_CORRECTION)
    return None
