"""Time greedy generation beside transformers' `generate`, on the same prompts and weights, in float32.

    python benchmarks/generate.py [--prompts 1 32] [--tokens 64]

Answers end where the model ends them, so their lengths are uneven. Reading the prompts is counted; loading
and compiling are not. It needs torch. On a busy machine, go by CPU time.
"""

import argparse
import itertools
import time
from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import edtrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTRIES = ("France", "Japan", "Brazil", "Kenya", "Canada", "India", "Norway", "Peru")
QUESTIONS = (
    "What is the capital of {}?",
    "Describe the food of {}.",
    "Name one river in {}.",
    "Is {} an island? Answer yes or no.",
)
PROMPTS = [question.format(country) for country, question in itertools.product(COUNTRIES, QUESTIONS)]


def timed(run: Callable[[list[str]], list[list[int]]], prompts: list[str]) -> tuple[list, np.ndarray]:
    """The answers, and how many of their tokens came in each second of wall time and of CPU time."""
    start = np.array([time.perf_counter(), time.process_time()])
    answers = run(prompts)
    return answers, sum(map(len, answers)) / ([time.perf_counter(), time.process_time()] - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    model = edtrainer.load_model(arguments.model, batch_size=max(arguments.prompts))
    peer = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")

    def ours(prompts: list[str]) -> list[list[int]]:
        result = model.generate(prompts, max_new_tokens=arguments.tokens, temperature=0)
        return [answer.tokens for answer in result.completions]

    def theirs(prompts: list[str], tokens: int = arguments.tokens) -> list[list[int]]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        made = peer.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        rows, end = made[:, inputs["input_ids"].shape[1] :].tolist(), tokenizer.eos_token_id
        return [row[: row.index(end) + 1] if end in row else row for row in rows]

    for count in arguments.prompts:
        prompts = list(itertools.islice(itertools.cycle(PROMPTS), count))
        ours(prompts), theirs(prompts, 2)
        (made, speed), (expected, peers) = timed(ours, prompts), timed(theirs, prompts)
        same, lengths = sum(map(list.__eq__, made, expected)), sorted(map(len, made))
        print(f"{count} prompts, {same} the same; answers of {lengths} tokens")
        for clock, own, other in zip(("wall", "CPU"), speed, peers, strict=True):
            print(f"  tokens per {clock} second: {own:.1f}; transformers {other:.1f}; {own / other:.2f} x")


if __name__ == "__main__":
    main()
