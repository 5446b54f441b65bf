"""Time steps of GRPO whose episodes make three calls: beside TRL, and with tools that are slow.

    python -m benchmarks.agents.speed trl FOLDER [--prompts 2] [--steps 2] [--tiny]
    python -m benchmarks.agents.speed waits FOLDER [--prompts 8] [--steps 2] [--tiny]
    python -m benchmarks.agents.speed rounds FOLDER    # As waits, with --wait-for-tools

A short SFT first teaches SmolLM2-135M-Instruct the calls. FOLDER keeps that model for the next time. `--tiny`
takes a model of 2 layers instead, whose sampling is too quick to hide any wait.

Each run is a process of its own, in float32, and is measured from inside the reward function, which both
trainers call once a step. The first step, in which edtrainer compiles, is left out. It needs torch and trl.

TRL runs with no gradient checkpointing, which is its faster setting and takes more memory, on 4 episodes at a
time. The ratios hold only if both lines show about 3 calls, and as many tokens.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import psutil

from benchmarks.agents.shop import chat, make_price, tasks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, NEW_TOKENS, CALLS, RATE = 8, 192, 3, 1e-6
TINY = {"num_hidden_layers": 2, "hidden_size": 72, "intermediate_size": 128, "head_dim": 8}


def write_rows(path: Path, rows: list[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def teach(folder: Path, is_tiny: bool) -> None:
    """Under Qwen3's template, whose calls both trainers can parse."""
    from huggingface_hub import hf_hub_download
    from transformers.utils import get_json_schema

    import edtrainer

    draws = random.Random(1)
    rows = [{"messages": chat(draws), "tools": [get_json_schema(make_price())]} for _ in range(200)]
    options = {"model": MODEL, "steps": 20, "optimizer": {"lr": 3e-4}}
    if is_tiny:
        config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
        (folder / "config.json").write_text(json.dumps(config | TINY))
        options = {
            "model": folder,
            "tokenizer": MODEL,
            "init": "random",
            "steps": 150,
            "optimizer": {"lr": 1e-2},
        }
    edtrainer.train(
        data=write_rows(folder / "chats.jsonl", rows),
        chat_template=str(distribution("trl").locate_file("trl/chat_templates/qwen3_instruct_2507.jinja")),
        add_tokens="none",
        seq_len=768,
        batch_size=1,
        out=folder / "sft",
        **options,
    )


def edtrainer_run(
    model: Path, reward: Callable, prompts: int, out: Path, longest_wait_s: float = 0, waits: bool = False
) -> None:
    import edtrainer

    edtrainer.train(
        model=model,
        data=write_rows(out / "tasks.jsonl", tasks(200)),
        tools=f"benchmarks.agents.shop:make_price({longest_wait_s})",
        wait_for_tools=waits,
        rewards=reward,
        dtype="float32",
        rl={"prompts": prompts, "group_size": GROUP_SIZE, "max_new_tokens": NEW_TOKENS, "max_turns": CALLS},
        optimizer={"lr": RATE, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0, "b2": 0.999},
        out=out / "run",
    )


def trl_run(model: Path, reward: Callable, prompts: int, out: Path) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        out,
        per_device_train_batch_size=GROUP_SIZE // 2,
        gradient_accumulation_steps=2 * prompts,
        num_generations=GROUP_SIZE,
        max_completion_length=NEW_TOKENS,
        max_tool_calling_iterations=CALLS,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        report_to="none",
    )
    GRPOTrainer(str(model), reward, config, Dataset.from_list(tasks(200)), tools=[make_price()]).train()


RUNS = {
    "edtrainer": edtrainer_run,
    "trl": trl_run,
    "slow tools": lambda *arguments: edtrainer_run(*arguments, longest_wait_s=1),
    "slow tools in rounds": lambda *arguments: edtrainer_run(*arguments, longest_wait_s=1, waits=True),
}
COMPARED = {
    "trl": ("edtrainer", "trl"),
    "waits": ("slow tools", "edtrainer"),
    "rounds": ("slow tools in rounds", "edtrainer"),
}


def contend(name: str, given: argparse.Namespace, out: Path) -> None:
    """Print a line for each step's episodes, and end the process once enough steps are behind them."""
    left = iter(range(given.steps + 1, -1, -1))

    def reward(completions: list, completion_ids: list, **columns: object) -> list[float]:
        children = psutil.Process().children(recursive=True)
        cpu_s = time.process_time() + sum(sum(each.cpu_times()[:2]) for each in children)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak += sum(each.memory_full_info().pss for each in children)
        calls = np.mean([sum(turn["role"] == "tool" for turn in turns) for turns in completions])
        tokens = np.mean(list(map(len, completion_ids)))
        print("step", time.perf_counter(), cpu_s, calls, tokens, peak / 2**30, flush=True)
        if not next(left):
            os._exit(0)
        # No advantage is 0, so that edtrainer leaves no episode out of its update.
        return [float(at % 2) for at in range(len(completions))]

    RUNS[name](given.folder / "sft/model", reward, given.prompts, out)


def in_a_child(*flags: str) -> str:
    """A child's `ru_maxrss` starts at its parent's peak, so this process must do no work itself."""
    command = [sys.executable, "-m", "benchmarks.agents.speed", *sys.argv[1:], *flags]
    return subprocess.check_output(command, text=True)


def measure(name: str, given: argparse.Namespace) -> np.ndarray:
    """Return a step's seconds and CPU seconds, and the peak memory."""
    with tempfile.TemporaryDirectory() as out:
        printed = in_a_child("--inside", name, out)
    lines = [line.split()[1:] for line in printed.splitlines() if line.startswith("step ")]
    wall, cpu, calls, tokens, peak_gib = np.array(lines[1:], float).T
    step_s, cpu_s = np.diff(wall).mean(), np.diff(cpu).mean()
    print(
        f"{name}: {step_s:.1f} s and {cpu_s:.1f} CPU s for a step of {given.prompts * GROUP_SIZE} episodes, "
        f"each of {calls[1:].mean():.2f} calls and {tokens[1:].mean():.0f} tokens; {peak_gib.max():.2f} GiB",
        flush=True,
    )
    return np.array([step_s, cpu_s, peak_gib.max()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARED)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompts", type=int)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--teach", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    given.prompts = given.prompts or (2 if given.comparison == "trl" else 8)
    given.folder /= "tiny" if given.tiny else "smollm2"
    if given.inside:
        return contend(given.inside[0], given, Path(given.inside[1]))
    if given.teach:
        return teach(given.folder, given.tiny)
    if not (given.folder / "sft/model").exists():
        given.folder.mkdir(parents=True, exist_ok=True)
        in_a_child("--teach")
    first, second = (measure(name, given) for name in COMPARED[given.comparison])
    if given.comparison != "trl":
        print(f"Slow tools make a step {first[0] - second[0]:.1f} s longer.")
    else:
        speed, by_cpu, memory = second / first
        print(
            f"{speed:.2f} times TRL's episodes a second ({by_cpu:.2f} by CPU time), "
            f"in {1 / memory:.2f} of its memory."
        )


if __name__ == "__main__":
    main()
