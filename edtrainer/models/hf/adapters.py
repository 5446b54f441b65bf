"""Read and write LoRA adapters in PEFT's format."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from edtrainer.io.errors import UserError
from edtrainer.io.hub import is_hub_id, split_revision
from edtrainer.models.families import Architecture
from edtrainer.models.hf.export import json_bytes
from edtrainer.models.hf.loading import Index, Tensors, WeightSource
from edtrainer.models.hf.naming import ReadTensor
from edtrainer.models.hf.tensor_files import DTYPES, Safetensors
from edtrainer.models.hf.units import adaptable, peft_targets
from edtrainer.models.settings import Settings, read_json
from edtrainer.models.tuning.tuning import TABLES, Lora, Tuning, stands_for
from edtrainer.models.weights import Params

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TOKENS = "trainable_token_indices"
_SCORING, _SCORE = "SEQ_CLS", ("score.all", ())
# The tensors show which modules have an adapter; the rest matters only beside a setting that is refused.
_NO_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("inference_mode", "task_type", "auto_mapping", "peft_version", "lora_dropout", "ensure_weight_tying"),
    *("qalora_group_size", "megatron_core", "eva_config", "runtime_config"),
}


class AdapterConfig:
    def __init__(self, folder: Path) -> None:
        path = folder / ADAPTER_CONFIG
        settings = Settings(read_json(path), str(path))
        settings.choice("peft_type", ["LORA"], "LORA")
        settings.choice("bias", ["none"], "none")
        # The other ways to start also change the base model's weights.
        settings.choice("init_lora_weights", [True, False, "gaussian", "orthogonal", "eva"], True)
        self.base, self.rank = settings.get("base_model_name_or_path"), settings.count("r", 8)
        if not isinstance(self.base, str) or not self.base:
            settings.invalid("base_model_name_or_path", "the Hub id or the folder of the adapter's model")
        is_stabilised = settings.switch("use_rslora", False)
        self.alpha = settings.number("lora_alpha", 8) * (math.sqrt(self.rank) if is_stabilised else 1)
        if (revision := settings.get("revision")) and is_hub_id(self.base):
            self.base += f"@{revision}"
        self.tokens = _read_tokens(settings)
        self.has_score_head = settings.get("task_type") == _SCORING
        # PEFT lists both names that such a head may have.
        if self.has_score_head and not set(map(str, settings.get("modules_to_save", []))) <= {
            "score",
            "classifier",
        }:
            settings.refuse(
                "modules_to_save", "Merge the adapter with PEFT (merge_and_unload), and give that model."
            )
        for name in settings.unread():
            if name not in _NO_EFFECT and settings.get(name):
                settings.refuse(name, "Merge the adapter with PEFT (merge_and_unload), and give that model.")


def _read_tokens(settings: Settings) -> tuple[int, ...]:
    """The tokens whose rows the adapter holds, in the order of those rows."""
    value = settings.get(_TOKENS, [])
    lists = list(value.values()) if isinstance(value, dict) and value else [value]
    ids = lists[0]
    are_ids = isinstance(ids, list) and all(type(token) is int and 0 <= token < 2**24 for token in ids)
    if not are_ids or len(set(ids)) < len(ids) or any(other != ids for other in lists):
        settings.invalid(_TOKENS, "a list of distinct token ids, the same for each layer")
    return tuple(ids)


class Adapted(WeightSource):
    """A model's weights with an adapter merged in."""

    def __init__(self, base: WeightSource, folder: Path) -> None:
        self.base, self.architecture, self.is_remote = base, base.architecture, base.is_remote
        if not (folder / ADAPTER_WEIGHTS).exists():
            raise UserError(
                f"{folder}: no {ADAPTER_WEIGHTS} here. Pickled adapters (.bin) can run code when read: save "
                "it again with PEFT's save_pretrained."
            )
        self._files, config = Safetensors([folder / ADAPTER_WEIGHTS]), AdapterConfig(folder)
        possible = Lora(config.rank, config.alpha, tuple(adaptable(self.architecture)))
        tensors = _tensors(self.architecture, possible, config.tokens)
        self._names = {at: name for name, at in tensors if name in self._files.headers}
        used = {key.partition(".")[0] for key, _ in self._names}
        self.lora = Lora(config.rank, config.alpha, tuple(name for name in possible.targets if name in used))
        self._tokens, self._needs_head = config.tokens, config.has_score_head
        self._weights = Tuning("float32", lora=self.lora, tokens=config.tokens).trained(
            self.architecture.config
        )
        if problems := sorted(self._problems()):
            raise UserError(
                f"{folder}: this is not a plain LoRA adapter for the layers of {config.base}: "
                f"{'; '.join(problems[:3])}.\nCheck base_model_name_or_path in {ADAPTER_CONFIG}; or merge "
                "the adapter with PEFT (merge_and_unload), and give that model."
            )

    def tensor(self, name: str, index: Index, part: tuple[slice, ...] = ()) -> np.ndarray:
        if name == "score" and _SCORE in self._names:
            return self.adapter_tensor(*_SCORE)[part]
        tensor = self.base.tensor(name, index, part).astype(np.float32)
        if (f"{name}.rows", ()) in self._names:
            rows, columns = (*part, slice(None), slice(None))[:2]
            ids = range(self.architecture.config.vocab)[rows]
            for token, row in zip(self._tokens, self.adapter_tensor(f"{name}.rows", ()), strict=True):
                if token in ids:
                    tensor[ids.index(token)] = row[columns]
        if name not in self.lora.targets:
            return tensor
        outputs, inputs = part or (slice(None), slice(None))
        a, b = (self.adapter_tensor(f"{name}.lora_{side}", index) for side in "ab")
        return tensor + self.lora.scale * (b[outputs] @ a[:, inputs])

    def carried(self) -> Tensors:
        return self.base.carried()

    def trained(self, tuning: Tuning, mesh: Mesh) -> Params:
        """The adapter's own arrays, to train them further. `tuning` may add tokens to it."""
        arrays: Params = {}
        for key, weight in tuning.trained(self.architecture.config).items():
            if weight.layers:
                stack = np.stack([self.adapter_tensor(key, (at,)) for at in range(len(weight.layers))])
            else:
                stack = self.tensor(stands_for(key), ())[
                    list(tuning.tokens) if key.endswith(".rows") else ...
                ]
            arrays[key] = jax.make_array_from_callback(stack.shape, weight.sharding(mesh), stack.__getitem__)
        return arrays

    def adapter_tensor(self, key: str, index: Index) -> np.ndarray:
        # With both sides zero, a layer that has no adapter gets no gradient either, and stays as it is.
        if (key, index) not in self._names:
            return np.zeros(self._weights[key].shape[1:], np.float32)
        return self._files.read(self._names[key, index]).astype(np.float32)

    def _problems(self) -> Iterator[str]:
        headers = self._files.headers
        yield from (f"{name} has no place in the model" for name in headers.keys() - self._names.values())
        for (key, index), name in self._names.items():
            shape, expected = headers[name][0], self._weights[key].shape[len(index) :]
            if shape != expected or str(headers[name][1]) not in DTYPES:
                yield f"{name} is {headers[name][1]} of shape {shape}, not floats of shape {expected}"
            if index and any((key[:-1] + side, index) not in self._names for side in "ab"):
                yield f"{name} lacks its other half"
        if self._tokens and not any(key.endswith(".rows") for key, _ in self._names):
            yield f"it has {_TOKENS}, but not their rows"
        if self._needs_head and _SCORE not in self._names:
            yield "it is for sequence classification, but has no score head"
        if not headers:
            yield "it has no tensors"


def read_adapter(
    architecture: Architecture, lora: Lora, read: ReadTensor, tokens: Sequence[int] = ()
) -> dict[str, np.ndarray]:
    return {name: np.ascontiguousarray(read(*at)) for name, at in _tensors(architecture, lora, tokens)}


def adapter_files(
    architecture: Architecture,
    lora: Lora,
    base: str,
    tensors: Mapping[str, np.ndarray],
    config_files: Mapping[str, bytes] | None = None,
    tokens: Sequence[int] = (),
) -> dict[str, bytes]:
    """Return the files of a PEFT folder. `config_files` are those that go beside a model's weights."""
    base, revision = split_revision(base)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": peft_targets(architecture, lora.targets),
        "bias": "none",
        "fan_in_fan_out": architecture.family.transposed,
        "inference_mode": True,
    }
    config |= {"revision": revision} if revision else {}
    config |= {"task_type": _SCORING, "modules_to_save": ["score"]} if architecture.config.score else {}
    if tokens:
        config[_TOKENS] = {architecture.module(name, ()): list(tokens) for name in _tables(architecture)}
    weights = safetensors.numpy.save(dict(tensors), metadata={"format": "pt"})
    # With a config.json, transformers would take the folder for a whole model.
    beside = {name: content for name, content in (config_files or {}).items() if name != "config.json"}
    return beside | {ADAPTER_WEIGHTS: weights, ADAPTER_CONFIG: json_bytes(config)}


def _tables(architecture: Architecture) -> list[str]:
    return sorted(TABLES & architecture.weights.keys())


def _tensors(
    architecture: Architecture, lora: Lora, tokens: Sequence[int]
) -> Iterator[tuple[str, tuple[str, Index]]]:
    """PEFT's name for each tensor, with our array and the index in it."""
    for name in _tables(architecture) if tokens else ():
        module = architecture.module(name, ())
        yield f"base_model.model.{module}.token_adapter.trainable_tokens_delta", (f"{name}.rows", ())
    if architecture.config.score:
        yield "base_model.model.score.weight", _SCORE
    for name in lora.targets:
        for at in range(len(architecture.weights[name].layers)):
            for side in "ab":
                tensor = f"base_model.model.{architecture.module(name, (at,))}.lora_{side.upper()}.weight"
                yield tensor, (f"{name}.lora_{side}", (at,))
