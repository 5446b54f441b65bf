import shutil

import pytest
from safetensors.numpy import load_file

import edtrainer
from edtrainer.config.steering import SteeringOptions
from edtrainer.config.update_rule import UpdateRule
from edtrainer.jobs.stages.schedule import misfit
from edtrainer.jobs.train.callbacks import load_callbacks
from edtrainer.runs.folder import RunFolder
from tests.exhaustive import exhaustive
from tests.helpers import records, write_rows
from tests.jobs.train.test_fork import column
from tests.processes import as_flags, ended, hosts_running


def saved(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


class StopAt:
    def __init__(self, step):
        self.step = step

    def on_step(self, record, control):
        if record["step"] == self.step:
            control.stop()


def test_the_best_step_and_the_patience_outlast_a_resume(options, tmp_path, capsys):
    # Nothing in the training text is like this, so its loss soon rises.
    other = write_rows(tmp_path / "other.jsonl", [{"text": "XYZ0123456789" * 3}])
    saving = {"keep": 1, "keep_every": 4, "best": "loss"}
    call = options | {
        "eval_data": other,
        "eval_every": 1,
        "checkpoint": saving,
        "early_stop": {"patience": 4},
    }
    out = edtrainer.train(**call, out=tmp_path / "run", callbacks=StopAt(3)).out
    result = edtrainer.train(**call, out=out)
    losses = column(out, "loss", kind="eval")
    best = 1 + losses.index(min(losses))
    assert best < 3 and (result.model_step, result.steps) == (best, best + 4)
    assert "stopped early" in capsys.readouterr().err
    assert saved(out) == [best, 4, best + 4]
    exported = edtrainer.export(model=out / f"checkpoints/{best}", out=tmp_path / "best").model
    for name, tensor in load_file(exported / "model.safetensors").items():
        assert (tensor == load_file(result.model / "model.safetensors")[name]).all()
    assert edtrainer.export(model=out, out=tmp_path / "of-the-run").step == best


@pytest.mark.slow
def test_a_wsd_run_moves_its_decay_when_asked(options, tmp_path, capsys):
    schedule = {"lr": 0.01, "schedule": "wsd", "decay_steps": 2, "final_lr_ratio": 0}
    call = options | {"optimizer": schedule, "eval_data": None, "eval_every": None, "z_loss": 0.01}
    out = edtrainer.train(**call, out=tmp_path / "run", callbacks=StopAt(4)).out
    first = records(out)[0]
    assert first["z_loss"] == pytest.approx(0.01 * 5.58**2, rel=0.02)
    assert first["loss"] - first["z_loss"] == pytest.approx(5.58, abs=0.1)
    edtrainer.train(**call | {"steps": 10}, out=out, move_decay=True)
    assert column(out, "lr") == pytest.approx([0.01] * 9 + [0.005])
    assert edtrainer.train(**call | {"steps": 10}, out=out).steps == 10
    assert "final rate" not in capsys.readouterr().err
    with pytest.raises(edtrainer.UserError, match="decay began after step 8"):
        edtrainer.train(**call | {"steps": 12}, out=out, move_decay=True)


def test_a_longer_run_is_told_that_its_decay_has_not_followed(finished):
    past, rule = (
        RunFolder(finished.out).read_record(),
        UpdateRule(schedule="wsd", stable_steps=6, decay_steps=2),
    )
    assert misfit(rule, past, 4, 8) is None
    assert "the last 12 steps run at the final rate. Pass --move-decay" in misfit(rule, past, 4, 20)
    assert "fork a checkpoint up to step 6" in misfit(rule, past, 7, 20)


WATCH = """
class Watch:
    def on_step(self, record, control):
        ask = {5: control.save, 6: control.evaluate}.get(record["step"])
        if ask and control.host == 1:
            ask()

    def on_eval(self, record, control):
        if control.host == 1:
            control.stop()

class Broken:
    def on_step(self, record, control):
        assert (record["step"], control.host) != (12, 1), "a slip"
"""


@exhaustive
@pytest.mark.slow
def test_what_one_host_asks_for_all_hosts_do(options, finished, tmp_path):
    (tmp_path / "watch.py").write_text(WATCH)
    out = tmp_path / "run"
    call = {"fork": finished.out / "checkpoints/4", "out": out, "steps": 20, "eval_every": 50}
    command = ["train", *as_flags(call | {"checkpoint": {"every": 50, "keep": 9}})]
    with hosts_running(*[[*command, "--callbacks", f"{tmp_path}/watch.py:Watch"]] * 2) as hosts:
        ended(hosts, 0)
    assert (saved(out), column(out, "step", kind="eval")) == ([4, 5, 6], [6])
    assert column(out, "batch_id") == column(finished.out, "batch_id", after=4)[:2]
    assert (out / "model/config.json").exists()

    # The clock's vote is read a step late, so a clock that is always up saves every other step.
    more = ["--callbacks", f"{tmp_path}/watch.py:Broken", "--checkpoint.minutes", 1e-9, "--skip-steps", 9]
    with hosts_running(*[[*command, *more]] * 2) as hosts:
        assert all("a slip" in log for log in ended(hosts, 1))
    assert saved(out) == [4, 5, 6, 8, 10, 12]
    assert column(out, "step") == [5, 6, 7, 8, 10, 11, 12]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"skip_steps": "7-9"}, "step 7 is already in the weights of step 8.*--fork"),
        ({"skip_steps": "90"}, "ends at step 8"),
        ({"skip_steps": "45-41"}, "as in 41-45"),
        ({"early_stop": {"patience": 2}, "eval_every": None}, "only the last step is evaluated"),
        ({"checkpoint": {"best": True}, "eval_every": None, "eval_data": None}, "nothing to evaluate"),
        ({"early_stop": {"metric": "loss"}}, "without early_stop.patience"),
        ({"cooldown": 3, "steps": None}, "Pass --fork"),
        ({"callbacks": "absent.py:Watch"}, "no file absent.py"),
    ],
    ids=str,
)
def test_steering_that_cannot_work_is_refused(options, finished, tmp_path, change, message):
    with pytest.raises(edtrainer.UserError, match=message):
        edtrainer.train(**options | change, out=shutil.copytree(finished.out, tmp_path / "run"))


@pytest.mark.parametrize("steps", ["41-43,80", "41 \u2013 43, 80", ["41-43", 80], (41, 42, 43, 80)], ids=str)
def test_steps_are_read_as_people_write_them(steps):
    assert [step for span in SteeringOptions(skip_steps=steps).skipped for step in span] == [41, 42, 43, 80]


def test_a_callback_that_would_never_be_called_is_refused():
    with pytest.raises(edtrainer.UserError, match="on_step_end would never be called"):
        load_callbacks([type("Ported", (), {"on_step_end": print})])
    with pytest.raises(edtrainer.UserError, match="no method to call"):
        load_callbacks([print])
