"""Answer "did it work?" from a run's log: each result before and after, and a verdict in words."""

import math
from dataclasses import dataclass, field

import numpy as np

from edtrainer.tracking.history import History
from edtrainer.tracking.metric_names import direction, is_result
from edtrainer.tracking.metrics_log import Record, number
from edtrainer.tracking.units import figure

# A result with no standard error has changed once it has moved by this share.
_TOLERANCE = 0.01
_LEAST_STEPS = 6
# These follow from others, or say nothing of quality by themselves.
_UNJUDGED = ("chosen_reward", "rejected_reward", "balance")


@dataclass(frozen=True)
class Result:
    name: str
    # Of each evaluation that can be compared with the newest. A value that was not finite is None.
    steps: list[int]
    values: list[float | None]
    best: float | None
    best_step: int | None
    # `better`, `worse` or `no clear change`; empty with nothing to compare.
    change: str
    examples: int | None
    # Half the width of the change's 95% confidence interval, where the result has a standard error.
    margin: float | None

    @property
    def before(self) -> float | None:
        return self.values[0] if len(self.values) > 1 else None

    @property
    def after(self) -> float | None:
        return self.values[-1]

    @property
    def is_loss(self) -> bool:
        return _rank(self.name) == 0

    def describe(self) -> str:
        before, after = (figure(value, ".4g") for value in (self.before, self.after))
        parts = [f"{self.name} {before} -> {after}" if len(self.values) > 1 else f"{self.name} {after}"]
        parts += [self.change] * bool(self.change)
        if self.best is not None and self.best != self.after:
            parts.append(f"best {self.best:.4g} at step {self.best_step:,}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Verdict:
    # better, mixed, worse, overfitting, not learning, diverged or unknown
    kind: str
    headline: str
    reasons: list[str] = field(default_factory=list)


def results_of(history: History) -> list[Result]:
    """Return what the newest evaluation measured, most telling first. A fork goes on from its parent."""
    records = history.evaluations_with_parents()
    if not records:
        return []
    newest = records[-1]
    names = [name for name, value in newest.items() if is_result(name, value)]
    names.sort(key=_rank)
    if any(name != "loss" and _rank(name) == 0 for name in names):
        # Each source has its own. The loss over all of them stays, since early stopping goes by it.
        names = [name for name in names if "/" in name] + ["loss"] * ("loss" in names)
    return [_result(name, records) for name in names]


def judge(history: History, results: list[Result]) -> Verdict:
    compared = [result for result in results if len(result.values) > 1]
    losses = [result for result in results if result.is_loss]
    losses = [result for result in losses if result.name != "loss"] or losses
    if any(result.after is None for result in losses):
        return Verdict("diverged", "Diverged.", ["The held-out loss is not finite. Lower --optimizer.lr."])
    if not compared:
        return _by_training_loss(history, bool(results))
    losses = [result for result in losses if result in compared]
    scores = [result for result in compared if _rank(result.name) in (1, 2)]
    reasons = [_sentence(result) for result in losses]
    if unclear := [
        _subject(result) for result in scores if result.change == "no clear change" and result.examples
    ]:
        reasons.append(f"Any change in {_listed(unclear)} is within chance.")
    reasons += _best_step(history, compared)
    if first := compared[0].steps[0]:
        reasons.append(
            f"The untrained model was not measured on this data, so it is compared with step {first:,}."
        )
    turned = next(filter(_has_turned, losses), None)
    better, worse = (
        [_subject(r) for r in losses + scores if r.change == word and r is not turned]
        for word in ("better", "worse")
    )
    parts = [f"{word} on {_listed(names)}" for word, names in (("better", better), ("worse", worse)) if names]
    if turned:
        assert turned.best_step is not None
        where = f" on {_subject(turned)}" * (len(losses) > 1)
        kind, headline = "overfitting", f"Overfitting{where} from step {turned.best_step:,}"
        if not _training_loss_fell(history, turned.best_step):
            kind, headline = "worse", f"Getting worse{where} since step {turned.best_step:,}"
            reasons.append("The training loss has stopped falling too, so this may not be overfitting.")
        elif turned is not losses[0]:
            reasons.append(f"If the run trains on nothing like {_subject(turned)}, that is forgetting.")
        return Verdict(kind, "; ".join([headline, *parts]) + ".", reasons)
    if not better and not worse:
        check = (
            "the targets with `edtrainer data`" if history.leading == "loss" else "that groups' rewards vary"
        )
        advice = f"Raise --optimizer.lr or --steps, and check {check}."
        return Verdict("not learning", "Not learning.", [*reasons, advice])
    headline = "; ".join(parts)
    kind = "mixed" if better and worse else "better" if better else "worse"
    return Verdict(kind, f"{headline[0].upper()}{headline[1:]}.", reasons)


def _rank(name: str) -> int:
    """0 for a loss, 1 for a score, 2 for a task, 3 for another result, and 4 for one that is not judged."""
    *groups, last = name.split("/")
    if groups[:1] == ["tasks"]:
        return 2
    if groups[-1:] == ["scores"]:
        return 1
    return 0 if last == "loss" else 4 if last in _UNJUDGED else 3


def _result(name: str, records: list[Record]) -> Result:
    newest, key = records[-1], "measures" if _rank(name) in (1, 2) else "data"
    by_step = {
        int(step): record
        for record in records
        if name in record
        and record.get(key) == newest.get(key)
        and (step := _finite(record, "step")) is not None
    } or {0: newest}
    steps, sign = sorted(by_step), direction(name)
    values = [_finite(by_step[step], name) for step in steps]
    group, _, last = name.rpartition("/")
    if (
        last == "accuracy"
        and values[0] == 0
        and _finite(by_step[steps[0]], f"{group}/margin".lstrip("/")) == 0
    ):
        values[0] = 0.5  # A policy ties with its reference on every pair, so chance is what it has to beat.
    known = [(value, step) for value, step in zip(values, steps, strict=True) if value is not None]
    best, best_step = min(
        known if _rank(name) < 4 else [], key=lambda pair: -sign * pair[0], default=(None, None)
    )
    change, margin, before, after = "", None, values[0], values[-1]
    if len(values) > 1 and before is not None and after is not None and _rank(name) < 4:
        errors = [_finite(by_step[step], f"{name}_stderr") for step in (steps[0], steps[-1])]
        least = math.inf if f"{name}_stderr" in newest else _TOLERANCE * abs(before)
        if None not in errors:
            least = margin = 1.96 * math.hypot(*filter(None, errors))
        gain = sign * (after - before)
        change = "better" if gain > least else "worse" if gain < -least else "no clear change"
    examples = _finite(newest, f"{name}_examples")
    return Result(
        name, steps, values, best, best_step, change, None if examples is None else int(examples), margin
    )


def _finite(record: Record, name: str) -> float | None:
    value = number(record, name)
    return value if value is not None and abs(value) < 1e18 else None


def _has_turned(loss: Result) -> bool:
    """Whether it fell and then rose, both by more than the tolerance."""
    if loss.before is None or loss.best is None or loss.after is None:
        return False
    fell, rose = loss.before - loss.best, loss.after - loss.best
    return fell > _TOLERANCE * abs(loss.before) and rose > _TOLERANCE * abs(loss.best)


def _subject(result: Result) -> str:
    if result.is_loss:
        return result.name.rpartition("/")[0] or "held-out data"
    return result.name.replace("scores/", "").removeprefix("tasks/")


def _listed(names: list[str]) -> str:
    names = names if len(names) <= 4 else [*names[:3], f"{len(names) - 3} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _sentence(loss: Result) -> str:
    before, after, subject = loss.before, loss.after, f"The loss on {_subject(loss)}"
    if before is None:
        return f"{subject} was not finite at first, and is {after:.4g}."
    if _has_turned(loss):
        return f"{subject} fell from {before:.4g} to {loss.best:.4g}, and has since risen to {after:.4g}."
    verb = {"better": "fell", "worse": "rose"}.get(loss.change, "hardly moved,")
    return f"{subject} {verb} from {before:.4g} to {after:.4g}."


def _best_step(history: History, results: list[Result]) -> list[str]:
    chosen = history.options().get("checkpoint")
    kept_by = chosen.get("best") if isinstance(chosen, dict) else None
    # The first source is likely the task, and the others what should not get worse.
    name = str(kept_by or next((result.name for result in results if result.is_loss), ""))
    result = next((result for result in results if result.name == name), None)
    if result is None or result.best_step is None:
        return []
    exported = history.description().get("exported_step")
    if result.best_step == 0:
        return [f"By {name}, no step is better than the untrained model."]
    text = f"By {name}, the best step is {result.best_step:,}"
    if type(exported) is not int:
        return [f"{text}."]
    if exported == result.best_step:
        return [f"{text}, which is the one exported."]
    advice = "" if kept_by else f"; --checkpoint.best {name} keeps and exports a run's best"
    return [f"{text}, but step {exported:,} is exported{advice}."]


def _training_loss_fell(history: History, since: int) -> bool:
    steps, losses = _training_losses(history)
    later = losses[steps > since]
    window = max(len(later) // 3, 1)
    earlier = np.concatenate([losses[steps <= since][-window:], later[:1]])
    return len(later) > 0 and bool(np.median(later[-window:]) < np.median(earlier))


def _training_losses(history: History) -> tuple[np.ndarray, np.ndarray]:
    steps, losses = (history.column("train", name) for name in ("step", history.leading))
    return steps[np.isfinite(losses)], losses[np.isfinite(losses)]


def _by_training_loss(history: History, is_evaluated: bool) -> Verdict:
    all_losses, (_, losses) = history.column("train", "loss"), _training_losses(history)
    if len(all_losses) > 1 and not np.isfinite(all_losses[-2:]).any():
        return Verdict("diverged", "Diverged.", ["The training loss is not finite. Lower --optimizer.lr."])
    if len(losses) < _LEAST_STEPS:
        return Verdict("unknown", "Too few steps to tell." if len(all_losses) else "")
    window = max(len(losses) // 10, _LEAST_STEPS // 2)
    first, last = float(losses[:window].mean()), float(losses[-window:].mean())
    noise = float(np.median(np.abs(np.diff(losses)))) * math.sqrt(2 / window)
    figures = f"Over the first {window:,} steps it was {first:.4g}, and over the last {last:.4g}."
    blind = "Without --eval-data, overfitting and forgetting cannot be seen."
    reasons = [figures, "There are not yet two evaluations to compare." if is_evaluated else blind]
    name, sign = history.leading, direction(history.leading)
    if abs(first - last) <= max(2 * noise, _TOLERANCE * abs(first)):
        headline = f"Not learning: the training {name} has not clearly {'risen' if sign > 0 else 'fallen'}."
        return Verdict("not learning", headline, reasons)
    kind = "unknown" if sign * (last - first) > 0 else "worse"
    return Verdict(kind, f"The training {name} {'rose' if last > first else 'fell'}.", reasons)
