import pytest

from edtrainer.models.families import read_architecture
from edtrainer.planning.chips import parse_topology
from edtrainer.planning.layouts import Constraints, rank_layouts
from edtrainer.planning.workload import Workload
from tests.models.families import auto_class
from tests.models.published import PUBLISHED
from tests.planning.test_tpu_lowering import lowered


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_its_parameter_count_with_no_warning(name, capsys):
    settings, count = PUBLISHED[name]
    weights = read_architecture(settings, name).weights
    assert sum(weight.size for weight in weights.values() if not weight.fixed) == count
    assert not capsys.readouterr().err


@pytest.mark.reference
@pytest.mark.parametrize("name", PUBLISHED)
def test_transformers_counts_the_same(name):
    import copy

    import torch
    from transformers import AutoConfig

    settings, count = PUBLISHED[name]
    with torch.device("meta"):
        model = auto_class(settings).from_config(AutoConfig.for_model(**copy.deepcopy(settings)))
    assert sum(each.numel() for each in {*model.get_decoder().parameters(), model.lm_head.weight}) == count


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-4-E2B", "gemma-4-26B-A4B"])
def test_gemma_4_is_planned_and_lowers_for_a_tpu_in_bfloat16(name):
    work = Workload(read_architecture(PUBLISHED[name][0], name).config, 4096, 32, "bfloat16", "adamw")
    machine = parse_topology("v5p-64")
    best = rank_layouts(work, machine, Constraints())[0]
    assert best.fits and "splash_mha" in lowered(machine.chip, work, best.layout)
