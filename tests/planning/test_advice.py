import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import edtrainer
from edtrainer.cli.main import main
from edtrainer.cli.process import tune_process
from edtrainer.planning.advice import close_call
from edtrainer.planning.chips import GIB, Chip, Machine
from edtrainer.planning.compiling import CompiledStep
from edtrainer.planning.detect import detect_machine
from tests.helpers import write_config, write_weights

MODELS = Path(__file__).parents[2] / "examples/models"
# An estimated 19.2 of 19.8 GiB.
TIGHT = {"model": MODELS / "llama-3.1-8b", "topology": "l4", "lora": {"rank": 16}}
TIGHT |= {"micro_batch_size": 2, "remat": "selective"}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gpu(kind, capability, memory=10 * GIB):
    stats = {"bytes_limit": memory} if memory else None
    return SimpleNamespace(
        platform="gpu",
        process_index=0,
        device_kind=kind,
        compute_capability=capability,
        memory_stats=lambda: stats,
    )


@pytest.mark.parametrize(
    ("model", "machine", "ending"),
    [
        ("llama-3.1-8b", "--topology rtx5090 --seq-len 2048", "--lora.rank 16"),
        ("llama-3.1-8b", "--topology gpu-16gb --seq-len 2048", "--lora.rank 16 --quantize nf4"),
        ("llama-3.1-70b", "--topology h100 --seq-len 4096", "--lora.rank 16 --quantize nf4"),
        ("mixtral-8x7b", "--topology l40s --seq-len 2048", "--lora.rank 16 --quantize nf4"),
        (
            "llama-3.1-8b",
            "--topology gpu-12gb --seq-len 65536",
            r"--lora.rank 16 --quantize nf4 --seq-len \d+",
        ),
    ],
)
def test_the_flags_that_are_advised_fit_when_pasted(capsys, model, machine, ending):
    def plan(flags):
        assert main(["plan", "--json", "--model", str(MODELS / model), *machine.split(), *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    ways = re.findall(r"^  (--.*)", plan("")["advice"], re.MULTILINE)
    assert re.fullmatch(ending, ways[0])
    assert all(plan(way)["fits"] for way in ways)


def test_float32_weights_are_advised_qlora_where_bfloat16_ones_get_lora(tmp_path):
    settings = json.loads((MODELS / "llama-3.1-8b/config.json").read_text())
    model = write_config(tmp_path / "model", **settings | {"torch_dtype": "float32", "dtype": "float32"})
    assert "--lora.rank 16\n" in edtrainer.plan(model=MODELS / "llama-3.1-8b", topology="rtx5090").advice
    advice = edtrainer.plan(model=model, topology="rtx5090").advice
    assert "--lora.rank 16\n" not in advice and "--lora.rank 16 --quantize nf4\n" in advice


def test_the_type_in_the_weights_files_wins_over_config_json(tmp_path):
    model = write_weights(tmp_path / "model", "float32")
    write_config(model, torch_dtype="bfloat16")
    weights = edtrainer.plan(model=model, topology="l4", lora={"rank": 1}).memory["weights"]
    (model / "model.safetensors").unlink()
    as_stated = edtrainer.plan(model=model, topology="l4", lora={"rank": 1}).memory["weights"]
    assert weights - as_stated == edtrainer.plan(model=model, topology="l4").memory["weights"] / 2


def test_random_weights_are_not_advised_lora(tmp_path):
    (tmp_path / "run.yaml").write_text(f"model: {MODELS / 'llama-3.1-8b'}\ninit: random\n")
    assert "lora" not in edtrainer.plan("run.yaml", topology="rtx5090").advice


@pytest.mark.parametrize(
    ("peak", "words"), [(89, None), (90, "may not fit"), (100, "may not fit"), (113, "may fit"), (114, None)]
)
def test_a_margin_inside_the_error_is_a_close_call_on_either_side(peak, words):
    warning = close_call(peak * GIB, Machine(Chip("x", "gpu", 100 * GIB, 1, 1, 1, 1, 1), 1))
    assert words in warning and "--compile" in warning if words else warning is None


def test_a_close_call_is_warned_of_until_the_compiler_has_decided(capsys, monkeypatch):
    plan = edtrainer.plan(**TIGHT)
    assert plan.fits and f"warning: {plan.memory_warning}" in capsys.readouterr().err
    monkeypatch.setattr("edtrainer.jobs.plan.compile_apart", lambda *_, **__: CompiledStep(True, 19 * GIB))
    assert edtrainer.plan(**TIGHT, compile=True).memory_warning is None
    assert edtrainer.plan(**TIGHT | {"topology": "l40s"}).memory_warning is None
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "stated", "capability", "dtypes"),
    [
        ("NVIDIA A10G", "8.6", (8, 6), ()),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", "12.0", (12, 0), ("fp8",)),
        ("AMD Instinct MI300X", "gfx942", None, ()),
    ],
)
def test_an_unknown_gpu_is_described_by_what_it_reports(kind, stated, capability, dtypes):
    chip = detect_machine([gpu(kind, stated)] * 2).chip
    assert (chip.name, chip.memory, chip.capability, chip.matmul_dtypes) == (
        kind,
        10 * GIB,
        capability,
        dtypes,
    )
    assert not chip.rates_known and chip.fast_link <= 32e9  # PCIe 4.0 x16.


def test_an_unknown_gpu_that_reports_no_memory_is_warned_of(capsys):
    detect_machine([gpu("NVIDIA L4", "8.9", None)])
    assert not capsys.readouterr().err
    detect_machine([gpu("NVIDIA A10G", "8.6", None)])
    assert "does not report its memory" in capsys.readouterr().err


def test_plan_sees_the_share_of_a_gpu_that_train_takes(monkeypatch):
    environment = {}
    monkeypatch.setattr("os.environ", environment)
    tune_process(["plan"])
    assert int(environment.pop("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB")) >= 64
    assert environment == {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
