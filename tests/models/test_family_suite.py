"""Every model type beside transformers. `-k "[llama]"` picks one."""

import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pytest

import edtrainer
from edtrainer.hf.adapters.files import adapter_files
from edtrainer.hf.adapters.peft_layout import read_adapter
from edtrainer.hf.source import ModelSource
from edtrainer.hf.weights.merging import read_merged
from edtrainer.hf.weights.units import adaptable, find_targets
from edtrainer.hf.weights.writing import write_model
from edtrainer.io.folders import write_files
from edtrainer.models.decoder import Decoder
from edtrainer.models.families import read_architecture
from edtrainer.models.kv_cache import advance, empty_cache
from edtrainer.models.layers.lora import Lora
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.objectives.language_model import LanguageModel
from edtrainer.objectives.policy import Policy
from edtrainer.planning.layouts import mesh_problem
from edtrainer.planning.workload import Workload
from edtrainer.sharding.mesh import AXES
from tests.exhaustive import exhaustive_case, exhaustive_if
from tests.helpers import mesh_of
from tests.models.families import EVERY_BLOCK, FAMILIES, PLAIN, RELATIVES, auto_class, transformers_model

pytestmark = pytest.mark.reference

# Each row's documents. They cross the chunks of recurrent layers, and the halves of context parallelism.
LENGTHS, SEQ = [[70, 1, 65], [5, 100], [136], [3, 29, 2]], 136
DOCUMENTS = [
    (row, slice(end - length, end))
    for row, lengths in enumerate(LENGTHS)
    for length, end in zip(lengths, np.cumsum(lengths), strict=True)
]
BATCH = {name: np.zeros((len(LENGTHS), SEQ), np.int32) for name in ("segments", "positions")}
BATCH["tokens"] = np.random.default_rng(0).integers(2, 250, (len(LENGTHS), SEQ), np.int32)
BATCH["targets"], BATCH["weights"] = np.roll(BATCH["tokens"], -1, 1), np.zeros((len(LENGTHS), SEQ), "float32")
for row, span in DOCUMENTS:
    BATCH["segments"][row, span] = BATCH["segments"][row].max() + 1
    BATCH["positions"][row, span] = range(span.stop - span.start)
    BATCH["weights"][row, span.start : span.stop - 1] = 1
REAL = BATCH["segments"] > 0


@dataclass
class Tiny:
    name: str
    model: Any
    folder: Path
    source: ModelSource

    def export(self, folder, read):
        """Write these weights as we would after training, and load them in transformers."""
        folder.mkdir()
        files, carried = self.source.config_files(None), self.source.weights().carried()
        write_model(folder, self.source.architecture, files, read, carried=carried)
        model, report = auto_class(FAMILIES[self.name]).from_pretrained(
            folder, output_loading_info=True, **PLAIN
        )
        family = self.source.architecture.family
        assert type(model) is type(self.model) and model.config.architectures == [family.class_name]
        assert type(model).__name__ == (family.runs_as or family.class_name)
        assert not any(report.values()), report
        return model


# These are much like others. In CI, test_transformers_4.py still compares the logits of most.
ALIKE = RELATIVES | {
    "mistral",
    "qwen2",
    "glm4_moe",
    "glm4_moe_lite",
    "gemma3_text",
    "gemma4_unified",
    "smolvlm",
}
ALIKE |= {"qwen3_vl_moe", "qwen2_5_vl", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_moe_text"}
ALIKE |= {"lfm2_moe", "mistral4", "ministral3", "idefics3", "qwen3_moe", "smollm3"}


@pytest.fixture(
    scope="module", params=[exhaustive_case(name) if name in ALIKE else name for name in FAMILIES]
)
def tiny(request, tmp_path_factory):

    folder = tmp_path_factory.mktemp(request.param)
    model = transformers_model(FAMILIES[request.param], folder)
    yield Tiny(request.param, model, folder, ModelSource.open(str(folder)))
    advance.clear_cache()
    shutil.rmtree(folder)


def ours(decoder, trained, frozen):
    """Return the real tokens' logits, the training loss and its gradients, from packed rows."""

    def loss_and_logits(trained, frozen, batch):
        model = Policy(decoder, frozen | trained, batch)
        terms = {**LanguageModel().loss(model, batch).losses, **model.terms(True).losses}
        return sum(term.total / term.weight for term in terms.values()), model.logits(model.hidden)

    step = jax.jit(jax.value_and_grad(loss_and_logits, has_aux=True))
    (loss, logits), gradients = jax.device_get(step(trained, frozen, BATCH))
    return logits[REAL], loss, gradients


def theirs(model, tiny):
    """Return the same logits and loss, from each document alone."""
    import torch

    config = tiny.model.config.get_text_config()
    balance = getattr(sys.modules[type(tiny.model).__module__], "load_balancing_loss_func", None)
    routed = {"output_router_logits": True} if balance and hasattr(config, "router_aux_loss_coef") else {}
    tokens = torch.tensor(BATCH["tokens"]).long()
    outputs = [model(input_ids=tokens[row, None, span], use_cache=False, **routed) for row, span in DOCUMENTS]
    logits = torch.cat([output.logits[0] for output in outputs])
    losses = torch.nn.functional.cross_entropy(logits, tokens.roll(-1, 1)[REAL], reduction="none")
    loss = losses[BATCH["weights"][REAL] > 0].mean()
    for row, lengths in enumerate(LENGTHS) if routed else ():
        routers = [out.router_logits for out, (at, _) in zip(outputs, DOCUMENTS, strict=True) if at == row]
        layers = tuple(map(torch.cat, zip(*routers, strict=True)))
        share = config.router_aux_loss_coef * sum(lengths) / REAL.sum()
        loss = loss + share * balance(layers, layers[0].shape[-1], config.num_experts_per_tok)
    return logits.detach().numpy(), loss


def assert_close(got, expected, name=""):
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0, err_msg=name)


def problem_with(config, **sizes):
    return mesh_problem(Workload(config, SEQ, 4, "float32", None), dict.fromkeys(AXES, 1) | sizes, 1)


def test_a_packed_and_sharded_step_and_its_export_match(tiny, tmp_path):
    config = tiny.source.architecture.config
    sizes = dict.fromkeys(("tp", "sp", "ep" if config.experts else "fsdp"), 2)
    assert problem_with(config, **sizes) is None
    decoder = Decoder(config, mesh_of(**{} if tiny.name in RELATIVES else sizes), remat="selective")
    params = tiny.source.weights().params(decoder.mesh)

    logits, loss, gradients = ours(decoder, params, {})
    expected, their_loss = theirs(tiny.model, tiny)
    assert_close(logits, expected)
    assert_close(loss, their_loss.item())

    # After a step of SGD at rate 1, the export differs from the model by the gradients and by nothing else.
    their_loss.backward()
    stepped = {name: np.asarray(param) - gradients[name] for name, param in params.items()}
    after = tiny.export(tmp_path / "export", lambda name, index: stepped[name][index]).state_dict()
    for name, before in tiny.model.state_dict(keep_vars=True).items():
        if before.grad is None:
            np.testing.assert_array_equal(after[name], before.detach(), name)
        else:
            assert_close(before.detach() - after[name], before.grad, name)
    assert ModelSource.open(str(tmp_path / "export")).weights().architecture.config == config


def test_greedy_generation_matches(tiny):
    import torch

    if tiny.name in RELATIVES:
        pytest.skip("It decodes as its relative does.")
    decoder, new = Decoder(tiny.source.architecture.config, mesh_of()), 8
    params, starts, chunk = tiny.source.weights().params(decoder.mesh), np.array([0, 39, 78], np.int32), 40
    cache, prompts = empty_cache(decoder, 3, 2 * chunk + new), BATCH["tokens"][:3, : 2 * chunk]
    for slot in 0, chunk:
        logits, cache = advance(decoder, params, cache, prompts[:, slot : slot + chunk], slot, starts)
    steps = [np.asarray(logits)]
    for slot in range(2 * chunk, 2 * chunk + new - 1):
        tokens = steps[-1].argmax(-1)[:, None].astype(np.int32)
        logits, cache = advance(decoder, params, cache, tokens, slot, starts)
        steps.append(np.asarray(logits))

    how = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    for prompt, start, logits in zip(prompts, starts, np.stack(steps, 1), strict=True):
        ids = torch.tensor(prompt[None, start:]).long()
        answer = tiny.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **how)
        assert logits.argmax(-1).tolist() == answer.sequences[0, -new:].tolist()
        assert_close(logits, torch.cat(answer.logits))


def test_an_adapter_and_qlora_match_peft_on_the_same_weights(tiny, tmp_path):
    import peft
    import torch

    exhaustive_if(tiny.name in {"gemma4", "nemotron_h", "qwen4", "qwen3_next", "olmo_hybrid", "lfm3"})
    architecture, mesh, random = tiny.source.architecture, mesh_of(), np.random.default_rng(0)
    config = architecture.config
    routed = ["experts", adaptable(architecture)["router"]] if "router" in architecture.weights else []
    lora = Lora(3, 5.0, find_targets(architecture, ["all-linear", *routed]))
    decoder = Decoder(config, mesh, tuning=Tuning("float32", 4 if tiny.name in EVERY_BLOCK else None, lora))
    frozen = jax.device_get(tiny.source.weights().frozen(decoder.tuning, mesh))
    trained = {name: random.normal(0, 0.1, w.shape).astype("float32") for name, w in decoder.trained.items()}

    def reader(arrays):
        return lambda name, index: arrays[name][index]

    merged = tiny.export(tmp_path / "merged", read_merged(config, decoder.tuning, reader(frozen | trained)))
    base = tiny.export(
        tmp_path / "base", read_merged(config, replace(decoder.tuning, lora=None), reader(frozen))
    )
    tensors = read_adapter(architecture, decoder.tuning, reader(trained))
    write_files(tmp_path, adapter_files(architecture, decoder.tuning, str(tmp_path / "base"), tensors))
    adapted = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).eval()
    with torch.no_grad():
        ids = torch.tensor(BATCH["tokens"][:1, :20]).long()
        assert_close(*(model(input_ids=ids, use_cache=False).logits for model in (merged, adapted)))
    if tiny.name not in EVERY_BLOCK:
        return

    (logits, _, gradients), (expected, loss) = ours(decoder, trained, frozen), theirs(adapted, tiny)
    assert_close(logits, expected)
    loss.backward()
    got = read_adapter(architecture, decoder.tuning, reader(gradients))
    wanted = {n.replace(".default", ""): p.grad for n, p in adapted.named_parameters() if p.requires_grad}
    assert got.keys() == wanted.keys()
    for name, gradient in got.items():
        # PEFT would also train the blocks between the experts' gate and up, which we hold at 0.
        assert_close(gradient, wanted[name] * (tensors[name] != 0), name)


def test_the_config_reads_the_same_as_saved_and_is_planned_or_refused_by_axis(tiny, tmp_path, capsys):
    config = tiny.source.architecture.config
    assert read_architecture(FAMILIES[tiny.name], "config.json").config == config
    plan = edtrainer.plan(
        model=str(tiny.folder), topology="v5p-16", seq_len=128, out=str(tmp_path / "p.yaml")
    )
    assert plan.fits and plan.flops > 0
    assert "not part of" not in capsys.readouterr().err
    for axis in ("tp", "sp", "ep"):
        assert f"mesh.{axis}=7" in problem_with(config, **{axis: 7})
