"""Real train steps, given to the real TPU and GPU compilers with no chip."""

import json
import os
import re
import subprocess
import sys

import jax
import pytest

import edtrainer
from benchmarks.compiled import laid_out, recipe
from benchmarks.hlo import executed, logit_rows, parse, read_step
from edtrainer.kernels.choice import has_triton
from edtrainer.models.layers.lora import Lora
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.planning.chips import parse_topology
from edtrainer.planning.compile_only_devices import ENVIRONMENT
from edtrainer.planning.compiling import compile_apart
from edtrainer.planning.memory import estimate_memory
from edtrainer.planning.workload import Layout, Workload
from edtrainer.sharding.mesh import AXES
from tests.exhaustive import exhaustive_case
from tests.helpers import architecture
from tests.planning.test_tpu_lowering import RECIPES

SMALL = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4, "vocab_size": 7168}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 4}
MIXTURE = {"model_type": "mixtral", "num_local_experts": 8}
GEMMA = {"model_type": "gemma2", "head_dim": 128, "sliding_window": 512}
SINKS = {"model_type": "gpt_oss", "num_local_experts": 8}
LATENT = {"model_type": "deepseek_v3", "num_key_value_heads": 8, "first_k_dense_replace": 4}
HYBRID = {"model_type": "qwen3_5_text", "linear_num_key_heads": 8, "linear_num_value_heads": 16}
HYBRID_MIXTURE = HYBRID | {"model_type": "qwen3_5_moe_text", "num_experts": 8, "num_experts_per_tok": 2}
HYBRID_MIXTURE |= {"num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 256}
HAS_TOKAMAX = jax.__version_info__ >= (0, 12)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Compiles a step of 4,096-token rows, and checks what must hold on every chip."""
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")

    def run(topology, mesh, settings=None, batch_size=4, micro=1, remat="selective", nodes=0, **work):
        model, machine, file = (
            architecture(**SMALL | (settings or {})),
            parse_topology(topology),
            tmp_path / "hlo",
        )
        work = Workload(model.config, 4096, batch_size, work.pop("dtype", "bfloat16"), "adamw", **work)
        layout = Layout(dict.fromkeys(AXES, 1) | mesh, micro, remat, nodes=nodes, row_nodes=nodes)
        step = compile_apart(topology, json.loads(json.dumps(dict(model.settings))), work, layout, file)
        estimate = estimate_memory(work, layout, machine.chip)
        assert step.fits and not step.refusals and step.involuntary_rematerialisations == 0
        assert step.state_bytes == pytest.approx(estimate.weights + estimate.optimizer, rel=0.02)
        return step, estimate, file.read_text()

    return run


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("topology", ["v5e-16", "v6e-256", "v4-32", "v5p-128"])
def test_a_users_pipeline_is_shared_out_whole_in_the_compilers_device_order(topology):
    check = f"""
from edtrainer.planning.chips import parse_topology
from edtrainer.planning.compile_only_devices import compile_only_devices
from tests.sharding.pods import assert_blocks_share_out_the_batch
devices = compile_only_devices(parse_topology({topology!r}))
assert len({{device.process_index for device in devices}}) > 1
for sizes in ({{}}, {{"tp": 2}}, {{"tp": 8}}):
    assert_blocks_share_out_the_batch(devices, **sizes)
"""
    subprocess.run([sys.executable, "-c", check], env=os.environ | ENVIRONMENT, check=True)


@pytest.mark.tpu_compiler
def test_a_step_divided_every_way_compiles_for_v5e_as_estimated(compiled):
    step, estimate, text = compiled("v5e-8", {"fsdp": 2, "sp": 2, "tp": 2}, {"num_hidden_layers": 48})
    assert "splash_mha" in text and logit_rows(text, 7168 // 2, 1024) < 2048
    assert estimate.peak == pytest.approx(step.peak_bytes, rel=0.15)


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("topology", ["v4-8", "v5p-8", "v6e-4", "tpu7x-8"])
def test_every_tpu_generation_takes_a_sharded_step_with_our_options(compiled, topology):
    chips = parse_topology(topology).chips
    assert "splash_mha" in compiled(topology, {"fsdp": chips}, batch_size=chips)[2]


@pytest.mark.tpu_compiler
def test_two_slices_take_accumulated_gradients_experts_and_int8(compiled):
    text = compiled("2xv5e-4", {"dp": 2, "fsdp": 2, "ep": 2}, MIXTURE, batch_size=16, matmul_dtype="int8")[2]
    assert "gmm" in text and "s8[" in text


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("names", RECIPES, ids=lambda names: names[1])
def test_a_recipe_compiles_and_fits_as_estimated(names, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    settings, work, layout = laid_out(*recipe(*names))
    step = compile_apart(names[2], settings, work, layout)
    estimate = estimate_memory(work, layout, parse_topology(names[2]).chip)
    assert step.fits and estimate.peak == pytest.approx(step.peak_bytes, rel=0.15)


@pytest.mark.gpu_compiler
def test_an_h100_takes_sinks_in_a_fused_kernel(compiled):
    text = compiled("h100-2", {"ep": 2}, SINKS, batch_size=2, attention="tokamax" if HAS_TOKAMAX else "auto")[
        2
    ]
    assert ("flash_attention_sm90" if HAS_TOKAMAX else "flash_forward") in text


@pytest.mark.gpu_compiler
def test_an_h100_runs_cudnn_once_a_layer_with_fp8_matmuls(compiled):
    step, _, text = compiled(
        "h100-8", {"fsdp": 2, "sp": 2, "tp": 2}, micro=2, matmul_dtype="fp8", attention="cudnn"
    )
    figures = read_step(text, loss_chunks=4)
    assert sum(runs for name, runs in figures.kernels.items() if "cudnn" in name) == 2 * 4
    assert figures.flops["f8e4m3fn"] > figures.flops["bf16"] > 0
    assert logit_rows(text, 7168 // 2, 1024) < 2048 and step.register_spills == 0


@pytest.mark.gpu_compiler
def test_a_mixture_on_two_nodes_uses_grouped_kernels(compiled):
    text = compiled("h100-16", {"dp": 2, "fsdp": 4, "ep": 2}, MIXTURE, batch_size=32)[2]
    assert "grouped_matmul" in text
    # Only attention's projections and the head are left outside the kernels, at 6 FLOPs a weight.
    outside = 2 * 4096 * 6 * (4 * 3 * 2**20 + 7168 * 1024)
    assert read_step(text, loss_chunks=4).flops["bf16"] == pytest.approx(outside, rel=0.01)


@pytest.mark.gpu_compiler
def test_the_widest_h100_tiles_take_a_soft_cap_and_remat_does_not_repeat_them(compiled):
    step, _, text = compiled("h100-2", {"fsdp": 2}, GEMMA | {"head_dim": 256}, batch_size=2)
    assert "flash_forward" in text and sum(read_step(text).kernels.values()) == 3 * 4
    # The fastest tiles there do spill, which shows that the other tests would see a spill.
    assert step.register_spills > 0


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("topology", "settings", "dtype"),
    [
        ("a100", {"head_dim": 64} | MIXTURE, "bfloat16"),
        exhaustive_case("rtx3090", {"head_dim": 128}, "bfloat16"),
        ("l4", GEMMA | {"head_dim": 256}, "bfloat16"),
        exhaustive_case("rtx4090", {"head_dim": 128}, "float32"),
        ("b200", LATENT, "bfloat16"),
    ],
)
def test_our_triton_kernels_fit_and_spill_no_registers(compiled, topology, settings, dtype):
    step, _, text = compiled(topology, {}, settings, batch_size=1, dtype=dtype)
    assert "flash_forward" in text and step.register_spills == 0


@pytest.mark.gpu_compiler
def test_one_gpu_copies_no_activations_into_stacks_and_needs_no_more_than_estimated(compiled):
    step, estimate, text = compiled("h100", {}, {"num_hidden_layers": 5}, batch_size=2, micro=2, remat="none")
    assert "bf16[2,4096,2048]" in text and "[5,2,4096," not in text
    assert step.peak_bytes < 1.1 * estimate.peak


@pytest.mark.gpu_compiler
def test_fsdp_gathers_a_large_layer_in_one_collective(compiled):
    text = compiled("h100-2", {"fsdp": 2}, {"intermediate_size": 16384, "num_hidden_layers": 8}, 2)[2]
    in_loops = [step for step, runs in executed(parse(text), "ENTRY", 1, 1) if runs > 1]
    gathered = [step.written for step in in_loops if step.opcode == "all-gather-start"]
    assert max(gathered) >= 2 * 3 * 1024 * 16384


@pytest.mark.gpu_compiler
def test_merged_trees_compile_for_recurrent_layers_and_flash_with_no_spilled_register(compiled):
    step, _, text = compiled("a100-4", {"dp": 2, "sp": 2}, HYBRID, batch_size=8, micro=2, nodes=4096)
    assert "flash_forward" in text and step.register_spills == 0


@pytest.mark.gpu_compiler
@pytest.mark.skipif(has_triton(), reason="Mosaic GPU's kernels serve the versions of JAX that have no Triton")
@pytest.mark.parametrize(
    ("topology", "mesh"), [("a100", {}), ("rtx4090", {}), ("h100-2", {"ep": 2}), ("b200", {})]
)
def test_a_hybrid_mixture_has_each_mosaic_kernel_and_spills_no_register(compiled, topology, mesh):
    step, _, text = compiled(topology, mesh, HYBRID_MIXTURE, batch_size=2, attention="flash")
    kernels = "attention_(forward|queries|keys)|grouped_(matmul|outer)|recurrence_[a-z]+"
    assert len({found[0] for found in re.finditer(kernels, text)}) == 10
    assert step.register_spills == 0


@pytest.mark.gpu_compiler
def test_nf4_keeps_no_table_as_large_as_a_weight(compiled):
    tuning = Tuning("bfloat16", 4, Lora(16, 32.0, ("query", "up", "down")))
    step, estimate, _ = compiled("rtx4090", {}, {"intermediate_size": 16384}, 1, remat="full", tuning=tuning)
    assert step.peak_bytes < 1.2 * estimate.peak


@pytest.mark.gpu_compiler
def test_an_offloaded_h100_step_holds_no_moments_and_copies_none_on_the_host(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    model = architecture(**SMALL | {"num_hidden_layers": 64})
    work = Workload(model.config, 1024, 1, "bfloat16", "adamw", state_dtype="int8")
    layout = Layout(dict.fromkeys(AXES, 1), 1, "tiled", offload=True)
    step = compile_apart("h100", json.loads(json.dumps(dict(model.settings))), work, layout, tmp_path / "hlo")
    assert 4 < step.peak_bytes / work.parameters < 5.5
    # S(5) is the host's memory. A copy of a stack for each layer makes a step a hundred times as long.
    text = (tmp_path / "hlo").read_text()
    assert "S(5)} dynamic-update-slice(" in text and "S(5)} copy(" not in text


@pytest.mark.gpu_compiler
def test_an_h100_decodes_a_token_with_no_loop_and_no_copy_of_a_weight(monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    script = f"""
from edtrainer.jobs.doctor.synthetic import *
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.planning import chips
from edtrainer.planning import compiling
from edtrainer.planning import generation
from edtrainer.planning import compile_only_devices
from edtrainer.planning import workload as laid
machine, work = chips.parse_topology("h100"), workload({SMALL | {"model_type": "llama"}}, 1, 512, "bfloat16")
mesh = build_mesh({{}}, compile_only_devices.compile_only_devices(machine))
kernels = choose_kernels(work, laid.Layout(mesh.shape, 1, "none"), machine.chip, present=False)
decoder = Decoder(work.config, mesh, "bfloat16", kernels=kernels, tuning=Tuning("bfloat16"))
with compile_only_devices.compiling_for(mesh, machine.chip) as options:
    step, arguments = compiling.generation_programs(decoder, generation.Generation(1, 512, 64))[1]
    print(step.lower(*arguments).compile(options).as_text())
"""
    text = subprocess.check_output([sys.executable, "-c", script], env=os.environ | ENVIRONMENT, text=True)
    assert "cached_attention" in text and " while(" not in text and "f32[7168,1024]" not in text
    if jax.__version_info__ >= (0, 11):
        assert not re.search(r"bf16\[1,2048,1024\]", text[text.index("ENTRY") :])


@pytest.mark.gpu_compiler
def test_plan_compiles_for_a_gpu_with_no_driver(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    (tmp_path / "config.json").write_text(json.dumps(dict(architecture(**SMALL).settings)))
    options = {"topology": "b200-2", "seq_len": 2048, "compile": True, "out": tmp_path / "plan.yaml"}
    plan = edtrainer.plan(model=tmp_path, **options)
    assert plan.fits and plan.compiled_peak_bytes == pytest.approx(plan.estimated_peak_bytes, rel=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topology": "a100", "matmul_dtype": "fp8"}, "the a100 has no fp8 matmuls to use. Leave it out"),
        ({"topology": "v4-8", "matmul_dtype": "int8"}, "the v4 has no int8"),
        ({"topology": "v6e-4", "matmul_dtype": "fp8"}, "Pass --matmul-dtype int8"),
        ({"topology": "a100", "attention": "cudnn"}, "cudnn needs a Hopper"),
        ({"attention": "splash"}, "splash needs a TPU"),
        ({"topology": "gpu-24gb", "compile": True}, "must know which card"),
    ],
)
def test_what_a_chip_lacks_is_refused_by_name(tmp_path, options, message):
    (tmp_path / "config.json").write_text(json.dumps(dict(architecture().settings)))
    with pytest.raises(edtrainer.UserError, match=message):
        edtrainer.plan(model=tmp_path, out=tmp_path / "plan.yaml", **options)
