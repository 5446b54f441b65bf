"""Options that say what is recorded about a run, and where it is sent."""

import re
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from edtrainer.config.base import Options, option
from edtrainer.config.named_files import Named

IN_MEMORY = "<sink in memory>"  # What config.yaml says of a sink that was given as an object.


def _read_sinks(value: Any) -> list[Any] | None:
    if value is None:
        return None
    sinks = list(value) if type(value) in (list, tuple) else [value]
    for sink in sinks:
        is_name = isinstance(sink, str) and (sink == IN_MEMORY or re.fullmatch(r".+:\w+", sink))
        if not (is_name or callable(getattr(sink, "write", None))):
            raise ValueError("Give `module:attribute`, `file.py:attribute`, or an object with write(record)")
    return sinks


def _write_sinks(sinks: list[Any] | None) -> list[str] | None:
    return sinks and [sink if isinstance(sink, str) else IN_MEMORY for sink in sinks]


def _read_steps(value: Any) -> str | None:
    if value is None:
        return None
    found = re.fullmatch(r"\s*([0-9]{1,10})\s*(?:-\s*([0-9]{1,10})\s*)?", str(value))
    if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
        raise ValueError("Give one step, or the first and the last as in 10-12; steps count from 1")
    return f"{int(found[1])}-{int(found[2] or found[1])}"


Sinks = Annotated[list[Any] | None, PlainValidator(_read_sinks), PlainSerializer(_write_sinks), Named.CODE]


class TrackingOptions(Options):
    tensorboard: bool = option(True, "Write TensorBoard events to the run folder.", may_change=True)
    wandb: str | None = option(
        None, "Log to this Weights & Biases `project` or `entity/project`.", min_length=1, may_change=True
    )
    sinks: Sinks = option(
        None, "Your own sinks, each as `module:attribute` or `file.py:attribute`.", may_change=True
    )
    sample_every_s: float = option(
        10.0, "Seconds between samples of memory, CPU and disk.", ge=0.01, le=3600, may_change=True
    )


class ProfileOptions(Options):
    steps: Annotated[str | None, PlainValidator(_read_steps)] = option(
        None, "Record a trace for XProf of one step, or of several as in 10-12.", may_change=True
    )

    @property
    def span(self) -> range:
        first, _, last = (self.steps or "1-0").partition("-")
        return range(int(first), int(last) + 1)


class TrackedOptions(Options):
    tracking: TrackingOptions = TrackingOptions()
    profile: ProfileOptions = ProfileOptions()
