import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from edtrainer.io.errors import UserError
from edtrainer.io.files import write_files
from edtrainer.models.hf.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_files, read_adapter
from edtrainer.models.hf.naming import Naming
from edtrainer.models.tuning.tuning import Lora, Tuning
from edtrainer.pretrained.source import ModelSource
from tests.helpers import architecture, write_weights
from tests.models.families import FAMILIES, transformers_model

A = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"


@pytest.mark.reference
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "mistral",
            {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True},
        ),
        ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("phi3", {"target_modules": "all-linear"}),
    ],
)
def test_a_peft_adapter_merges_as_peft_merges_it_and_is_written_back(tmp_path, family, settings):
    import peft
    from transformers import AutoModelForCausalLM

    transformers_model(FAMILIES[family], tmp_path / "base")
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config).save_pretrained(
        tmp_path / "theirs"
    )
    source = ModelSource.open(str(tmp_path / "theirs"))
    model, weights = source.architecture, source.weights()
    tensors = read_adapter(model, weights.lora, weights.adapter_tensor)
    (tmp_path / "ours").mkdir()
    write_files(tmp_path / "ours", adapter_files(model, weights.lora, str(tmp_path / "base"), tensors))
    for adapter in "theirs", "ours":
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / adapter)
        expected = loaded.merge_and_unload().state_dict()
        naming = Naming.published(model)
        for tensor in naming.sources:
            np.testing.assert_allclose(naming.gather(tensor, weights.tensor), expected[tensor], atol=1e-5)


@pytest.fixture
def adapter(tmp_path):
    model, lora = architecture(), Lora(2, 4.0, ("query",))
    shapes = Tuning("float32", lora=lora).trained(model.config)
    tensors = read_adapter(model, lora, lambda name, index: np.ones(shapes[name].shape[1:], np.float32))
    write_files(tmp_path, adapter_files(model, lora, str(write_weights(tmp_path / "base")), tensors))
    return tmp_path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"r": 4}, r"not floats of shape \(4, 32\)"),
        ({"base_model_name_or_path": "/no/such/model"}, "If it has moved"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
    ],
)
def test_an_adapter_that_is_not_plain_lora_is_refused(adapter, change, message):
    path = adapter / ADAPTER_CONFIG
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        ModelSource.open(str(adapter)).weights()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(A), "lacks its other half"),
        (lambda tensors: tensors.update({A.replace(".1.", ".7."): tensors[A]}), "has no place"),
        (lambda tensors: tensors.clear(), "no tensors"),
    ],
)
def test_no_tensor_of_an_adapter_is_passed_over(adapter, change, message):
    tensors = load_file(adapter / ADAPTER_WEIGHTS)
    change(tensors)
    save_file(tensors, adapter / ADAPTER_WEIGHTS)
    with pytest.raises(UserError, match=message):
        ModelSource.open(str(adapter)).weights()
