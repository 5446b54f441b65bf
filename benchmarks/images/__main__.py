"""Time training on images beside TRL, and the preparation of more and more images, on this machine's CPU.

    python -m benchmarks.images --trl PYTHON [--receipts 96] [--images 1000]

The job is that of docs/guides/receipts.md, for three epochs. PYTHON has TRL and PEFT. Each contender is a new
process with empty caches, timed from its launch to its exit. So ours includes compiling and the tower's pass.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.jobs.timing import Measurement, measure
from examples.receipts import make_receipts

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EPOCHS, RANK, TILE = 3, 16, 512
_EDTRAINER = sys.executable, "-m", "edtrainer"


def compare_training(model: str, receipts: int, side: int, trl: str, work: Path) -> None:
    data = make_receipts.write(work, "train", receipts)
    job = "--model", model, "--data", data, "--epochs", EPOCHS, "--lora.rank", RANK
    size = "--images.max-pixels", side * side
    ours = measure([*_EDTRAINER, "train", *job, *size, "--out", work / "ours/out"], work / "ours")
    print("| | Seconds | CPU seconds | Examples a second | GiB |\n|---|---|---|---|---|")
    _show("edtrainer", ours, EPOCHS * receipts)
    # TRL gets as many steps as our defaults took.
    batch_size = round(EPOCHS * receipts / len(ours.tokens))
    own = "--side", side, "--batch-size", batch_size, "--out", work / "trl/out"
    theirs = measure([trl, Path(__file__).with_name("trl_job.py"), *job, *own], work / "trl")
    _show("TRL", theirs, EPOCHS * receipts)
    lines = map(json.loads, (work / "ours/out/metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if line["kind"] == "train"]
    waited, whole = (sum(step[name] for step in steps) for name in ("data_wait_s", "step_time_s"))
    print(f"\nThe device waited for data {waited:.2f} s of {whole:.0f} s in steps: {waited / whole:.2%}.\n")


def _show(name: str, run: Measurement, examples: int) -> None:
    figures = (
        f"{run.seconds:.0f} | {run.cpu_seconds:.0f} | {examples / run.seconds:.2f} | {run.memory_gib:.1f}"
    )
    print(f"| {name} | {figures} |", flush=True)


def compare_preparation(model: str, images: int, work: Path) -> None:
    """The first line, of one image, is the cost of starting."""
    row = json.loads(make_receipts.write(work, "one", 1).read_text())
    receipt = (work / row["image"]).read_bytes()
    print("| Images | Seconds | CPU seconds | GiB |\n|---|---|---|---|")
    for count in 1, images, 10 * images:
        (folder := work / str(count)).mkdir()
        with (folder / "rows.jsonl").open("w") as rows:
            for number in range(count):
                # Bytes after a JPEG's end make it another file, which is read and stored anew.
                (folder / f"{number}.jpg").write_bytes(receipt + str(number).encode())
                print(json.dumps(row | {"image": f"{number}.jpg"}), file=rows)
        run = measure([*_EDTRAINER, "data", "--model", model, "--data", folder / "rows.jsonl"], folder)
        print(f"| {count:,} | {run.seconds:.1f} | {run.cpu_seconds:.1f} | {run.memory_gib:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trl", help="A Python with TRL and PEFT. Without it, only preparation is timed.")
    parser.add_argument("--receipts", type=int, default=96)
    parser.add_argument("--side", type=int, default=TILE, help="Of what the model sees; its own is 2048.")
    parser.add_argument("--images", type=int, default=1000, help="To prepare, and then ten times as many.")
    arguments = parser.parse_args()
    model = snapshot_download(
        MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"
    )
    with tempfile.TemporaryDirectory() as work:
        if arguments.trl:
            compare_training(model, arguments.receipts, arguments.side, arguments.trl, Path(work))
        if arguments.images:
            compare_preparation(model, arguments.images, Path(work))


if __name__ == "__main__":
    main()
