"""The recurrent and convolutional families: meshes, random weights and precision."""

import jax
import numpy as np
import pytest

from edtrainer.io.errors import UserError
from edtrainer.models.families import read_architecture
from edtrainer.models.layers.lora import Lora
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.models.weights import random_params
from edtrainer.planning.chips import parse_topology
from edtrainer.planning.layouts import Constraints, rank_layouts
from edtrainer.planning.workload import Workload
from tests.helpers import mesh_of
from tests.models.families import FAMILIES
from tests.models.published import NANO_30B, NINE_B


def test_context_parallelism_that_would_split_a_recurrent_head_is_refused_and_never_chosen():
    config = read_architecture(NANO_30B, "config.json").config
    work, machine = Workload(config, 65536, 16, "bfloat16", "adamw"), parse_topology("v5p-128")
    meshes = [each.layout.mesh for each in rank_layouts(work, machine, Constraints())]
    assert {mesh["sp"] * mesh["tp"] for mesh in meshes} == {4, 8}
    with pytest.raises(
        UserError, match=r"mesh.sp=16 .* 8 Mamba groups. Set --mesh.sp to one of \[1, 2, 4, 8\]"
    ):
        rank_layouts(work, machine, Constraints({"sp": 16}))


def test_random_weights_start_the_recurrences_where_their_authors_do():
    delta, mamba = (
        jax.device_get(random_params(read_architecture(FAMILIES[name], name).config, mesh_of(), 0))
        for name in ("qwen3_5_text", "nemotron_h")
    )
    # The gated norm's scale is plain, among norms that add one to theirs.
    assert (delta["delta_norm"] == 1).all() and not delta["attention_norm"].any()
    assert (mamba["mamba_skip"] == 1).all() and (delta["step_offset"] == 1).all()
    for values, low, high in [
        (np.exp(delta["log_decay_rate"]), 0.01, 16),
        (np.exp(mamba["log_decay_rate"]), 1, 8),
        (np.log1p(np.exp(mamba["step_offset"])), 1e-3, 0.1),
    ]:
        assert low <= values.min() < values.max() <= high


def test_decay_rates_stay_float32_among_frozen_bfloat16_weights():
    """Qwen3.5's files hold these two in float32."""
    frozen = Tuning("bfloat16", lora=Lora(1, 1.0, ())).frozen(read_architecture(NINE_B, "9B").config)
    assert {"log_decay_rate", "delta_norm"} <= {
        name for name, each in frozen.items() if each.dtype == "float32"
    }
