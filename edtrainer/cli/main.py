"""The `edtrainer` command: choose a subcommand, and turn its ending into an exit status."""

import argparse
import contextlib
import errno
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from edtrainer import __version__
from edtrainer.cli.flags import Parser, command_parser, parse
from edtrainer.cli.process import (
    fill_closed_streams,
    hide_late_writes,
    outlive_readers,
    redact_tracebacks,
    stop_cleanly,
    tune_process,
)
from edtrainer.io.errors import EdtrainerError, Interrupted
from edtrainer.io.paths import cache_path
from edtrainer.io.terminal import say

# Each is a module of this package that imports no JAX until it runs. It has a SUMMARY, and either OPTIONS
# and run(), or a main() that parses its own arguments. Both may return an exit status.
COMMANDS = (
    *("train", "sweep", "eval", "data", "export", "generate", "chat", "serve", "plan", "search", "run"),
    *("demo", "monitor", "report", "launch", "doctor"),
)
# `train` starts on its tokenizer itself, and does so from Python too.
_OPEN_A_MODEL = ("eval", "export", "generate", "chat", "serve")


def entry() -> int:
    """The command as a process of its own."""
    fill_closed_streams()
    stop_cleanly(sys.argv[1:])
    tune_process(sys.argv[1:])
    outlive_readers(sys.argv[1:])
    hide_late_writes()
    redact_tracebacks()
    return main(sys.argv[1:])


def main(arguments: Sequence[str]) -> int:
    try:
        return _run(list(arguments)) or 0
    except EdtrainerError as error:
        say(str(error) if isinstance(error, Interrupted) else f"error: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        say("Interrupted, with nothing new saved.")
        return 1
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python's last flush must not complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        say(f"error: {error.filename or 'a file'}: {error.strerror}. Make room, and run again.")
        return 1


def _run(arguments: list[str]) -> int | None:
    commands = {name: importlib.import_module(f"edtrainer.cli.{name}") for name in COMMANDS}
    parser = Parser(
        "edtrainer",
        "%(prog)s COMMAND [options]",
        "Train large models on JAX.\n\ncommands:\n"
        + "\n".join(f"  {name:9}{command.SUMMARY}" for name, command in commands.items()),
        "`edtrainer COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"edtrainer {__version__}")
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    name = parser.parse_args(arguments[:1]).command
    command = commands[name]
    if not hasattr(command, "OPTIONS"):
        return command.main(arguments[1:])
    given = parse(command_parser(name, command.SUMMARY, command.OPTIONS), command.OPTIONS, arguments[1:])
    config, as_json = given.pop("config", None), given.pop("json", False)
    with _tokenizer_under_way(given) if name in _OPEN_A_MODEL else contextlib.nullcontext():
        return command.run(config, given, as_json)


def _tokenizer_under_way(given: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Another process reads a new tokenizer while this one imports JAX."""
    from edtrainer.data.text.tokenizer import describing_ahead

    name, cache_dir = given.get("tokenizer") or given.get("model"), given.get("cache_dir", "")
    if not (isinstance(name, str) and isinstance(cache_dir, str)):  # The job says what is wrong.
        return contextlib.nullcontext()
    return describing_ahead(name, cache_path(cache_dir))
