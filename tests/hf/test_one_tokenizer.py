"""Beside a qwen2 config, transformers 5 builds Qwen's tokenizer from anyone's vocabulary."""

import dataclasses
import datetime
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers

import edtrainer
from edtrainer.config.data import DataOptions
from edtrainer.data.records import SourceRow
from edtrainer.data.text.encode import Encoder
from edtrainer.data.text.prompts import PromptEncoder
from edtrainer.data.text.requests import given_prompts
from edtrainer.data.text.tokenizer import load_tokenizer
from edtrainer.hf.source import ModelSource
from edtrainer.io.folders import write_files
from tests.helpers import write_config

RELEASED = Path(__file__).parents[1] / "releases/v1/files"
TEXT, LETTERS = "дом и сад", ["</s>", "▁", *"адимос"]
IDS = [LETTERS.index(letter) for letter in "▁дом▁и▁сад"]


def own_backend():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(LETTERS)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.add_special_tokens(["</s>"])
    return backend


def write_own_tokenizer(folder, **config):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"} | config
    files = {"tokenizer.json": own_backend().to_str(), "tokenizer_config.json": json.dumps(config)}
    write_files(folder, {name: text.encode() for name, text in files.items()})
    return folder


@pytest.mark.slow
def test_the_models_config_chooses_no_other_tokenizer_but_in_a_run_that_trained_on_that(tmp_path):
    options, run = DataOptions(data="x"), shutil.copytree(RELEASED / "full", tmp_path / "run")
    (run / "base/chat_template.jinja").unlink()
    write_own_tokenizer(write_config(run / "base", model_type="qwen2"))
    plain = ModelSource.open(str(shutil.copytree(run / "base", tmp_path / "plain")))
    assert plain.tokenizer(options).encode(TEXT) == IDS
    swapped = load_tokenizer(plain.files, as_transformers=True).encode(TEXT)
    assert swapped != IDS

    # The released run was given --tokenizer. Without, it would have trained on the swapped one.
    assert ModelSource.open(str(run)).tokenizer(options).encode(TEXT) == IDS
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("tokenizer: bytes\n", ""))
    assert ModelSource.open(str(run)).tokenizer(options).encode(TEXT) == swapped


def test_text_that_the_tokenizer_loses_is_refused():
    own = dataclasses.replace(load_tokenizer("bytes"), definition=own_backend().to_str(), eos_id=0)

    def tally(text, tokenizer=own):
        return Encoder(tokenizer, "lm", {}, False, datetime.date.today())(
            [SourceRow("line 1", {"text": text}, 0)]
        ).tally

    with pytest.raises(edtrainer.UserError, match=r"(?s)line 1: .* no token for '!', .*--add-tokens"):
        tally(f"{TEXT}!")
    grown = tokenizers.Tokenizer.from_str(own.definition)
    grown.add_tokens(["!"])
    assert tally(f"{TEXT}!", dataclasses.replace(own, definition=grown.to_str()))["shape/text"] == 1
    assert tally(f"{TEXT}\x04")["note/control characters"] == 1

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "cat": 1, ".": 2}, "<unk>"))
    words.normalizer, words.pre_tokenizer = (
        tokenizers.normalizers.Lowercase(),
        tokenizers.pre_tokenizers.Whitespace(),
    )
    words.add_special_tokens(["<unk>"])
    by_word = dataclasses.replace(own, definition=words.to_str())
    assert [by_word.lost_share(text) for text in ("Cat cat.", "cat dog", "dog")] == [0, 0.5, 1]


def test_a_prompt_that_the_tokenizer_loses_is_counted_or_refused():
    backend = own_backend()
    backend.add_special_tokens(["<|a long marker|>"])
    own = dataclasses.replace(load_tokenizer("bytes"), definition=backend.to_str())
    encoder = PromptEncoder(own, datetime.date.today(), chat=False)
    encoder.encode_rows(given_prompts([TEXT, f"{TEXT}!", "и<|a long marker|>"], "prompt"))
    assert list(encoder.warnings()) == ["1 prompts have characters that the tokenizer has no token for."]
    with pytest.raises(edtrainer.UserError, match="prompt 1: .* no token for 100%"):
        encoder.encode_rows(given_prompts(["a garden"], "prompt"))
    with pytest.raises(edtrainer.UserError, match="no token for 88%"):
        encoder.encode_pair(*given_prompts(["и"], "prompt"), " a garden")


def test_a_lone_sentencepiece_file_names_the_package_that_reads_it(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.model").write_bytes(b"pieces")
    monkeypatch.setattr("subprocess.run", lambda *_, **__: SimpleNamespace(returncode=1, stderr="tiktoken"))
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(edtrainer.UserError, match="pip install sentencepiece"):
        load_tokenizer(str(tmp_path))


def test_a_runs_config_does_not_throw_its_weights_away(tmp_path):
    run = shutil.copytree(RELEASED / "full", tmp_path / "run")
    (run / "config.yaml").write_text(
        (run / "config.yaml").read_text().replace("init: pretrained", "init: random")
    )
    for model in run, run / "checkpoints/3", write_config(run / "model"):
        with pytest.raises(edtrainer.UserError, match="has init: random.*--init pretrained"):
            edtrainer.train(run / "config.yaml", model=model, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
