"""`edtrainer export`."""

from typing import Any

from edtrainer.cli.output import show
from edtrainer.config.training import ExportOptions

SUMMARY = "Write a checkpoint or a model as a Hugging Face folder."
OPTIONS = ExportOptions


def run(config: str | None, given: dict[str, Any], as_json: bool) -> None:
    from edtrainer.jobs.export import export

    result = export(config, **given)
    show(result, as_json, "\n".join(f"model: {place}" for place in (result.model, result.url) if place))
