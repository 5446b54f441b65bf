"""A whole train step lowers for each TPU generation, Mosaic kernels included. This needs no libtpu."""

import re

import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

from edtrainer.models.decoder import Decoder
from edtrainer.objectives.program import train_program
from edtrainer.optimizers.rule import UpdateRule
from edtrainer.planning.chips import CHIPS
from edtrainer.planning.kernels import choose_kernels
from edtrainer.planning.workload import Layout, Workload
from tests.helpers import architecture

SETTINGS = {"hidden_size": 512, "intermediate_size": 1024, "model_type": "mixtral", "num_local_experts": 4}


@pytest.mark.parametrize(
    "name", ["v6e", *(pytest.param(name, marks=pytest.mark.slow) for name in ("v4", "v5e", "v5p", "tpu7x"))]
)
def test_two_slices_lower_with_splash_megablox_and_eight_bit_matmuls(name):
    chip, config = CHIPS[name], architecture(**SETTINGS).config
    sizes = {"dp": 2, "fsdp": 2, "ep": 2, "sp": 1, "tp": 1}
    device = AbstractDevice(chip.kinds[0], chip.cores // chip.devices, "tpu")
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * 5, abstract_device=device)
    work = Workload(config, 4096, 16, "bfloat16", "adamw", matmul_dtype=next(iter(chip.matmul_dtypes), None))
    kernels = choose_kernels(work, Layout(sizes, 1, "selective"), chip, present=False)
    program = train_program(
        Decoder(config, mesh, "bfloat16", "selective", kernels), UpdateRule(), 16, 4096, 2
    )
    with use_abstract_mesh(mesh):
        traced = program.step.trace(program.state, program.frozen, program.batch)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count('kernel_name = "splash_mha') == 3 and "gmm" in text
    assert bool(re.search(r"dot_general.*x(i8|f8E4M3FN)>", text)) == (name != "v4")
