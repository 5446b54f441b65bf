"""Images give the same result however a step is laid out, and only what was asked for trains."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import edtrainer
from edtrainer.config.tuning import TuningOptions
from edtrainer.hf.export.proof import Proof
from edtrainer.hf.source import ModelSource
from edtrainer.hf.tuning_choice import choose_tuning
from edtrainer.hf.weights.merging import read_merged
from edtrainer.hf.weights.writing import write_model
from edtrainer.hf.weights.written_weights import WrittenWeights
from edtrainer.kernels.masks import Tree
from edtrainer.models.decoder import Decoder
from edtrainer.models.families import read_architecture
from edtrainer.models.inputs import Inputs
from tests.exhaustive import exhaustive
from tests.helpers import mesh_of, noisy_params
from tests.models.towers.rows import Document, document, packed
from tests.models.towers.tiny import CONFIGS, processor_of, write_tiny


def config_of(name):
    return read_architecture(CONFIGS[name], "config.json").with_tower("config.json").config


def tuning_of(source, **options):
    return choose_tuning(TuningOptions(**options), source, lambda: "float32")


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_answers_that_share_an_image_in_a_tree_get_what_they_would_alone(name):
    processor, decoder = processor_of(name), Decoder(config_of(name), mesh_of())
    params = noisy_params(decoder.config, decoder.mesh)
    start, *ends = (
        document(processor, *parts, seed=seed)
        for seed, parts in enumerate([(2, (30, 11), 2), (1, (9, 14), 3), (5,)])
    )
    whole = [Document(np.concatenate([start.tokens, end.tokens]), start.images + end.images) for end in ends]
    expected = jax.jit(decoder.hidden)(params, *packed(processor, [[each] for each in whole]))

    tokens, segments, _, images = packed(processor, [[whole[0], ends[1]]])
    first, shared = len(whole[0].tokens), len(start.tokens)
    depths = [*range(first), *range(shared, len(whole[1].tokens))]
    positions = np.array([depths + [0] * (tokens.size - len(depths))], np.int32)
    inputs = Inputs(
        tokens, np.minimum(segments, 1), positions, tree=Tree.from_depths(positions), images=images
    )
    found = jax.jit(decoder.forward)(params, inputs)[0][0]
    np.testing.assert_allclose(found[:first], expected[0, :first], atol=1e-4)
    np.testing.assert_allclose(found[first : len(depths)], expected[1, depths[first:]], atol=1e-4)


@exhaustive
@pytest.mark.slow
def test_a_pipeline_gives_the_gradients_of_one_device():
    processor, config = processor_of("qwen3_vl"), config_of("qwen3_vl")
    rows = [[document(processor, 2, (30, 11), 3)], [document(processor, 4), document(processor, (9, 14), 2)]]
    batch = packed(processor, rows)

    def gradients(mesh):
        def loss(params):
            hidden = Decoder(config, mesh, remat="full").hidden(params, *batch)
            return jnp.sin(hidden[batch[1] > 0]).mean()

        return jax.device_get(jax.jit(jax.grad(loss))(noisy_params(config, mesh)))

    expected = gradients(mesh_of())
    assert np.abs(expected["vision_patches"]).max() > 1e-5
    for key, gradient in gradients(mesh_of(pp=2)).items():
        np.testing.assert_allclose(gradient, expected[key], atol=1e-5, rtol=1e-3, err_msg=key)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return ModelSource.open(str(write_tiny(tmp_path_factory.mktemp("tower"), "qwen3_vl_moe"))).with_tower()


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
@pytest.mark.parametrize("train_tower", [None, True])
def test_the_projector_trains_and_the_tower_only_if_asked(source, lora, train_tower):
    trained = tuning_of(source, lora=lora, train_tower=train_tower).trained(source.architecture.config)
    end = ".lora_a" if lora else ""
    assert {f"projector_down{end}", f"query{end}"} <= trained.keys()
    assert (f"vision_qkv{end}" in trained) == any(name.startswith("vision_") for name in trained)
    assert (f"vision_qkv{end}" in trained) == bool(train_tower)


def test_qlora_leaves_the_tower_and_the_projector_unrounded(source):
    frozen = tuning_of(source, lora={"rank": 2}, quantize="nf4").frozen(source.architecture.config)
    assert {"query.codes", "vision_qkv", "projector_down"} <= frozen.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_tower": True, "freeze": ["*visual*"]}, "freeze leaves all of the tower frozen"),
        ({"train_tower": True, "lora": {"rank": 2, "targets": ["q_proj"]}}, "lora.targets leaves all"),
        ({"freeze": ["*language_model*", "*merger*", "lm_head*"]}, "leaves only the vision tower"),
    ],
)
def test_options_that_contradict_each_other_about_the_tower_are_refused(source, options, message):
    with pytest.raises(edtrainer.UserError, match=message):
        tuning_of(source, **options)


@pytest.mark.usefixtures("one_device")
def test_the_read_back_notices_an_export_that_lacks_what_the_tower_learned(source, tmp_path):
    architecture, random = source.architecture, np.random.default_rng(0)
    tuning = tuning_of(source, lora={"rank": 2}, train_tower=True)
    arrays = jax.device_get(source.weights().frozen(tuning, mesh_of()))
    for name, weight in tuning.trained(architecture.config).items():
        arrays[name] = random.normal(0, 0.2, weight.shape).astype("float32")
    proof = Proof(architecture, tuning, None)
    expected = proof.trainer_logits(lambda name, index: arrays[name][index])

    def check(folder, tuning):
        read = read_merged(architecture.config, tuning, lambda name, index: arrays[name][index])
        written = WrittenWeights(architecture, read)
        folder.mkdir()
        write_model(folder, architecture, source.config_files(None), written.read)
        return proof.check_model(folder, written, expected)

    assert "and an image" in check(tmp_path / "whole", tuning)
    others = tuple(name for name in tuning.lora.targets if not name.startswith("vision_"))
    with pytest.raises(edtrainer.RunFailed, match="logits differ"):
        check(tmp_path / "partial", replace(tuning, lora=replace(tuning.lora, targets=others)))
