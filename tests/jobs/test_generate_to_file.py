import csv
import errno
import fcntl
import json
import math
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import edtrainer
from edtrainer.cli.main import main
from edtrainer.jobs.generate import answer_file, to_file
from tests.helpers import write_rows, write_weights

pytestmark = pytest.mark.usefixtures("one_device")
TEXTS = ["one, two", '=HYPERLINK("x")', "café\nau lait", "same", "same", "-5", "same"]
DRAWS = {"tokenizer": "bytes", "temperature": 1.0, "max_new_tokens": 6, "batch_size": 2}
ADDED = ["finish", "error", "reasoning", "tool_calls"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("model"), rope_scaling={"type": "dynamic", "factor": 2.0})


@pytest.fixture(scope="module")
def answers(model):
    return [each.content for each in edtrainer.generate(model=model, prompt=TEXTS, **DRAWS).completions]


@pytest.fixture
def table(tmp_path):
    frame = pd.DataFrame({"id": [f"00{at}" for at in range(len(TEXTS))], "Ticket": TEXTS, "answer": "-1.50"})
    frame.to_csv(tmp_path / "new.csv", index=False)
    return tmp_path / "new.csv"


def predict(model, table, out="answers.jsonl", **options):
    given = {"prompt_file": table, "columns": "prompt=ticket", "out": table.parent / out}
    return edtrainer.generate(model=model, **DRAWS | given | options)


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_a_table_keeps_its_columns_and_gains_the_answers(model, table, answers):
    result = predict(model, table, "answers.csv")
    assert (result.rows, result.failed_rows, result.completions) == (7, 0, [])
    with open(result.out, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["id", "Ticket", "answer", "model_answer", *ADDED]
    assert [row["Ticket"] for row in rows] == [TEXTS[0], f"'{TEXTS[1]}", *TEXTS[2:]]
    assert (rows[3]["id"], rows[3]["answer"]) == ("003", "-1.50")
    assert [row["model_answer"].lstrip("'") for row in rows] == [each.lstrip("'") for each in answers]


@pytest.mark.parametrize("kind", ["parquet", "folder", "frame", "one column"])
def test_other_forms_of_the_rows_give_the_same_answers(model, table, answers, kind):
    frame = pd.read_csv(table, dtype=str)
    source = {"parquet": table.with_suffix(".parquet"), "folder": table.parent / "parts", "frame": frame}
    frame.to_parquet(source["parquet"])
    source["folder"].mkdir()
    frame[:3].to_json(source["folder"] / "a.jsonl.gz", orient="records", lines=True)
    frame[3:].to_csv(source["folder"] / "b.tsv", sep="\t", index=False)
    frame[["Ticket"]].to_csv(table, index=False)
    predict(model, table, prompt_file=source.get(kind, table))
    rows = lines(table.parent / "answers.jsonl")
    assert [row.get("model_answer", row["answer"]) for row in rows] == answers
    assert [row["Ticket"] for row in rows] == TEXTS and ("id" in rows[0]) == (kind != "one column")


def test_a_bad_row_costs_its_own_line(model, tmp_path, answers):
    path = write_rows(tmp_path / "p.jsonl", [{"ticket": "x" * 99}, {"other": 1}, {"ticket": TEXTS[0]}])
    path.write_text(path.read_text() + '{"ticket": \n{"ticket": " "}')
    assert predict(model, path).failed_rows == 4
    long, other, good, broken, blank = lines(tmp_path / "answers.jsonl")
    assert "line 1: its 118 tokens leave no room" in long["error"] and long["answer"] is None
    assert "line 2: it has no field `ticket`" in other["error"] and other["other"] == 1
    assert (good["answer"], good["error"]) == (answers[0], None)
    assert "line 4: this is not valid JSON" in broken["error"] and broken["finish"] == "error"
    assert broken["unread line"] == '{"ticket":'
    assert "line 5: its prompt is blank" in blank["error"]
    with pytest.raises(edtrainer.UserError, match=r"(?s)No row can be answered.*--columns"):
        predict(model, path, "none.csv", columns=None)
    assert not (tmp_path / "none.csv").exists()


def test_a_ragged_row_has_no_answer_and_keeps_its_cells(model, table):
    table.write_text("id,ticket\n1,fine\n2,one, two,,three\n3\n")
    assert predict(model, table, "answers.csv").failed_rows == 2
    with open(table.parent / "answers.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "ticket", "column 3", "column 5", "answer", *ADDED]
    assert [row[:5] for row in rows[1:]] == [["2", "one", " two", "three", ""], ["3", "", "", "", ""]]
    assert "line 3: it has 5 cells, but the header has 2" in rows[1][6]


def test_parquet_columns_of_one_name_are_refused(model, tmp_path):
    pq.write_table(pa.table([["a"], [1], [2]], ["ticket", "note", "note"]), tmp_path / "new.parquet")
    with pytest.raises(edtrainer.UserError, match="several columns named `note`"):
        predict(model, tmp_path / "new.parquet")


def test_a_killed_command_resumes_to_the_same_bytes_and_only_with_the_same_inputs(model, table, monkeypatch):
    whole = predict(model, table, "whole.csv")
    out = table.parent / "answers.csv"
    write = answer_file.AnswerWriter._write

    def write_until_killed(self, data):
        if self.progress.rows > 4:  # Between two copies of a prompt, and within a line.
            write(self, data[:5])
            raise KeyboardInterrupt
        write(self, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(answer_file, "_SAVE_EVERY_S", 0)
        patch.setattr(answer_file.AnswerWriter, "_write", write_until_killed)
        predict(model, table, out.name)
    left = out.read_bytes()
    edited = table.with_name("edited.csv")
    edited.write_text(table.read_text().replace("006", "008"))
    other = write_weights(table.parent / "other", seed=1, rope_scaling={"type": "dynamic", "factor": 2.0})
    for used, options, cause in [
        (model, {"seed": 1}, "seed"),
        (model, {"system": "Hi"}, "the prompts' tokens"),
        (model, {"prompt_file": edited}, "the rows"),
        (other, {}, "the model's weights"),
    ]:
        with pytest.raises(edtrainer.UserError, match=f"4 of 7 answers .* differ from then: {cause}\\."):
            predict(used, table, out.name, **options)
    with out.open() as held, pytest.raises(edtrainer.UserError, match="another command is writing"):
        fcntl.flock(held, fcntl.LOCK_EX)
        predict(model, table, out.name)
    assert out.read_bytes() == left
    for _ in range(2):
        predict(model, table, out.name)
        assert out.read_bytes() == Path(whole.out).read_bytes()


def test_no_file_is_overwritten_that_holds_anything_but_its_own_answers(model, table):
    folder = table.parent
    predict(model, table, "edited.csv")
    with (folder / "edited.csv").open("a") as file:
        file.write("my notes\n")
    (folder / "mine.csv").write_text("my work\n")
    (folder / "link.csv").hardlink_to(table)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for out, options, message in [
        ("edited.csv", {}, "has changed since"),
        ("mine.csv", {}, "did not write it"),
        ("new.csv", {}, "would be read as part of"),
        ("link.csv", {}, "would be read as part of"),
        ("next.csv", {"prompt_file": folder / "ne*.csv"}, "would be read as part of"),
    ]:
        with pytest.raises(edtrainer.UserError, match=message):
            predict(model, table, out, **options)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("name", ["answers.csv", "answers.jsonl"])
def test_what_a_user_adds_to_an_unfinished_file_is_not_overwritten(model, table, monkeypatch, name):
    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(to_file, "_write", killed)
        predict(model, table, name)
    with (table.parent / name).open("a") as file:
        file.write("my notes\n")
    with pytest.raises(edtrainer.UserError, match="has changed since"):
        predict(model, table, name)
    assert (table.parent / name).read_text().endswith("my notes\n")


def test_a_full_disk_is_named_and_costs_no_answer(model, table, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save = answer_file.AnswerWriter.save

    def save_on_a_full_disk(self):
        with monkeypatch.context() as patch:
            if self.progress.rows:
                patch.setattr(answer_file, "os", SimpleNamespace(fsync=full))
            save(self)

    with monkeypatch.context() as patch, pytest.raises(edtrainer.RunFailed, match=r"answers\.jsonl"):
        patch.setattr(answer_file.AnswerWriter, "save", save_on_a_full_disk)
        predict(model, table)
    assert lines(Path(predict(model, table).out)) == lines(Path(predict(model, table, "whole.jsonl").out))


def test_columns_with_no_name_or_the_same_name_are_kept(model, table):
    table.write_text(f";note;Ticket;note;\n17;a;{TEXTS[0]};b;\n")
    result = predict(model, table, "below/answers.csv", prompt_file=table.parent / "*.csv")
    [row] = pd.read_csv(result.out).to_dict("records")
    assert list(row.items())[:4] == [("column 1", 17), ("note", "a"), ("Ticket", TEXTS[0]), ("note (2)", "b")]
    assert list(row)[4] == "answer"
    with pytest.raises(edtrainer.UserError, match="several columns named `note`"):
        predict(model, table, columns="prompt=note")


def test_numbers_keep_their_digits(model, tmp_path):
    cells = '"price": 1.50, "id": 12345678901234567890123, "more": [0.12345678901234567890123, 1e400]'
    (path := tmp_path / "p.jsonl").write_text(f'{{"ticket": "{TEXTS[0]}", {cells}, "none": NaN}}\n')
    assert f'{cells}, "none": null,' in Path(predict(model, path).out).read_text()
    assert ",1.50,12345678901234567890123," in Path(predict(model, path, "answers.csv").out).read_text()


def test_rows_that_change_while_they_are_answered_are_an_error(model, table, monkeypatch):
    monkeypatch.setattr(
        to_file, "announce", lambda *_: table.write_text(table.read_text().replace("006", "008"))
    )
    with pytest.raises(edtrainer.RunFailed, match="The prompts changed"):
        predict(model, table)


def test_only_a_bounded_number_of_rows_is_read_ahead_of_the_file(model, tmp_path, monkeypatch):
    path = write_rows(tmp_path / "p.jsonl", [{"ticket": f"{at:012}"} for at in range(200)])
    read_again, ahead = to_file._read_again, []

    def counting(*arguments):
        for number, row in enumerate(read_again(*arguments)):
            ahead.append(number - len(lines(tmp_path / "answers.jsonl")))
            yield row

    monkeypatch.setattr(answer_file, "_SAVE_EVERY_S", 0)
    monkeypatch.setattr(to_file, "_read_again", counting)
    assert predict(model, path).rows == 200 and max(ahead) < 80


@pytest.mark.slow
def test_a_file_shaped_like_the_runs_data_needs_no_flags_and_no_answers(tmp_path, capsys):
    run, new = tmp_path / "run", tmp_path / "new.csv"
    rows = pd.DataFrame({"title": ["a", "b"] * 4, "text": list("cdefghij"), "kind": ["x", "y"] * 4})
    reading = {
        "prompt_template": "{{ title }}: {{ text }}",
        "answer_template": "[{{ kind }}]",
        "system": "Sort.",
    }
    edtrainer.train(
        model=write_weights(tmp_path / "m"), tokenizer="bytes", data=rows, steps=1, out=run, **reading
    )
    new.write_text("text,title\nc,a\nd,b\n")
    expected = edtrainer.generate(model=run, prompt=["a: c", "b: d"], choices=["x", "y"]).completions
    scores = edtrainer.load_model(run).score("a: c", ["[x]<|eos|>", "[y]<|eos|>"], chat=True)
    odds = expected[0].probabilities["x"] / expected[0].probabilities["y"]
    assert math.log(odds) == pytest.approx(scores[0].log_prob - scores[1].log_prob, abs=1e-3)
    assert expected[0].text == f"[{expected[0].content}]"
    for number, source in enumerate(
        [["--model", str(run / "model")], ["--config", str(run / "config.yaml")]]
    ):
        out = tmp_path / f"{number}.tsv"
        assert (
            main(["generate", *source, "--prompt-file", str(new), "--choices", "x", "y", "--out", str(out)])
            == 0
        )
        got = pd.read_csv(out, sep="\t")
        assert list(got) == ["text", "title", "answer", "probability", "p(x)", "p(y)", *ADDED]
        assert list(got["p(x)"]) == pytest.approx([each.probabilities["x"] for each in expected], rel=1e-4)

    # Part of the run's prompt is an error. Rows of another shape are read as they are.
    new.write_text("text\nc\n")
    with pytest.raises(edtrainer.UserError, match="reads `title`, and there is no such column"):
        edtrainer.generate(model=run, prompt_file=new)
    new.write_text("prompt\na: c\n")
    [plain] = edtrainer.generate(model=run, prompt_file=new, choices=["x", "y"]).completions
    assert plain.probabilities == pytest.approx(expected[0].probabilities, rel=1e-4)
    assert "rows without the run's columns (text, title)" in capsys.readouterr().err
