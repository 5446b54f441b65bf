"""One HTML page about one run or several, with no script and nothing to fetch."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from edtrainer.io.files import is_local, write_text
from edtrainer.tracking import charts
from edtrainer.tracking.charts import Chart, Series, chart
from edtrainer.tracking.history import History
from edtrainer.tracking.metrics_log import LOG_NAME
from edtrainer.tracking.summary import in_bins, summarise


def write_report(logs: Sequence[Path], page: Path) -> None:
    histories = [History(log) for log in logs]
    options = [_options(history.folder) for history in histories]
    runs = [
        {
            "name": name,
            "history": history,
            "summary": summarise(history),
            "tokens": int(np.nansum(history.column("train", "tokens"))),
            "account": dict(_flat(history.description().get("data_account") or {})),
        }
        for name, history in zip(_names(logs), histories, strict=True)
    ]
    names = dict.fromkeys(name for values in options for name in values)
    rows = {name: [values.get(name, "-") for values in options] for name in names}
    text = charts.render_page(
        __package__,
        runs=runs,
        charts=[*filter(None, _charts(histories))],
        frame=charts,
        differing={name: row for name, row in rows.items() if len(set(row)) > 1},
        shared={name: row[0] for name, row in rows.items() if len(set(row)) == 1},
    )
    if is_local(page):
        page.parent.mkdir(parents=True, exist_ok=True)
    write_text(page, text)


def _charts(histories: Sequence[History]) -> Iterator[Chart | None]:
    def by_step(name: str, kind: str = "train", label: str = "") -> list[Series]:
        return [
            Series(run, history.column(kind, "step"), history.column(kind, name), label)
            for run, history in enumerate(histories)
        ]

    def by_minute(name: str, label: str = "") -> list[Series]:
        return [
            Series(run, _minutes_run(history), history.column("resources", name) / 2**30, label)
            for run, history in enumerate(histories)
        ]

    yield chart("Loss", "step", by_step("loss", label="train") + by_step("loss", "eval", "eval"), "tight")
    yield chart("Learning rate", "step", by_step("lr"))
    yield chart("Gradient norm", "step", by_step("grad_norm"), "log")
    rates = [Series(run, *_throughput(history)) for run, history in enumerate(histories)]
    yield chart("Tokens per second", "step", rates) or chart(
        "Seconds per step", "step", by_step("step_time_s")
    )
    samples = [sample for history in histories for sample in history.samples.values()]
    is_counted = any(device.source == "live_arrays" for sample in samples for device in sample.devices)
    what = "Live arrays on" if is_counted else "Memory of"
    yield chart(f"{what} host 0's fullest device, GiB", "minute", by_minute("device_bytes"))
    processes = by_minute("trainer_bytes", "trainer") + by_minute("loader_bytes", "loader")
    yield chart("Memory of host 0's processes, GiB", "minute", processes)


def _throughput(history: History) -> tuple[np.ndarray, np.ndarray]:
    """Tokens over seconds in each stretch. A mean of the steps' own rates would favour quick ones."""
    steps, tokens, seconds = (history.column("train", name) for name in ("step", "tokens", "step_time_s"))
    known = np.isfinite(tokens) & (seconds > 1e-9)
    tokens, seconds = (in_bins(steps[known], values[known], charts.BINS) for values in (tokens, seconds))
    return tokens[:, 0], tokens[:, 1] / seconds[:, 1]


def _minutes_run(history: History) -> np.ndarray:
    """The time of each sample, without the gaps between launches."""
    times = history.column("resources", "time")
    spans = [np.clip(times - launch.time, 0, launch.last_time - launch.time) for launch in history.launches]
    return (sum(spans, np.zeros_like(times)) if spans else times - times[:1]) / 60


def _names(logs: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    places = [log.parent if log.name == LOG_NAME else log for log in logs]
    parts = [(place.resolve() if is_local(place) else place).parts for place in places]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(path[-depth:]) for path in parts]
        if len(set(names)) == len(set(parts)):
            break
    return names


def _options(folder: Path) -> dict[str, str]:
    try:
        values = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return dict(_flat(values, keep_unset=True)) if isinstance(values, dict) else {}


def _flat(value: Any, name: str = "", keep_unset: bool = False) -> Iterator[tuple[str, str]]:
    """(dotted name, text) for each value inside."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value, 1))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flat(item, f"{name}.{key}" if name else str(key), keep_unset)
    elif keep_unset or value not in (None, []):
        yield name, value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
