"""lm-evaluation-harness on our model, beside its own `hf` model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import edtrainer
from edtrainer.data.sources.hub_listing import no_side_calls
from tests.devices import jobs_on
from tests.exhaustive import exhaustive
from tests.helpers import records, write_rows, write_weights

pytestmark = pytest.mark.reference

FACTS = [
    {"q": "The capital of France is", "choices": ["Paris", "Rome", "a kind of cheese"], "a": 0},
    {"q": "Deux cafés, s'il vous plaît ☕ ", "choices": ["oui", "non", "peut-être"], "a": 1},
    {"q": "", "choices": ["Hello there", "Goodbye", "<|endoftext|>Hi"], "a": 2},
    # Long enough for its choices to share one pass over it.
    {"q": "1, 2, 3, " * 4 + "and then", "choices": ["1 once more", "4 and 5", "no more"], "a": 0},
    {"q": "One, two, three, " * 12 + "and then comes", "choices": ["one", "four", "five"], "a": 1},
]
STORY = "The lighthouse keeper climbed the stairs each night, and counted the ships that passed. "
TEXTS = [{"text": STORY * 5}, {"text": "A short one."}]


def write_tasks(folder):
    """Each kind of request, with texts that are longer than the model's 64 positions."""
    folder.mkdir()
    facts, texts = write_rows(folder / "facts.jsonl", FACTS), write_rows(folder / "texts.jsonl", TEXTS)
    choosing = {"doc_to_text": "{{q}}", "doc_to_target": "a", "doc_to_choice": "choices"}
    writing = {"doc_to_text": "{{q or 'Once'}}", "doc_to_target": "{{choices[a]}}", "num_fewshot": 1}
    writing["generation_kwargs"] = {"until": [".", "\n\n"], "max_gen_toks": 16}
    for name, data, kind, metric, rest in [
        ("choose", facts, "multiple_choice", "acc", choosing),
        ("write", facts, "generate_until", "exact_match", writing),
        (
            "roll",
            texts,
            "loglikelihood_rolling",
            "bits_per_byte",
            {"doc_to_text": "", "doc_to_target": "text"},
        ),
    ]:
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        task |= {"test_split": "test", "output_type": kind, "metric_list": [{"metric": metric}], **rest}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return folder


def beside_hf(model, tasks, monkeypatch, chat=False, **options):
    """Return our result, and the harness's for our model and for its own."""
    import lm_eval.evaluator
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=tasks, include_defaults=False)
    with no_side_calls():
        theirs = lm_eval.evaluator.simple_evaluate(
            "hf",
            {"pretrained": str(model), "dtype": "float32", "softmax_dtype": "float64"},
            manager.all_subtasks,
            batch_size=4,
            device="cpu",
            task_manager=manager,
            bootstrap_iters=0,
            apply_chat_template=chat,
        )
    real, ours = lm_eval.evaluator.evaluate, []
    monkeypatch.setattr(lm_eval.evaluator, "evaluate", lambda *a, **k: ours.append(real(*a, **k)) or ours[-1])
    given = {"model": model, "tasks": tasks, "harness": {"chat": chat}, "seq_len": 64, **options}
    with pytest.raises(edtrainer.UserError, match="prompts do not fit.*--on-long truncate"):
        edtrainer.evaluate(**given, on_long="error")
    result = edtrainer.evaluate(**given, on_long="truncate")
    return result, ours[0], theirs


def assert_same_responses(ours, theirs):
    def each(result, task, field="resps"):
        return [value for sample in result["samples"][task] for value in sample[field]]

    for task in ("choose", "write", "roll"):
        assert each(ours, task, "arguments") == each(theirs, task, "arguments")
    assert each(ours, "write") == each(theirs, "write") and any(text for [text] in each(ours, "write"))
    (log_probs, greedy), (wanted, wanted_greedy) = (
        zip(*(pair for [pair] in each(result, "choose")), strict=True) for result in (ours, theirs)
    )
    rolled, wanted_rolled = ([total for [total] in each(result, "roll")] for result in (ours, theirs))
    # `hf` rounds each token's log-probability to float32, which adds up in a long or unlikely text.
    assert log_probs == pytest.approx(wanted, abs=1e-4, rel=1e-5) and greedy == wanted_greedy
    assert rolled == pytest.approx(wanted_rolled, abs=1e-4, rel=1e-5)


@exhaustive
def test_smollm2_gives_the_harness_what_its_hf_model_does(tmp_path, monkeypatch):
    from huggingface_hub import snapshot_download

    (model := tmp_path / "model").mkdir()
    wanted = ["*.json", "model.safetensors", "merges.txt"]
    for file in Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=wanted)).glob("*.*"):
        if file.name == "config.json":
            config = json.loads(file.read_text()) | {"max_position_embeddings": 64}
            (model / file.name).write_text(json.dumps(config))
        else:
            (model / file.name).symlink_to(file.resolve())
    tasks = write_tasks(tmp_path / "tasks")
    with jobs_on(devices=1):
        result, ours, theirs = beside_hf(model, tasks, monkeypatch, scoring={"batch_size": 4})
    assert_same_responses(ours, theirs)
    for task, metric in [("choose", "acc"), ("write", "exact_match"), ("roll", "bits_per_byte")]:
        wanted = theirs["results"][task][f"{metric},none"]
        assert result.metrics[f"tasks/{task}/{metric}"] == pytest.approx(wanted, abs=1e-4)


TRAIN = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
from edtrainer.cli.main import main
sys.exit(main(sys.argv[1:]))
"""


def test_training_runs_tasks_with_no_pytorch_and_its_export_agrees_in_chat_form(tmp_path, monkeypatch):
    tasks, run = write_tasks(tmp_path / "tasks"), tmp_path / "run"
    model = write_weights(tmp_path / "model", max_position_embeddings=128)
    flags = {"model": model, "tokenizer": "bytes", "chat-template": "simple", "data": tasks / "texts.jsonl"}
    flags |= {
        "tasks": ",".join(map(str, sorted(tasks.glob("*.yaml")))),
        "steps": 2,
        "on-long": "truncate",
        "optimizer.lr": 0.01,
        "out": run,
    }
    command = [sys.executable, "-c", TRAIN, "train", *(f"--{name}={value}" for name, value in flags.items())]
    one_device = {"JAX_NUM_CPU_DEVICES": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run([*command, "--harness.chat"], check=True, env=os.environ | one_device)
    how = {"against": model, "tokenizer": "bytes", "chat_template": "simple", "mesh": {"fsdp": 4, "tp": 2}}
    result, ours, theirs = beside_hf(run / "model", tasks, monkeypatch, chat=True, **how)
    assert_same_responses(ours, theirs)
    [before], [after] = records(run, "baseline"), records(run, "eval")
    assert result.metrics == pytest.approx({name: after[name] for name in result.metrics}, abs=1e-4)
    bits, accuracy = (result.against.tasks[f"tasks/{name}"] for name in ("roll/bits_per_byte", "choose/acc"))
    assert bits.base == pytest.approx(before["tasks/roll/bits_per_byte"], abs=1e-4) and bits.change < 0
    assert bits.low is None and accuracy.low < accuracy.change < accuracy.high and accuracy.examples == 5


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["missing.yaml"], "no file or folder"),
        (["broken.yaml"], "harness failed.*nowhere"),
        (["tasks/roll.yaml", "copy.yaml"], "copy.yaml has a second task named 'roll'"),
    ],
)
def test_a_faulty_task_is_refused_before_the_weights_are_read(tmp_path, monkeypatch, files, cause):
    sound = (write_tasks(tmp_path / "tasks") / "roll.yaml").read_text()
    (tmp_path / "broken.yaml").write_text(sound.replace("texts.jsonl", "nowhere.jsonl"))
    (tmp_path / "copy.yaml").write_text(sound)
    tasks = [tmp_path / file for file in files]
    monkeypatch.setattr("edtrainer.jobs.evaluate.setup.Placed.read", None)
    with pytest.raises(edtrainer.UserError, match=cause):
        edtrainer.evaluate(model=write_weights(tmp_path / "model"), tokenizer="bytes", tasks=tasks)
