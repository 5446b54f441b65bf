"""Estimate one chip's peak memory during a step, from shapes alone."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp

from edtrainer.config.rows import BATCH_DTYPES
from edtrainer.config.update_rule import OPTIMIZERS, state_bytes
from edtrainer.io.errors import UserError
from edtrainer.kernels.cross_entropy import chunk_tokens
from edtrainer.kernels.cudnn import documents_per_round
from edtrainer.kernels.experts import is_routed, round_rows
from edtrainer.models.layers.experts import Experts
from edtrainer.models.layers.interface import Layer
from edtrainer.models.layers.stateful import Recurrent
from edtrainer.models.pipeline import WITHIN_A_STAGE
from edtrainer.models.remat import OFFLOADING, TILED, tile_count
from edtrainer.models.tuning.tuning import stands_for
from edtrainer.models.weights import Weight, working_dtypes
from edtrainer.planning.chips import GIB, Chip
from edtrainer.planning.generation import Generation
from edtrainer.planning.images import image_bytes
from edtrainer.planning.kernels import expected_attention
from edtrainer.planning.pipelines import pipeline_costs
from edtrainer.planning.workload import Layout, Workload
from edtrainer.sharding.mesh import AXES, batch_shards, stage_count
from edtrainer.sharding.rules import STORAGE_AXES, compute_spec, shard_count

# Of a chip's memory, what generation may fill; and the answers at a time past which a device gains no speed.
_GENERATION_SHARE, _MOST_ROWS = 0.8, {"cpu": 64, "gpu": 512, "tpu": 512}


@dataclass(frozen=True)
class Memory:
    """Bytes on one chip at the step's peak."""

    weights: int
    optimizer: int
    gradients: int
    # With the working space of one layer, or of the loss.
    activations: int

    @property
    def peak(self) -> int:
        return self.weights + self.optimizer + self.gradients + self.activations


def estimate_memory(work: Workload, layout: Layout, chip: Chip) -> Memory:
    """An evaluation's KV cache has the room of the gradients and the activations."""
    memory = _estimate(work, layout, chip)[0]
    room = _GENERATION_SHARE * chip.memory - memory.weights - memory.optimizer
    for answers in work.evaluated:
        _, needed = _fitted(work, layout, chip, answers, room)
        if needed > room:  # The prompts may be far shorter than their bound.
            needed = max(int(room), _fitted(work, layout, chip, answers._replace(longest_prompt=1), room)[1])
        memory = replace(memory, activations=max(memory.activations, needed - memory.gradients))
    return memory


def answers_that_fit(work: Workload, layout: Layout, chip: Chip, answers: Generation) -> int:
    """Return how many of these answers an evaluation can generate at a time. Raises if none fits."""
    memory = _estimate(work, layout, chip)[0]
    held = memory.weights + memory.optimizer
    rows, needed = _fitted(work, layout, chip, answers, _GENERATION_SHARE * chip.memory - held)
    if held + needed > chip.memory:
        raise UserError(
            f"This does not fit: answering a prompt of {answers.longest_prompt:,} tokens with up to "
            f"{answers.new_tokens:,} takes an estimated {needed / GIB:,.1f} GiB on each device, which has "
            f"{(chip.memory - held) / GIB:,.1f} GiB left. Lower --scoring.max-new-tokens or "
            "--samples.max-new-tokens, or shorten the prompts."
        )
    return rows


def checkpoint_bytes(work: Workload) -> int:
    """Count the trained weights and their optimizer state, over all chips."""
    trained, _, moments, _ = _state(work, tuple(dict.fromkeys(AXES, 1).items()))
    return trained + moments


def fitted_generation(work: Workload, layout: Layout, chip: Chip) -> Generation:
    """Return the sizes of generation, with as many answers at a time as there is room for."""
    assert work.generation
    return work.generation._replace(batch_size=_estimate(work, layout, chip)[1])


def _estimate(work: Workload, layout: Layout, chip: Chip) -> tuple[Memory, int]:
    config, value = work.config, work.value_bytes
    sizes, platform = layout.mesh, chip.platform
    trained, frozen, moments, largest = _state(work, tuple(sizes.items()))
    tokens = layout.tokens(work.seq_len) // sizes["sp"]
    all_kept, layer = _in_layers(work, layout, chip)

    table = (work.weights | work.frozen)[config.head_name]
    head = _used(table, sizes)
    logits = 8 * chunk_tokens(tokens, platform, layout.remat) * head // config.width
    # A frozen head that needs neither gathering nor casting is read in place.
    in_place = table.dtype == work.dtype and _stored(table, sizes) == value * head
    loss = logits + (0 if in_place and not work.trained_head else value) * head
    if any(stands_for(name) == config.head_name and not name.endswith(".rows") for name in work.trained):
        loss += 4 * head  # Its gradient.
    forward = 4 * head + logits
    if teacher := work.teacher:
        # Its layers run first, and leave their last hidden states. Its head and logits are live in the loss.
        its_loss = 2 * logits + value * (
            _used(teacher.weights["embedding"], sizes) + 2 * tokens * teacher.config.width
        )
        loss, forward = loss + its_loss, forward + its_loss
    for theirs in (estimate_memory(other, layout, chip) for other in work.others.values()):
        frozen += theirs.weights
        loss, forward = max(loss, theirs.activations), max(forward, theirs.activations)
    if config.mtp:
        # Its layer keeps only its inputs, and is no part of a pipeline. Its loss has the model's logits too.
        tiles = tile_count(layout.nodes or work.seq_len, sizes) if layout.remat in TILED else 1
        its_layer = _working_set(work, sizes, chip, tokens, tiles, config.mtp.blocks(config))
        loss = max(loss + logits, its_layer) + 4 * value * tokens * config.width
    if layout.nodes:
        merged = _merged_bytes(work, layout)
        loss += merged
        forward += merged
    if work.objective.needs_start:
        frozen += trained
    copies, stage_sums = _for_stages(work, sizes)
    images = image_bytes(work, layout)
    held = copies + images.kept
    if work.optimizer is None:
        return Memory(trained + frozen, 0, 0, held + max(layer // 2, forward, images.working)), 0
    sums = stage_sums + trained * (layout.micro_batches(work.batch_size) > 1)
    # Muon orthogonalises a stack of matrices at a time, after the activations are gone.
    update = 3 * largest if work.optimizer == "muon" else 0
    if layout.offload:
        moved = offloaded_bytes(work, tuple(sizes.items()))
        trained, moments, update = trained - moved.narrowed, moments - moved.moments, moved.largest
    gradients = trained + sums
    # A GPU gathers the next layers' weights, and scatters the last one's gradients, while it computes.
    is_gathered = platform == "gpu" and any(sizes[axis] > 1 for axis in STORAGE_AXES)
    in_flight = 3 * is_gathered * value * max(_layer_weights(work, sizes, kind) for kind in work.kinds)
    activations, rows = max(held + max(all_kept + max(layer, loss), images.working) + in_flight, update), 0
    if answers := work.generation:
        # Generation has the room of the gradients and the activations.
        room = _GENERATION_SHARE * chip.memory - trained - frozen - moments
        shards, asked = batch_shards(sizes), work.objective.rl["batch_size"]
        rows = min(answers.batch_size, asked or _MOST_ROWS[platform] * shards)
        rows, needed = _fitted(
            work, layout, chip, answers._replace(batch_size=rows), math.inf if asked else room
        )
        activations = max(activations, needed - gradients)
    return Memory(trained + frozen, moments, gradients, activations), rows


def _in_layers(work: Workload, layout: Layout, chip: Chip) -> tuple[int, int]:
    """Return the bytes that the layers keep for the backward pass, and those that one needs as it runs."""
    config, value = work.config, work.value_bytes
    sizes, platform = layout.mesh, chip.platform
    tokens = layout.layer_tokens(work.seq_len) // sizes["sp"]
    row_length = layout.nodes or work.seq_len
    remat, keeping, inputs = _keeping(work, layout)
    kept = inputs * config.stream_width
    kept += sum(_kept(work, sizes, platform, kind)[remat] * count for kind, count in keeping.items())
    keeps_mixers = remat in ("none", "selective")
    if layout.nodes and keeps_mixers:  # On trees, a recurrence keeps one more array.
        kept += sum(kind.mixer.inner * n for kind, n in keeping.items() if isinstance(kind.mixer, Recurrent))
    all_kept = value * tokens * kept // sizes["tp"]
    tiles = tile_count(row_length, sizes) if remat in TILED else 1
    layer = max(_working_set(work, sizes, chip, tokens, tiles, kind) for kind in work.kinds)
    if (attention := expected_attention(work, chip)) == "reference":
        layer += 12 * tokens * row_length * config.heads // sizes["tp"]
    elif attention == "cudnn":
        layer += cudnn_scratch(work, layout)
        statistics = 4 * documents_per_round(work.seq_len) * tokens * config.heads // sizes["tp"]
        all_kept += statistics * (keeping.total() if keeps_mixers else 1)
    return all_kept, layer


def _keeping(work: Workload, layout: Layout) -> tuple[str, Counter[Layer], int]:
    """Return the layers' preset, how many of each kind keep at once, and how many inputs a pipeline holds."""
    if (count := stage_count(layout.mesh)) == 1:
        return layout.remat, work.backward_kinds, 0
    schedule, slots = layout.schedule(work.seq_len), pipeline_costs(work, count).slots
    # The queue and its gradient, each before and after the loop.
    queue = 4 * schedule.turns
    if layout.remat in WITHIN_A_STAGE:
        return WITHIN_A_STAGE[layout.remat], slots, queue + schedule.ticks
    return layout.remat, Counter({kind: schedule.ticks * each for kind, each in slots.items()}), queue


def _for_stages(work: Workload, sizes: Mapping[str, int]) -> tuple[int, int]:
    """Return the bytes of the weights that a pipeline copies, and of the gradients that it adds up."""
    if stage_count(sizes) == 1:
        return 0, 0
    copies = copied_bytes(work, tuple(sizes.items()))
    sums = (copies.get(name) or _stored(weight, sizes) for name, weight in work.trained.items())
    return sum(copies.values()), sum(sums)


@lru_cache(maxsize=2)
def copied_bytes(work: Workload, mesh: tuple[tuple[str, int], ...]) -> dict[str, int]:
    """Count the bytes of each weight that a chip gets from other pipeline stages."""
    sizes = dict(mesh)
    costs = pipeline_costs(work, sizes["pp"])
    stacks = {name: _stored(weight, sizes) for name, weight in costs.copies.items()}
    return stacks | {name: sizes["pp"] * _stored(weight, sizes) for name, weight in costs.gathered.items()}


def _merged_bytes(work: Workload, layout: Layout) -> int:
    """Count each token's final state as the loss copies it, and the whole batch, which every device has."""
    states = layout.micro_batch_size * work.seq_len * work.config.width
    arrays = len(BATCH_DTYPES) + len(work.objective.fields) + 1
    return (3 * work.value_bytes + 4) * states + 4 * arrays * work.batch_size * work.seq_len


def _fitted(work: Workload, layout: Layout, chip: Chip, answers: Generation, room: float) -> tuple[int, int]:
    """Halve the answers at a time until they fit in `room`, or are one to a device. Also return the bytes."""
    rows, shards = answers.batch_size, batch_shards(layout.mesh)
    while True:
        needed = _generation_bytes(work, layout.mesh, chip, answers._replace(batch_size=rows))
        if needed <= room or rows <= shards:
            return rows, needed
        rows = -(-rows // 2)


def _generation_bytes(work: Workload, sizes: Mapping[str, int], chip: Chip, answers: Generation) -> int:
    """Bytes beside the weights and the optimizer's state, with every answer as long as it may be."""
    config, value, shards = work.config, work.value_bytes, batch_shards(sizes)
    prompts, chunk, _ = answers.prefill(sizes, chip.platform)
    trained, frozen, *_ = _state(work, tuple(sizes.items()))
    copies = trained * value // 4 if value < 4 else 0
    if stage_count(sizes) > 1:  # All are laid out anew.
        copies += trained * value // 4 + frozen
    layer = max(_working_set(work, sizes, chip, prompts * chunk // shards, 1, kind) for kind in work.kinds)
    head = 2 * value * _used(work.weights["embedding"], sizes)
    # The logits of this token and of the next, and sampling's copies.
    logits = 4 * config.vocab * (4 * answers.rows(sizes) + 2 * prompts) // shards
    return answers.cache_bytes(config, sizes, work.dtype, chip.platform) + copies + layer + head + logits


def cudnn_scratch(work: Workload, layout: Layout) -> int:
    """Bytes that cuDNN's backward pass asks for, to add up gradients in float32 and for each query head."""
    config, sizes = work.config, layout.mesh
    rows = layout.micro_batch_size // layout.schedule(work.seq_len).turns
    heads = rows * work.seq_len * config.heads // (sizes["sp"] * sizes["tp"])
    per_value = 12 if config.kv_heads < config.heads else 4
    return heads * (per_value * config.head_size + 4 * documents_per_round(work.seq_len))


@lru_cache(maxsize=2)  # Layouts come mesh by mesh.
def _state(work: Workload, mesh: tuple[tuple[str, int], ...]) -> tuple[int, int, int, int]:
    """Bytes on a chip of the trained weights, the frozen ones, the moments and the largest trained matrix."""
    sizes = dict(mesh)
    shards = [(_stored(weight, sizes), weight.role == "matrix") for weight in work.trained.values()]
    return (
        sum(size for size, _ in shards),
        sum(_stored(weight, sizes) for weight in work.frozen.values()),
        sum(_moments(work, weight, sizes) for weight in work.trained.values()),
        max((size for size, is_matrix in shards if is_matrix), default=0),
    )


class Offloaded(NamedTuple):
    """Bytes, for one chip."""

    moments: int
    masters: int
    # What the working copies save beside float32.
    narrowed: int
    # Of the state that is on the chip at once: a table's, or that of two layers.
    largest: int


@lru_cache(maxsize=2)
def offloaded_bytes(work: Workload, mesh: tuple[tuple[str, int], ...]) -> Offloaded:
    sizes = dict(mesh)
    moments = masters = largest = 0
    for name, dtype in working_dtypes(work.trained, work.dtype).items():
        weight = work.trained[name]
        own, master = _moments(work, weight, sizes), _stored(weight, sizes) * (dtype != "float32")
        moments, masters = moments + own, masters + master
        largest = max(largest, 2 * (own + master) // (len(weight.layers) or 2))
    return Offloaded(moments, masters, masters // 2, largest)


def offloaded_activations(work: Workload, layout: Layout, platform: str) -> int:
    """Bytes that remat keeps in the host's memory for one chip's micro-batch."""
    if layout.remat not in OFFLOADING:
        return 0
    sizes, like = layout.mesh, "tiled" if layout.remat in TILED else "selective"
    values = sum(
        _kept(work, sizes, platform, kind)[like] * sum(layer in work.backward_layers for layer in layers)
        for kind, layers in work.kinds.items()
    )
    return work.value_bytes * layout.tokens(work.seq_len) * values // (sizes["sp"] * sizes["tp"])


def _moments(work: Workload, weight: Weight, sizes: Mapping[str, int]) -> int:
    count = OPTIMIZERS[work.optimizer].moments[weight.role != "matrix"] if work.optimizer else 0
    each = state_bytes(weight.shape, work.state_dtype) if weight.role in ("matrix", "embedding") else 4
    return int(count * each * _stored(weight, sizes) / 4)


def _kept(work: Workload, sizes: Mapping[str, int], platform: str, kind: Layer) -> dict[str, int]:
    """Count the values per token that one layer keeps, for each remat preset."""
    config = work.config
    # In float16, the residual stream and a recurrence are float32.
    widening = 2 if work.dtype == "float16" else 1
    stream = widening * config.stream_width
    mixer = kind.mixer.kept(config, platform) * (widening if isinstance(kind.mixer, Recurrent) else 1)
    selective = mixer + stream * (4 if config.output_norms else 2)
    mlp = kind.mlp.kept(config, sizes["ep"])
    inputs = dict.fromkeys(("full", "tiled"), stream)
    return {"none": selective + mlp, "selective": selective} | inputs | dict.fromkeys(OFFLOADING, 0)


def _working_set(
    work: Workload, sizes: Mapping[str, int], chip: Chip, tokens: int, tiles: int, kind: Layer
) -> int:
    """Bytes of one layer's activations and gathered weights, with their gradients."""
    config = work.config
    kept = _kept(work, sizes, chip.platform, kind)
    values = 2 * tokens * (kept["selective"] + sum(kind.mixer.rebuilt(config).values())) // sizes["tp"]
    tokens //= tiles
    values += 2 * tokens * (kept["none"] - kept["selective"]) // sizes["tp"]
    values += 2 * _layer_weights(work, sizes, kind)
    if isinstance(kind.mlp, Experts):
        values += _expert_buffers(kind.mlp, config.width, tokens, sizes)
    return work.value_bytes * values


def _expert_buffers(experts: Experts, width: int, tokens: int, sizes: Mapping[str, int]) -> int:
    """Values in the rows that go to one layer's experts and come back."""
    ep = sizes["ep"]
    rows = int(tokens * round_rows(ep, experts.active))
    # A round's inputs and outputs.
    values = 2 * rows * width
    if rows < tokens * experts.active * ep:
        # Later rounds have matmuls and weight gradients of their own.
        held = 3 * width * experts.count // ep
        values += 2 * experts.width * (held + 2 * rows) // sizes["tp"]
    if is_routed(ep, experts.active):
        # Both ends of each exchange, forward and backward, in the first round and in later ones.
        return values + 14 * rows * width
    # The gathered tokens, and a copy for each of their choices.
    return values + tokens * width * ep * (2 + experts.active)


def _layer_weights(work: Workload, sizes: Mapping[str, int], kind: Layer) -> int:
    """Values in one layer's matrices and per-layer embeddings, as a chip uses them."""
    layer = work.kinds.get(kind, [work.config.layers])[0]  # Or else it is the MTP module's.
    matrices = [w for w in work.weights.values() if w.role == "matrix" or "vocab" in w.axes]
    matrices = [weight for weight in matrices if layer in weight.layers]
    return sum(_used(weight, sizes) // len(weight.layers) for weight in matrices)


def _stored(weight: Weight, sizes: Mapping[str, int]) -> int:
    return jnp.dtype(weight.dtype).itemsize * weight.size // shard_count(weight.spec(sizes), sizes)


def _used(weight: Weight, sizes: Mapping[str, int]) -> int:
    return weight.size // shard_count(compute_spec(weight.axes, weight.shape, sizes), sizes)
