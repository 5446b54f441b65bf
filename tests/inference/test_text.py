"""The text that goes in and comes out, and the settings: no model runs here."""

import dataclasses
import datetime
import json
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from edtrainer.cli.generate import Stream
from edtrainer.config.commands.generate import DecodingOptions, GenerateOptions
from edtrainer.data.text.prompts import Prompt, PromptEncoder
from edtrainer.data.text.requests import text_request
from edtrainer.data.text.tokenizer import load_tokenizer
from edtrainer.hf.source import ModelSource
from edtrainer.inference.answer import Answer
from edtrainer.inference.decoding import choose_decoding
from edtrainer.inference.prompt_file import PromptFile
from edtrainer.inference.sampling import Sampling
from edtrainer.io.errors import UserError
from tests.helpers import write_config, write_rows

BYTES = load_tokenizer("bytes")


def sentencepiece():
    """As Llama 2's: bytes for what it lacks, and the first space of a text is dropped."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a"]
    backend = Tokenizer(
        models.BPE(dict(zip(names, range(260), strict=True)), [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return dataclasses.replace(BYTES, definition=backend.to_str())


@pytest.mark.parametrize("tokenizer", [BYTES, sentencepiece()], ids=["bytes", "sentencepiece"])
def test_a_growing_answer_is_always_the_start_of_its_final_text(tokenizer):
    random, prompt, stops = np.random.default_rng(0), "a€", ["ab ", "é🙂"]
    for _ in range(200):
        text = "".join(random.choice(list("ab é🙂"), random.integers(1, 20)))
        expected = text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
        tokens, known = tokenizer.encode(prompt + text), len(tokenizer.encode(prompt))
        answer = Answer(tokenizer, tokens[:known], len(tokens) - known, [], stops)
        for token in tokens[known:]:
            answer.add(token)
            assert expected.startswith(answer.text)
        assert (answer.text, answer.finish) == (expected, "length" if expected == text else "stop")


def test_answers_stream_in_order_with_no_control_code_or_broken_character(capsys):
    rows = [b"a\x1b[2J\xe2\x82\xac\xff\r\xe2\x82", [*b"hi", 257, *b"unwanted!"][:12]]
    prompts = [Prompt("", text_request(text), [0]) for text in ("one\x07", "two\nlines")]
    answers, stream, printed = [Answer(BYTES, [0], 12, [257], []) for _ in rows], Stream(), []
    replies = [
        SimpleNamespace(prompt=prompt, answer=answer, probabilities=None)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    for tokens in zip(*rows, strict=True):
        for answer, token in zip(answers, tokens, strict=True):
            answer.add(token)
        stream(2, replies)
        printed.append(capsys.readouterr().out)
    assert printed[0] == "[1/2] one\\x07\na" and printed[5:8] == ["", "", "€"]
    assert "".join(printed[1:]) == "\\x1b[2J€\ufffd\\r\ufffd\n\n[2/2] two lines\nhi\n"
    assert answers[1].tokens == [*b"hi", 257]


def settled(folder, generation, **given):
    (write_config(folder) / "generation_config.json").write_text(json.dumps(generation))
    return choose_decoding(DecodingOptions(**given), ModelSource.open(str(folder)), BYTES, chat=False)


def test_flags_win_over_the_generation_config_and_each_origin_is_told(tmp_path):
    own = {"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.1, "use_cache": True}
    own |= {
        "eos_token_id": [257, 10],
        "stop_strings": "END",
        "num_beams": 1,
        "no_repeat_ngram_size": 3,
        "new_idea": 2,
    }
    decoding = settled(tmp_path, own, top_k=3, stop="###")
    assert decoding.sampling == Sampling(1.1, 0.7, 3, 1.0)
    assert (decoding.stop_ids, decoding.stop_texts) == ({257, 10}, ("END", "###"))
    assert "top_k 3; temperature 0.7, repetition_penalty 1.1 from generation_config" in decoding.description
    assert decoding.warnings == (
        "generation_config.json has no_repeat_ngram_size 3, new_idea 2, which edtrainer does not apply.",
    )
    assert settled(tmp_path, own, temperature=0).sampling == Sampling(1.1)


def test_settings_for_draws_are_used_or_reported(tmp_path):
    greedy = settled(tmp_path, {"temperature": 0.6})
    assert greedy.sampling == Sampling() and "temperature 0.6 but not do_sample" in greedy.warnings[0]
    assert greedy.stop_ids == {257}
    assert settled(tmp_path, {"temperature": 0.6}, top_p=0.9).sampling == Sampling(1.0, 0.6, 0, 0.9)
    assert settled(tmp_path, {}, top_k=4).sampling == Sampling(1.0, 1.0, 4)
    assert "--top-k" in settled(tmp_path, {}, top_k=4, temperature=0).warnings[0]


@pytest.mark.parametrize(
    "own", [{"top_p": 7}, {"temperature": "hot"}, {"stop_strings": [1]}, {"do_sample": 2}]
)
def test_a_bad_generation_config_is_named(tmp_path, own):
    with pytest.raises(UserError, match=f"generation_config.json: {next(iter(own))} is"):
        settled(tmp_path, own)


def prompt_file(path):
    return PromptFile(GenerateOptions(model="any", prompt_file=str(path)))


def encoded(path, tokenizer=BYTES, chat=True, system=None):
    encoder = PromptEncoder(tokenizer, datetime.date.today(), chat=chat, system=system)
    return [tokenizer.decode(prompt.tokens) for prompt in prompt_file(path).prompts(encoder)]


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    (tmp_path / "p.txt").write_bytes("one, 2\r\n\r\n thé \r\n".encode("utf-16"))
    assert encoded(tmp_path / "p.txt", chat=False) == ["one, 2", " thé "]
    assert encoded(tmp_path / "p.txt", dataclasses.replace(BYTES, adds_bos=True), False)[0] == "<|bos|>one, 2"


def test_a_long_text_file_is_read_in_parts_and_loses_no_line(tmp_path):
    lines = [f"{number} " + "word " * 2000 for number in range(60)]
    (tmp_path / "p.txt").write_text("\n\n".join(lines))
    rows = prompt_file(tmp_path / "p.txt").rows(SimpleNamespace(encode_row=lambda *_: None))
    expected = [(f"line {2 * at + 1}", {"prompt": line}) for at, line in enumerate(lines)]
    assert [(row.place.rpartition(", ")[2], row.cells) for row in rows] == expected


def test_rows_go_through_the_template_without_their_answers(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"prompt": "x\ny", "system": "Own."}, {"messages": turns * 2}, "plain"]
    assert encoded(write_rows(tmp_path / "p.jsonl", rows), system="Hi.") == [
        "System:\nOwn.\n\nUser:\nx\ny\n\nAssistant:\n",
        "System:\nHi.\n\nUser:\na\n\nAssistant:\nb<|eos|>\nUser:\na\n\nAssistant:\n",
        "System:\nHi.\n\nUser:\nplain\n\nAssistant:\n",
    ]


def test_what_is_left_out_of_rows_is_told(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    path = write_rows(tmp_path / "p.jsonl", [{"question": "x", "context": "y"}, {"messages": turns}])
    encoder = PromptEncoder(BYTES, datetime.date.today())
    prompt_file(path).prompts(encoder)
    answered, unused = encoder.warnings()
    assert answered.startswith("1 conversations end") and unused.endswith(": context.")


@pytest.mark.parametrize(
    ("row", "chat", "message"),
    [
        ({"ticket": "a"}, True, "line 2: it has no `prompt` .*give one of messages"),
        ({"messages": []}, True, "line 2: it has no turn"),
        ({"prompt": "\ud800"}, False, "line 2: field `prompt` is not valid Unicode"),
        ({"prompt": "[INST] a [/INST]"}, True, "line 2: turn 1 .* is already in a chat template"),
        ({"input_ids": [1, 259]}, True, "line 2: it holds the id 259"),
        ({"prompt": "a", "system": "b"}, False, "need a chat template; leave out --no-chat"),
    ],
)
def test_a_bad_prompt_is_named(tmp_path, row, chat, message):
    with pytest.raises(UserError, match=message):
        encoded(write_rows(tmp_path / "p.jsonl", [{"prompt": "fine"}, row]), chat=chat)


def test_what_the_reader_notes_of_a_prompt_file_is_said(tmp_path):
    (tmp_path / "p.csv").write_bytes("prompt\nA café?\n".encode("cp1252"))
    file = prompt_file(tmp_path / "p.csv")
    assert [prompt.text for prompt in file.prompts(PromptEncoder(BYTES, datetime.date.today()))] == [
        "A café?"
    ]
    assert "read as Windows-1252, which gives 'café?'" in file.warnings()[0]
