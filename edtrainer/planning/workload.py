"""What is to be run, and one way of laying it out."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from edtrainer.data.images.batches import ImageShape
from edtrainer.data.loader.merge import Merging
from edtrainer.models.config import DecoderConfig, Experts
from edtrainer.models.inputs import tree_problem
from edtrainer.models.layers.interface import Layer
from edtrainer.models.scan import find_rounds
from edtrainer.models.stages import Schedule
from edtrainer.models.tuning.tuning import Tuning, stands_for
from edtrainer.models.vision_config import TOWER
from edtrainer.models.weights import Weight, describe_weights
from edtrainer.objectives.interface import Objective
from edtrainer.objectives.registry import OBJECTIVES, find_objective
from edtrainer.objectives.teacher import Teacher
from edtrainer.planning.generation import Generation
from edtrainer.sharding.mesh import batch_shards, describe, stage_count

if TYPE_CHECKING:  # It reads data, which `doctor --full` does without.
    from edtrainer.planning.sharing import Sharing


@dataclass(frozen=True)
class Workload:
    config: DecoderConfig
    seq_len: int
    batch_size: int
    dtype: str
    # The optimizer's name, or None for evaluation.
    optimizer: str | None
    attention: str = "auto"
    tuning: Tuning = field(default_factory=Tuning)
    objective: Objective = field(default_factory=lambda: find_objective("lm"))
    # An 8-bit type; or bfloat16, which is how a CPU takes that `dtype`.
    matmul_dtype: str | None = None
    state_dtype: str = "float32"
    # For an objective that trains on its own answers.
    longest_prompt: int = 0
    reward_models: Mapping[str, Teacher] = field(default_factory=dict, hash=False)
    # Whether its answers are episodes, in which the model calls tools.
    has_tools: bool = False
    # The most that an evaluation generates at a time: for scores, tasks and samples.
    evaluated: tuple[Generation, ...] = ()
    # Set if its steps' examples start alike.
    sharing: "Sharing | None" = None
    # The image tokens that each row has room for, and whether they come as a frozen tower's features.
    image_tokens: int = 0
    cached_features: bool = False

    @property
    def image_shape(self) -> ImageShape | None:
        if not (self.image_tokens and (vision := self.config.vision)):
            return None
        if self.cached_features:
            return ImageShape(self.image_tokens, vision.feature_width, jnp.dtype(self.dtype), is_cached=True)
        return ImageShape(self.image_tokens, vision.values_per_token, jnp.dtype("float32"))

    def on_cpu(self) -> "Workload":
        """A CPU gains from bfloat16 only in matmuls, and is slower with it everywhere else."""
        is_plain = self.dtype == "bfloat16" and not self.matmul_dtype
        return replace(self, dtype="float32", matmul_dtype="bfloat16") if is_plain else self

    @property
    def stated_dtype(self) -> str:
        """The `dtype` option that gives this workload."""
        return "bfloat16" if self.matmul_dtype == "bfloat16" else self.dtype

    @property
    def merge_problem(self) -> str | None:
        """Say why a merged batch would give another result, or could not run."""
        if self.optimizer and self.tuning.lora and self.tuning.lora.dropout:
            return "lora.dropout drops other values in each example"
        if self.teacher and (problem := self.teacher.merge_problem):
            return f"in the teacher, {problem}"
        return tree_problem(self.config, self.attention)

    @property
    def may_merge(self) -> bool:
        return bool(self.sharing) and not self.merge_problem

    @property
    def may_repack(self) -> bool:
        """Whether packing cannot change the loss. A balancing loss is each row's, as a user's loss may be."""
        return not self.experts and self.objective.name in OBJECTIVES

    @cached_property
    def teacher(self) -> "Workload | None":
        """The forward pass of the objective's teacher, over the same batch."""
        return self._beside(teacher) if (teacher := self.objective.teacher) else None

    @cached_property
    def others(self) -> "dict[str, Workload]":
        """The frozen models that share the mesh and the kernels, by what messages call them."""
        rewarding = {f"reward model {name}": self._beside(each) for name, each in self.reward_models.items()}
        return ({"teacher": self.teacher} if self.teacher else {}) | rewarding

    def _beside(self, model: Teacher) -> "Workload":
        own: dict[str, Any] = {"config": model.architecture.config, "tuning": model.tuning}
        own |= {"optimizer": None, "objective": find_objective("lm"), "reward_models": {}, "evaluated": ()}
        return replace(self, **own)

    @property
    def generation(self) -> Generation | None:
        """All of a step's answers, where the model writes them."""
        if not (self.optimizer and self.objective.is_online):
            return None
        rl = self.objective.rl
        count = rl["prompts"] * rl["group_size"]
        if self.has_tools:
            return Generation.for_episodes(count, self.longest_prompt + rl["max_new_tokens"])
        return Generation(count, self.longest_prompt, rl["max_new_tokens"], rl["group_size"])

    @property
    def models(self) -> "list[Workload]":
        return [self, *self.others.values()]

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """The model's own, however they are held."""
        return describe_weights(self.config)

    @cached_property
    def kinds(self) -> dict[Layer, list[int]]:
        """Each distinct layer's blocks, with the numbers of the layers that have them."""
        kinds: dict[Layer, list[int]] = {}
        for number, layer in enumerate(self.config.blocks):
            kinds.setdefault(layer, []).append(number)
        return kinds

    @cached_property
    def idle_slots(self) -> dict[Layer, int]:
        """Irregular layers are scanned in rounds, whose idle slots keep activations as a layer does."""
        is_cut = self.tuning.parts or any(
            key.endswith(".all") and w.layers for key, w in self.trained.items()
        )
        rounds = None if is_cut else find_rounds(self.config.training_blocks)
        if rounds is None:
            return {}
        return {self.config.blocks[slot.max()]: int((slot < 0).sum()) for slot in rounds.T}

    @cached_property
    def trained(self) -> dict[str, Weight]:
        return self.tuning.trained(self.config)

    @cached_property
    def frozen(self) -> dict[str, Weight]:
        return self.tuning.frozen(self.config)

    @property
    def trains_tower(self) -> bool:
        return any(name.startswith(TOWER) for name in self.trained)

    @cached_property
    def trained_head(self) -> int:
        """How many of the head's weights train."""
        name = self.config.head_name
        if f"{name}.lora_a" in self.trained:  # Its gradient is from the whole's.
            return self.weights[name].size
        return sum(weight.size for key, weight in self.trained.items() if stands_for(key) == name)

    @cached_property
    def backward_layers(self) -> range:
        """The backward pass stops at the first layer in which anything trains."""
        last = self.config.layers
        firsts = (
            min(weight.layers, default=last * stands_for(name).startswith(("head", "score", "final_")))
            for name, weight in self.trained.items()
        )
        # A tower's layers have negative numbers.
        return range(max(min(firsts, default=last), 0), last)

    @cached_property
    def backward_kinds(self) -> Counter[Layer]:
        """How many layers and idle slots of each kind keep activations."""
        return Counter(self.config.blocks[layer] for layer in self.backward_layers) + Counter(self.idle_slots)

    @property
    def experts(self) -> Experts | None:
        """None also where the config has experts, but no layer uses them."""
        return self.config.experts if "router" in self.weights else None

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights.values())

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def multiplied(self, layers: range, names: Collection[str] | None = None) -> int:
        """Count the weights that each token meets in those layers' matmuls, or in the named ones."""
        adapters = {name: weight for name, weight in self.trained.items() if ".lora_" in name}
        chosen = {name: w for name, w in (self.weights | adapters).items() if names is None or name in names}
        return self._met(chosen, layers)

    @property
    def multiplied_and_trained(self) -> int:
        return self._met(self.trained, self.backward_layers) + self.trained_head

    def _met(self, weights: Mapping[str, Weight], layers: range) -> int:
        total, experts = 0, self.experts
        for weight in weights.values():
            if weight.layers and weight.role not in ("norm", "bias") and "vocab" not in weight.axes:
                size = weight.size // len(weight.layers) * sum(layer in layers for layer in weight.layers)
                total += (
                    size // experts.count * experts.active if experts and "experts" in weight.axes else size
                )
        return total


@dataclass(frozen=True)
class Layout:
    mesh: Mapping[str, int]
    micro_batch_size: int
    remat: str
    # Whether the optimizer's state and the float32 weights are in the host's memory.
    offload: bool = False
    # Where shared prefixes are merged: the nodes of a device's micro-batch, and the most in one row.
    nodes: int = 0
    row_nodes: int = 0

    def describe(self) -> str:
        merged = f" merged into {self.nodes:,} tokens" if self.nodes else ""
        line = f"{describe(self.mesh)}, micro-batch {self.micro_batch_size}{merged}, remat {self.remat}"
        return f"{line}, optimizer offloaded" if self.offload else line

    def micro_batches(self, batch_size: int) -> int:
        """Count the gradient accumulation steps. Merged, that is the most that a batch may take."""
        if merging := self.merging(batch_size):
            return merging.most_micro_batches
        return batch_size // batch_shards(self.mesh) // self.micro_batch_size

    def merging(self, batch_size: int) -> Merging | None:
        shard_rows = batch_size // batch_shards(self.mesh)
        return Merging(self.micro_batch_size, self.nodes, self.row_nodes, shard_rows) if self.nodes else None

    def tokens(self, seq_len: int) -> int:
        """Count the tokens that the model takes at a time, on each shard of the batch."""
        return self.nodes or self.micro_batch_size * seq_len

    def schedule(self, seq_len: int) -> Schedule:
        """Return how a pipeline takes those tokens. Merged, they are one row."""
        rows = 1 if self.nodes else self.micro_batch_size
        return Schedule.of(stage_count(self.mesh), rows, self.nodes or seq_len)

    def layer_tokens(self, seq_len: int) -> int:
        """Count those of them that a layer takes at a time."""
        return self.tokens(seq_len) // self.schedule(seq_len).turns

    def unmerged(self, batch_size: int, seq_len: int) -> "Layout":
        """Return the layout for plain rows that takes no more tokens at a time, or else one row."""
        if not self.nodes:
            return self
        shard_rows, most = batch_size // batch_shards(self.mesh), max(self.nodes // seq_len, 1)
        size = next(size for size in range(most, 0, -1) if shard_rows % size == 0)
        return replace(self, micro_batch_size=size, nodes=0, row_nodes=0)


def describe_sharing(work: Workload, layout: Layout) -> str | None:
    """Say what merging saves, or why examples that start alike are not merged."""
    if not work.sharing:
        return None
    if layout.nodes:
        return (
            f"shared prefixes: {saved_share(work, layout):.0%} of the tokens are repeats, and are computed "
            f"once; a device's rows are merged into {layout.nodes:,} tokens at a time"
        )
    share = work.sharing.saved(work.batch_size)
    reason = work.merge_problem or "merged, it would be no faster or take too much memory"
    return f"shared prefixes: {share:.0%} of the tokens are repeats, but the batch runs unmerged: {reason}"


def saved_share(work: Workload, layout: Layout) -> float:
    return work.sharing.saved(layout.micro_batch_size, layout.nodes) if work.sharing and layout.nodes else 0.0
