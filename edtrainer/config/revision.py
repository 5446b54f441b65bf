"""Revisions of what comes from the Hub. Each becomes part of its id, as in `owner/name@revision`."""

from typing import Any

from pydantic import model_validator

from edtrainer.config.base import Options, option
from edtrainer.io.hub import is_hub_id, split_revision


def with_revision(values: Any, name: str, revision_name: str) -> Any:
    """Move the option `revision_name` into the Hub id that the option `name` holds."""
    if not isinstance(values, dict) or (revision := values.get(revision_name)) is None:
        return values
    if not isinstance(revision, str) or revision.split() != [revision]:
        raise ValueError(f"{revision_name} is {revision!r:.80}. Give a branch, a tag or a commit, in quotes.")
    if not (isinstance(target := values.get(name), str) and is_hub_id(target)):
        raise ValueError(
            f"{revision_name} is for a Hub id, and {name} ({target!s:.200}) is not one. Leave it out, or put "
            "it after the id that it is for: owner/name@revision."
        )
    return values | {name: f"{split_revision(target)[0]}@{revision}", revision_name: None}


class ModelRevision(Options):
    revision: str | None = option(None, "The branch, tag or commit of a Hub model; or write owner/name@v2.")

    @model_validator(mode="before")
    @classmethod
    def _pin_model(cls, values: Any) -> Any:
        return with_revision(values, "model", "revision")
