"""A task for GRPO that a function can verify. Run this file to write its prompts to sums.jsonl."""

import json
import re

ROWS = [
    {
        "prompt": [
            {"role": "system", "content": "You add numbers."},
            {"role": "user", "content": f"What is {a} plus {b}?"},
        ],
        "total": a + b,
    }
    for a in range(1, 21)
    for b in range(1, 21)
]


def correct(completions, total, **columns):
    """1 if the answer's last number is the sum."""
    numbers = [re.findall(r"\d+", turns[-1]["content"]) for turns in completions]
    return [float(found[-1:] == [str(wanted)]) for found, wanted in zip(numbers, total, strict=True)]


if __name__ == "__main__":
    with open("sums.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in ROWS)
