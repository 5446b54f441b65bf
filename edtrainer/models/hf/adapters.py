"""Read and write LoRA adapters in PEFT's format."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from edtrainer.io.errors import UserError
from edtrainer.io.terminal import warn
from edtrainer.models.families import Architecture
from edtrainer.models.hf.export import json_bytes
from edtrainer.models.hf.loading import Index, Tensors, WeightSource
from edtrainer.models.hf.naming import ReadTensor
from edtrainer.models.hf.tensor_files import DTYPES, Safetensors
from edtrainer.models.hf.units import adaptable, peft_targets
from edtrainer.models.settings import Settings, read_json
from edtrainer.models.tuning.tuning import Lora, Tuning
from edtrainer.models.weights import Params

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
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
        if revision := settings.get("revision"):
            warn(f"{path}: revision {revision!r} is passed over, and the newest {self.base} is used.")
        for name in settings.unread():
            if name not in _NO_EFFECT and settings.get(name):
                settings.refuse(name, "Merge the adapter with PEFT (merge_and_unload), and give that model.")


class Adapted(WeightSource):
    """A model's weights with an adapter merged in."""

    def __init__(self, base: WeightSource, folder: Path) -> None:
        self.base, self.architecture = base, base.architecture
        if not (folder / ADAPTER_WEIGHTS).exists():
            raise UserError(
                f"{folder}: no {ADAPTER_WEIGHTS} here. Pickled adapters (.bin) can run code when read: save "
                "it again with PEFT's save_pretrained."
            )
        self._files, config = Safetensors([folder / ADAPTER_WEIGHTS]), AdapterConfig(folder)
        possible = Lora(config.rank, config.alpha, tuple(adaptable(self.architecture)))
        tensors = _tensors(self.architecture, possible)
        self._names = {at: name for name, at in tensors if name in self._files.headers}
        used = {key.partition(".")[0] for key, _ in self._names}
        self.lora = Lora(config.rank, config.alpha, tuple(name for name in possible.targets if name in used))
        self._weights = Tuning("float32", lora=self.lora).trained(self.architecture.config)
        if problems := sorted(self._problems()):
            raise UserError(
                f"{folder}: this is not a plain LoRA adapter for the layers of {config.base}: "
                f"{'; '.join(problems[:3])}.\nCheck base_model_name_or_path in {ADAPTER_CONFIG}; or merge "
                "the adapter with PEFT (merge_and_unload), and give that model."
            )

    def tensor(self, name: str, index: Index, part: tuple[slice, ...] = ()) -> np.ndarray:
        tensor = self.base.tensor(name, index, part).astype(np.float32)
        if name not in self.lora.targets:
            return tensor
        outputs, inputs = part or (slice(None), slice(None))
        a, b = (self.adapter_tensor(f"{name}.lora_{side}", index) for side in "ab")
        return tensor + self.lora.scale * (b[outputs] @ a[:, inputs])

    def carried(self) -> Tensors:
        return self.base.carried()

    def trained(self, mesh: Mesh) -> Params:
        """The adapter's own arrays, to train them further."""
        arrays: Params = {}
        for key, weight in self._weights.items():
            stack = np.stack([self.adapter_tensor(key, (at,)) for at in range(len(weight.layers))])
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
            shape, expected = headers[name][0], self._weights[key].shape[1:]
            if shape != expected or str(headers[name][1]) not in DTYPES:
                yield f"{name} is {headers[name][1]} of shape {shape}, not floats of shape {expected}"
            if any((key[:-1] + side, index) not in self._names for side in "ab"):
                yield f"{name} lacks its other half"
        if not headers:
            yield "it has no tensors"


def read_adapter(architecture: Architecture, lora: Lora, read: ReadTensor) -> dict[str, np.ndarray]:
    return {name: np.ascontiguousarray(read(*at)) for name, at in _tensors(architecture, lora)}


def adapter_files(
    architecture: Architecture,
    lora: Lora,
    base: str,
    tensors: Mapping[str, np.ndarray],
    config_files: Mapping[str, bytes] | None = None,
) -> dict[str, bytes]:
    """Return the files of a PEFT folder. `config_files` are those that go beside a model's weights."""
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
    weights = safetensors.numpy.save(dict(tensors), metadata={"format": "pt"})
    # With a config.json, transformers would take the folder for a whole model.
    beside = {name: content for name, content in (config_files or {}).items() if name != "config.json"}
    return beside | {ADAPTER_WEIGHTS: weights, ADAPTER_CONFIG: json_bytes(config)}


def _tensors(architecture: Architecture, lora: Lora) -> Iterator[tuple[str, tuple[str, Index]]]:
    """PEFT's name for each tensor, with our array and the index in it."""
    for name in lora.targets:
        for at in range(len(architecture.weights[name].layers)):
            for side in "ab":
                tensor = f"base_model.model.{architecture.module(name, (at,))}.lora_{side.upper()}.weight"
                yield tensor, (f"{name}.lora_{side}", (at,))
