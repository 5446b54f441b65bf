"""`edtrainer data`: see what a run would train on."""

import itertools
import json
import sys
from typing import TYPE_CHECKING, Any

from edtrainer.config.data import PrepareDataOptions

if TYPE_CHECKING:
    from rich.text import Text

    from edtrainer.data.listing import StoredTokens
    from edtrainer.jobs.prepare_data import DataResult

SUMMARY = "Tokenise data, and show where every token goes and which are targets."
OPTIONS = PrepareDataOptions
_BAR_WIDTH = 40
_SAMPLE_TOKENS = 600


def run(config: str | None, given: dict[str, Any], as_json: bool) -> None:
    from rich.console import Console

    from edtrainer.io.terminal import printable, say
    from edtrainer.jobs.prepare_data import prepare_with, read_options

    options = read_options(config, given)
    result = prepare_with(options)
    if as_json:
        say("\n".join(result.describe()))
        for sides in result.stored_examples():
            if "" in sides:
                sys.stdout.writelines(sides[""].json_pieces())
                print()
            else:
                print(json.dumps({side: tokens.listed() for side, tokens in sides.items()}))
        return
    out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    out.print(printable("\n".join([*result.describe(), f"objective: {result.objective}"])))
    for source in result.account["sources"]:
        out.print(printable(f"\nLengths in {source['source']}, in tokens"))
        out.print("\n".join(_histogram(source["lengths"])))
    in_colour = out.color_system is not None and not out.no_color
    for number, sides in enumerate(itertools.islice(result.stored_examples(), options.samples), 1):
        for side, part in sides.items():
            legend = "green" if in_colour else "in [[double brackets]]"
            out.print(f"\nExample {number}{side and ', ' + side} (targets are {legend})", style="bold")
            out.print(_sample(result, part, in_colour))


def _histogram(lengths: dict[str, int]) -> list[str]:
    most = max(lengths.values())
    return [
        f"  {int(limit) // 2 + 1:>9,} to {int(limit):<9,} {count:>11,} {'#' * -(-_BAR_WIDTH * count // most)}"
        for limit, count in lengths.items()
    ]


def _sample(result: "DataResult", tokens: "StoredTokens", in_colour: bool) -> "Text":
    from rich.text import Text

    from edtrainer.io.terminal import printable

    size, half = tokens.size, _SAMPLE_TOKENS // 2
    shown = []
    for start, stop in [(0, size)] if size <= _SAMPLE_TOKENS else [(0, half), (size - half, size)]:
        listed = tokens.listed(start, stop)
        stretch = zip(listed["input_ids"], listed["loss_mask"], strict=True)
        shown.append(Text())
        for is_target, run_of_tokens in itertools.groupby(stretch, key=lambda pair: pair[1]):
            text = printable(result.decode([token for token, _ in run_of_tokens]))
            shown[-1].append(
                f"[[{text}]]" if is_target and not in_colour else text, "green" if is_target else "dim"
            )
    return Text(f"\n... {size - _SAMPLE_TOKENS:,} more tokens ...\n", "italic").join(shown)
