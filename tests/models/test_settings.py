import pytest

from edtrainer.io.errors import UserError
from tests.helpers import architecture

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_scaling.short_factor"),
        ({"rope_parameters": {"rope_type": "axial"}}, "rope_parameters.rope_type"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        (
            {"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 5}},
            "rope_theta",
        ),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"rope_theta": None}, "rope_theta is null"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_refused_by_name(settings, named):
    with pytest.raises(UserError, match=named):
        architecture(**settings)


def test_settings_that_are_off_pass_and_unknown_ones_are_named(capsys):
    architecture(attention_dropout=0, sliding_window=None, rope_interleaved=False, use_cache=True)
    assert capsys.readouterr().err == ""
    architecture(something_new=3)
    assert "something_new" in capsys.readouterr().err


def test_both_spellings_of_rope_give_the_same_model():
    four = architecture(rope_theta=5e5, rope_scaling={"type": "llama3", **LLAMA3}).config
    five = architecture(rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}).config
    assert four == five != architecture(rope_theta=5e5).config != architecture().config
