"""Time whole jobs from launch to result, beside their peers, on this machine's CPU.

    python -m benchmarks.jobs --data FOLDER [ROW ...]

FOLDER holds `banking_train_300.csv`, `banking_test_200.csv`, `gsm8k_train_2000.jsonl`, `gsm8k_test_200.jsonl`
and `tinyshakespeare.txt`. Each contender is a new process with empty caches. As soon as a row ends, it is
printed and added to WORK/results.jsonl, and the page is written again with the newest result of every row.
A contender that fails costs only its own cells, and exit status 1.
"""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.jobs.contenders import run_contender
from benchmarks.jobs.rows import ALSO_IN_PYTHON, ON_REQUEST, ROWS, Size
from benchmarks.jobs.table import HEAD, WAYS, line, page
from benchmarks.jobs.timing import Failed
from benchmarks.jobs.workspace import DEFAULT_FOLDER, Workspace

# A virtual machine gives freed memory back within seconds. Sooner, the next contender would find it warm.
_PAUSE_S = 6


def time_row(row: str, size: str, arguments: argparse.Namespace) -> dict[str, Any]:
    space = Workspace(arguments.work.absolute(), arguments.data, size == "tiny")
    changes = dict(each.split("=", 1) for each in arguments.changes)
    result = {"row": row, "size": size, "with": changes, "runs": {}, "failures": {}}
    try:
        job = ROWS[row](space, Size(size == "large", arguments.steps))
    except (Failed, OSError) as error:
        print(f"{row}: {error}", file=sys.stderr)
        return result | {"title": "", "score": None, "by_tokens": False, "failures": {"set-up": str(error)}}
    by = arguments.by or [*(WAYS if row in ALSO_IN_PYTHON else WAYS[:1]), "peers"]
    peers = list(job.peers) if "peers" in by else []
    for name in [way for way in WAYS if way in by] + peers:
        time.sleep(0 if space.is_tiny else _PAUSE_S)
        with tempfile.TemporaryDirectory(dir=space.folder) as folder:
            try:
                run = run_contender(name, job, space, Path(folder), changes, arguments.limit)
            except Failed as error:
                print(f"{row}, {name}: {error}", file=sys.stderr)
                result["failures"][name] = str(error)
            else:
                print(f"{row}, {name}: {run.seconds:.1f} s, {run.cpu_seconds:.1f} of CPU", file=sys.stderr)
                result["runs"][name] = asdict(run)
    return result | {"title": job.title, "score": job.score, "by_tokens": job.by_tokens}


def newest_results(results: Path) -> list[dict[str, Any]]:
    """Return the newest result of each row and size, in the order of the rows."""
    saved = map(json.loads, results.read_text().splitlines())
    newest = {(each["row"], each["size"], str(each["with"])): each for each in saved}
    timed = [each for each in newest.values() if each["size"] != "tiny"]
    return sorted(timed, key=lambda each: (list(ROWS).index(each["row"]), each["size"] == "large"))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; default: all but easydel"
    )
    parser.add_argument("--data", type=Path, default=Path(), help="the folder of public data")
    parser.add_argument("--work", type=Path, default=DEFAULT_FOLDER, help="keeps models, peers and results")
    parser.add_argument(
        "--sizes",
        nargs="+",
        choices=["tiny", "small", "large"],
        default=["small"],
        help="tiny only checks that a row runs",
    )
    parser.add_argument(
        "--by",
        nargs="+",
        choices=[*WAYS, "peers"],
        help="default: the command and the peers, and Python for one row of each command",
    )
    parser.add_argument("--steps", type=int, default=3, help="of each training row")
    parser.add_argument("--limit", type=float, default=3600, help="seconds, after which a contender fails")
    parser.add_argument(
        "--with", dest="changes", nargs="+", default=[], metavar="OPTION=VALUE", help="for edtrainer alone"
    )
    parser.add_argument("--page", type=Path, help="the Markdown file to write; default: WORK/jobs.md")
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in ROWS]:
        parser.error(f"{unknown[0]} is not a row. Choose from {', '.join(ROWS)}.")
    return arguments


def main() -> int:
    arguments = parse()
    results = arguments.work / "results.jsonl"
    written = arguments.page or arguments.work / "jobs.md"
    rows = arguments.rows or [row for row in ROWS if row not in ON_REQUEST]
    print(HEAD, flush=True)
    arguments.work.mkdir(parents=True, exist_ok=True)
    has_failed = False
    for size in arguments.sizes:
        for row in rows:
            result = time_row(row, size, arguments)
            with results.open("a") as file:
                file.write(json.dumps(result) + "\n")
            print(line(result), flush=True)
            written.write_text(page(newest_results(results)))
            has_failed |= bool(result["failures"])
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
