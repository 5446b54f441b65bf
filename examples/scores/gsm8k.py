"""A score of your own: `--scores examples/scores/gsm8k.py:answer_format`. TRL takes it as a reward too."""

import re


def answer_format(prompts, completions, **columns):
    """The answer ends as GSM8K's own do, with `#### ` and a number."""
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    return [float(bool(re.search(r"#### -?[\d,.]+\s*$", text))) for text in texts]
