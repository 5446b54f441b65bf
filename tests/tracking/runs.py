"""Drive a RunTracker as the loop does, with made-up steps."""

import contextlib
import json

from edtrainer.config.tracking import TrackedOptions
from edtrainer.io.errors import Interrupted
from edtrainer.tracking.run import RunTracker


def train_record(step, **fields):
    made_up = {"loss": 1 / step, "lr": 0.01, "grad_norm": 2.0, "tokens": 100, "tokens_per_s": 200.0}
    return {"kind": "train", "step": step, **made_up, "step_time_s": 0.5, "data_wait_s": 0.0} | fields


def tracker(folder, resumed_step=0, last_step=10, tracking=None, profile=None, **arguments):
    options = TrackedOptions(tracking=tracking or {}, profile=profile or {})
    return RunTracker(folder, options, resumed_step=resumed_step, last_step=last_step, **arguments)


def take_steps(tracked, first, last, **fields):
    for step in range(first, last + 1):
        tracked.before_step(step)
        tracked.write(train_record(step, **fields))


def run_twice(folder, **tracking):
    """Saved at step 4 and stopped at step 7; then resumed, with other losses, to step 10."""
    with contextlib.suppress(Interrupted), tracker(folder, tracking=tracking) as tracked:
        tracked.write({"kind": "baseline", "step": 0, "loss": 5.0})
        tracked.write({"kind": "sample", "step": 0, "prompt": "Hi", "text": "![a](b)"})
        take_steps(tracked, 1, 4)
        tracked.write({"kind": "eval", "step": 4, "loss": 4.0})
        tracked.sync()
        take_steps(tracked, 5, 6)
        tracked.write({"kind": "saved", "step": 4})
        tracked.write({"kind": "eval", "step": 6, "loss": 6.0})
        take_steps(tracked, 7, 7)
        raise Interrupted("Stopped.")
    with tracker(folder, resumed_step=4, tracking=tracking) as tracked:
        assert (tracked.latest["train"]["step"], tracked.latest["eval"]["loss"]) == (4, 4.0)
        take_steps(tracked, 5, 10, loss=0.5, expert_load=[1.0, 2.0])


def lines(folder, kind, name="metrics.jsonl"):
    return [
        line for line in map(json.loads, (folder / name).read_text().splitlines()) if line["kind"] == kind
    ]


def write_log(folder, records):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder
