"""A run keeps its rows from memory and its system prompt."""

import pandas as pd
import pytest
import transformers

import edtrainer
from edtrainer.config.commands.generate import ModelOptions
from edtrainer.data.text.requests import given_prompts
from edtrainer.inference.opening import OpenedModel
from edtrainer.sharding.hosts import Hosts

pytestmark = pytest.mark.slow


def test_a_run_on_a_frame_resumes_without_it_and_every_form_of_it_has_the_system_prompt(tuning, tmp_path):
    rows = [{"text": f"q{n}", "n": n} for n in range(8)]
    out = tmp_path / "run"
    given = {
        "system": "Be brief.",
        "columns": "prompt=text",
        "answer_template": "[{{ n }}]",
        "lora": {"rank": 2},
    }
    edtrainer.train(
        **tuning | given | {"data": pd.DataFrame(rows), "eval_data": rows[:2], "steps": 1}, out=out
    )
    result = edtrainer.train(out=out, steps=2)
    assert (result.steps, result.eval_loss > 0) == (2, True)

    expected = "System:\nBe brief.\n\nUser:\nq\n\nAssistant:\n"
    for model in (out, out / "checkpoints" / "2", result.adapter, result.model):
        opened = OpenedModel(ModelOptions(model=str(model)), Hosts())
        [prompt] = opened.encoder(chat=True).encode_rows(given_prompts(["q"], "prompt"))
        assert opened.tokenizer.decode(prompt.tokens) == expected
    served = transformers.AutoTokenizer.from_pretrained(result.model)
    turns = [{"role": "user", "content": "q"}]
    assert served.apply_chat_template(turns, add_generation_prompt=True, tokenize=False) == expected
