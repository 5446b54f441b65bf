"""The options that a selection file carries, so that `train` keeps to the search's limit."""

import json
from collections.abc import Mapping
from typing import Any

from edtrainer.io.errors import UserError
from edtrainer.io.files import to_path

CARRIED = (
    *("seq_len", "batch_size", "micro_batch_size", "remat", "dtype", "attention", "lora.rank", "quantize"),
    *(f"optimizer.{name}" for name in ("name", "lr", "state_dtype")),
    *(f"mesh.{axis}" for axis in ("dp", "fsdp", "tp", "sp", "ep")),
)


def searched_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in the file that `trainable` names, less those that the `given` ones outdate."""
    try:
        options = dict(json.loads(to_path(path := given["trainable"]).read_bytes())["options"])
    except Exception:  # There is no file or it has no options. Reading its selection says what is wrong.
        return {}
    if unknown := [name for name in options if name not in CARRIED]:
        raise UserError(
            f"{path}: it cannot set {unknown[0]!r:.80}. Its options may be: {', '.join(CARRIED)}."
        )
    named = {name for name, value in given.items() if value is not None}
    outdated = [
        "mesh." if any(name.startswith("mesh.") for name in named) else "",
        "optimizer.lr" if given.get("optimizer.name") not in (None, options.get("optimizer.name")) else "",
        "batch_size" if "rewards" in named else "",
    ]
    return {name: value for name, value in options.items() if not name.startswith((*filter(None, outdated),))}
