"""Which of a model's weights train, and in what form the others are held.

The arrays are named after the weight that they stand for:

    up                      the weight itself, frozen or trained
    up.codes, up.scales     the weight, quantised
    up.lora_a, up.lora_b    its adapter; with DoRA, also up.magnitude
    up.all                  the layers in which it trains in full, if not all do
    up.all@3-7              its part that trains in layers 3 to 7: all, the top half or the bottom half
    embedding.rows          the rows of `Tuning.tokens`, which train; and head.rows, if it is not tied
    score.all               a reward model's head, which trains whenever anything does
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from edtrainer.io.errors import UserError
from edtrainer.models.config import DecoderConfig
from edtrainer.models.layers.lora import Lora
from edtrainer.models.layers.weight import Role
from edtrainer.models.mtp_config import JOIN, MTP
from edtrainer.models.tuning.quantization import block_count, dequantize
from edtrainer.models.tuning.selection import Rank, overlay
from edtrainer.models.weights import Weight, describe_weights

PARTS = {Rank.ALL: "all", Rank.UP_1_2_PART: "top", Rank.LOWER_1_2_PART: "bottom"}
BITS = {"int8": 8, "nf4": 4, "none": None, None: None}
# The weights with a row for each token.
TABLES = frozenset(["embedding", "head"])
# Weights, each with some of its layers; none for a weight outside the layers.
Whole = tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Tuning:
    # The type of the model's own weights, which are then frozen. With None, all of them train.
    frozen_dtype: str | None = None
    # Of each value in the layers' frozen matrices.
    bits: int | None = None
    lora: Lora | None = None
    # Sparse training: (matrix, layer, rank). The head's layer is 0.
    parts: tuple[tuple[str, int, Rank], ...] = ()
    # Those whose rows in the embedding and the head train too, in ascending order.
    tokens: tuple[int, ...] = ()
    # What trains in full: beside an adapter, or as all that `freeze` leaves.
    whole: Whole = ()
    # Whether the weights include a vision tower's.
    images: bool = False
    # Whether the module for multi-token prediction trains: by adapters like the model's, or else in full.
    mtp: bool = False

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Read what `to_json` wrote. With no values, all weights train."""
        if not values:
            return cls()
        lora = values["lora"]
        if lora:
            lora = Lora(lora["rank"], lora["alpha"], tuple(lora["targets"]), lora["dropout"], lora["dora"])
        return cls(
            values["frozen_dtype"],
            values["bits"],
            lora,
            tuple((name, layer, Rank(rank)) for name, layer, rank in values["parts"]),
            tuple(values["tokens"]),
            tuple((name, tuple(layers)) for name, layers in values["whole"]),
            values.get("images", False),
            values.get("mtp", False),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the `tuning` of run.json. A change to it needs a migration in runs/migrations.py."""
        lora = None
        if self.lora:
            lora = {
                "rank": self.lora.rank,
                "alpha": self.lora.alpha,
                "targets": list(self.lora.targets),
                "dropout": self.lora.dropout,
                "dora": self.lora.dora,
            }
        return {
            "frozen_dtype": self.frozen_dtype,
            "bits": self.bits,
            "lora": lora,
            "parts": [[name, layer, int(rank)] for name, layer, rank in self.parts],
            "tokens": list(self.tokens),
            "whole": [[name, list(layers)] for name, layers in self.whole],
        } | {name: True for name in ("images", "mtp") if getattr(self, name)}

    def narrowed(self, dtype: str | None) -> Self:
        """With frozen weights in `dtype`, if that takes less memory."""
        return replace(self, frozen_dtype=dtype) if dtype and self.frozen_dtype == "float32" else self

    def quantizes(self, weight: Weight) -> bool:
        """A tower is small beside its language model, and loses more by rounding."""
        return bool(self.bits) and weight.role == "matrix" and not weight.vision

    def frozen(self, config: DecoderConfig) -> dict[str, Weight]:
        if not self.frozen_dtype:
            return {}
        weights: dict[str, Weight] = {}
        for name, weight in describe_weights(config).items():
            if (name, weight.layers) in self.whole or self._is_whole_mtp(name):
                continue
            if not self.quantizes(weight):
                weights[name] = weight if weight.exact else replace(weight, dtype=self.frozen_dtype)
                continue
            assert self.bits
            outputs = weight.shape[-2]
            if outputs * self.bits % 8:
                raise UserError(f"quantize: {name} has {outputs} outputs, and 4 bits need an even number.")
            codes = replace(weight, dtype="int8" if self.bits == 8 else "uint8")
            weights[f"{name}.codes"] = _with_outputs(codes, outputs * self.bits // 8)
            weights[f"{name}.scales"] = _with_outputs(weight, block_count(outputs))
        return weights

    def trained(self, config: DecoderConfig) -> dict[str, Weight]:
        whole = describe_weights(config)
        if not self.frozen_dtype:
            return whole
        weights = self._trained_parts(config, whole)
        for name, layers in self.whole:
            if layers == whole[name].layers:
                weights[name] = whole[name]
            else:
                weights[f"{name}.all"] = _in_layers(whole[name], layers)
        weights |= {name: weight for name, weight in whole.items() if self._is_whole_mtp(name)}
        if self.lora:
            of_mtp = [MTP + name for name in (*self.lora.targets, JOIN) if MTP + name in whole]
            for name in (*self.lora.targets, *of_mtp):
                if name not in weights:
                    weights |= self._adapter(name, whole[name])
        if self.tokens:
            for name in sorted(TABLES & whole.keys() - weights.keys()):
                rows = _with_outputs(whole[name], len(self.tokens))
                weights[f"{name}.rows"] = replace(rows, axes=(None, rows.axes[1]))
        if weights and config.score and "score" not in weights:
            weights["score.all"] = whole["score"]
        return weights

    def runs(self, config: DecoderConfig) -> list[range]:
        """Group the layers that train the same slices. Checkpoints name those arrays after these runs."""
        routed = config.experts.layers if config.experts else ()

        def kind(layer: int) -> tuple:
            return layer in routed, {(n, rank) for n, at, rank in self.parts if at == layer and n != "head"}

        starts = [next(layers) for _, layers in groupby(range(config.layers), kind)]
        return [range(*ends) for ends in pairwise([*starts, config.layers])]

    def _is_whole_mtp(self, name: str) -> bool:
        return self.mtp and not self.lora and name.startswith(MTP)

    def _adapter(self, name: str, weight: Weight) -> dict[str, Weight]:
        assert self.lora
        if in_full := dict(self.whole).get(name):
            weight = _in_layers(weight, [layer for layer in weight.layers if layer not in in_full])
        (*stack, outputs, inputs), (*stack_axes, by_output, by_input) = weight.shape, weight.axes

        def part(role: Role, *dimensions: tuple[int, str | None]) -> Weight:
            shape, axes = zip(*dimensions, strict=True)
            return Weight((*stack, *shape), (*stack_axes, *axes), role, weight.layers, vision=weight.vision)

        rank = (self.lora.rank, None)
        adapter = {
            f"{name}.lora_a": part(weight.role, rank, (inputs, by_input)),
            f"{name}.lora_b": part(weight.role, (outputs, by_output), rank),
        }
        if self.lora.dora:
            each = (inputs, by_input) if name == "embedding" else (outputs, by_output)
            adapter[f"{name}.magnitude"] = part("norm", each)
        return adapter

    def _trained_parts(self, config: DecoderConfig, whole: Mapping[str, Weight]) -> dict[str, Weight]:
        weights = {}
        runs = {run.start: run for run in self.runs(config)}
        for name, layer, rank in self.parts:
            if name == "head":
                part = _with_outputs(whole[name], len(rank.outputs(config.vocab)))
                weights[f"head.{PARTS[rank]}"] = part
            elif run := runs.get(layer):
                place = f"@{run[0]}-{run[-1]}"
                if bias := whole.get(f"{name}_bias"):
                    weights[f"{name}_bias.all{place}"] = _in_layers(bias, run)
                if rank in PARTS:
                    part = _with_outputs(whole[name], len(rank.outputs(whole[name].shape[-2])))
                    weights[f"{name}.{PARTS[rank]}{place}"] = _in_layers(part, run)
        return weights


def in_layer(name: str) -> str:
    """What an array is called within one layer."""
    return name.partition("@")[0]


def stands_for(name: str) -> str:
    return name.partition(".")[0]


def part_corner(config: DecoderConfig, name: str, part: Weight) -> list[int]:
    """Where in its weight's stack a part that trains begins."""
    whole = describe_weights(config)[stands_for(name)]
    corner = [0] * len(whole.shape)
    if part.layers:
        corner[0] = whole.layers.index(part.layers[0])
    if in_layer(name).endswith(".bottom"):
        corner[-2] = whole.shape[-2] - part.shape[-2]
    return corner


def assemble(arrays: Mapping[str, Array], name: str, dtype: Any) -> Array:
    """One layer's weight from the arrays that hold it, but for its adapter."""
    if f"{name}.all" in arrays:
        return arrays[f"{name}.all"].astype(dtype)
    if f"{name}.codes" in arrays:
        whole = dequantize(arrays[f"{name}.codes"], arrays[f"{name}.scales"]).astype(dtype)
    else:
        whole = arrays[name].astype(dtype, copy=False)
    for rank, part in PARTS.items():
        if f"{name}.{part}" in arrays:
            whole = overlay(whole, arrays[f"{name}.{part}"].astype(dtype), rank.outputs(len(whole)).start, 0)
    return whole


def with_token_rows(
    rows: Float[Array, "*ids hidden"],
    ids: Int[Array, "*ids"],
    tokens: tuple[int, ...],
    trained: Float[Array, "tokens hidden"],
) -> Float[Array, "*ids hidden"]:
    """Put the trained rows of `tokens` in place among `rows`. As a matmul, its gradient needs no scatter."""
    chosen = ids[..., None] == jnp.array(tokens)
    placed = jnp.matmul(chosen.astype(trained.dtype), trained, precision="highest")
    return jnp.where(chosen.any(-1, keepdims=True), placed, rows)


def _with_outputs(weight: Weight, count: int) -> Weight:
    return replace(weight, shape=(*weight.shape[:-2], count, weight.shape[-1]))


def _in_layers(weight: Weight, run: Sequence[int]) -> Weight:
    return replace(weight, shape=(len(run), *weight.shape[1:]), layers=tuple(run))
