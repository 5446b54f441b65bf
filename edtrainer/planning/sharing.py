"""How much a run's steps share, from a sample of them, and the size of forest that suits them best."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edtrainer.data.loader.merge import LEAST_SHARE, Cut, Forest, is_worth_merging
from edtrainer.data.loader.sample import most_row_nodes, sample_steps
from edtrainer.data.prepared import Prepared
from edtrainer.objectives.rollouts import Rollout, packed_rollouts

_MOST_STEPS = 32
_STEP_TOKENS, _SAMPLE_TOKENS = 2**18, 2**20
# Where the first so many tokens have under a fifth of the least share, no more are read.
_FIRST_LOOK = 2**14
# Answers' lengths are not known beforehand. Sampled steps take these shares of their limit, in turn.
_ANSWER_SHARES = (1, 1, 1 / 2, 1 / 8)
_SHORTEST_ANSWER = 32
# Reading the weights and adding up their gradients costs a micro-batch about as much as so many tokens.
_MICRO_BATCH_TOKENS = 64


@dataclass(frozen=True, eq=False)
class Sharing:
    steps: Sequence[Forest]
    # How many of these make one of the run's, where that is too large to sample whole.
    scale: float
    # No row of the run has more nodes.
    row_nodes: int
    _cuts: dict[tuple[int, float], list[list[Cut]]] = field(default_factory=dict)

    def saved(self, rows: int, nodes: float = math.inf) -> float:
        """Return the share of tokens that need no computing, in micro-batches of that size."""
        computed = sum(cut.nodes for cuts in self._cut(rows, nodes) for cut in cuts)
        return 1 - computed / sum(len(step.tokens) for step in self.steps)

    def micro_batches(self, shards: int, rows: int, nodes: float = math.inf) -> float:
        """Return how many each device runs in a step, on average."""
        counts = [math.ceil(len(cuts) * self.scale / shards) for cuts in self._cut(rows, nodes)]
        return sum(counts) / len(counts)

    def cost(self, shards: int, rows: int, nodes: int) -> float:
        """Return a device's work in a step, in tokens."""
        return self.micro_batches(shards, rows, nodes) * (nodes + _MICRO_BATCH_TOKENS)

    def best_nodes(self, shards: int, rows: int, multiple: int, limit: float = math.inf) -> int:
        """Size a forest for so many rows. Room is computed whether it is used or not, and rows that find
        none cost another micro-batch. Only to hold one row does it pass the `limit`."""
        sizes = [cut.nodes for cuts in self._cut(rows, math.inf) for cut in cuts]
        *usual, largest = np.quantile(sizes, [0.25, 0.5, 0.75, 1], method="higher")
        # The run has larger steps than a small sample does.
        largest = min(largest + (largest - usual[1]) / math.sqrt(len(sizes)), rows * self.row_nodes)
        wanted = (max(min(size, limit), self.row_nodes) for size in (*usual, largest))
        choices = sorted({math.ceil(size / multiple) * multiple for size in wanted})
        return min(choices, key=lambda nodes: self.cost(shards, rows, nodes))

    def _cut(self, rows: int, nodes: float) -> list[list[Cut]]:
        if (rows, nodes) not in self._cuts:
            self._cuts[rows, nodes] = [step.cut(rows, nodes) for step in self.steps]
        return self._cuts[rows, nodes]


def data_sharing(data: Prepared, batch_size: int, shuffle: bool) -> Sharing | None:
    """Return None where too little is shared to be worth merging."""
    batch_size = min(batch_size, data.rows or batch_size)
    rows = min(batch_size, max(_STEP_TOKENS // data.seq_len, 8))
    sampled = ((step, batch_size / own) for step, own in sample_steps(data, rows, shuffle))
    found = _worth_merging(sampled)
    return Sharing(*found, most_row_nodes(data)) if found else None


def rollout_sharing(
    prompts: Sequence[list[int]], rl: Mapping[str, Any], seq_len: int, packing: bool, in_order: bool
) -> Sharing | None:
    """The same for answers to such prompts, packed as `packed_rollouts` would."""
    found = _worth_merging(_rollout_steps(prompts, rl, seq_len, packing, in_order))
    return Sharing(*found, seq_len) if found else None


def _rollout_steps(
    prompts: Sequence[list[int]], rl: Mapping[str, Any], seq_len: int, packing: bool, in_order: bool
) -> Iterator[tuple[Forest, float]]:
    most = max(_STEP_TOKENS // seq_len, 8)
    group_size = min(rl["group_size"], most)
    groups = min(rl["prompts"], most // group_size)
    asked, limit = itertools.cycle(prompts), rl["max_new_tokens"]
    for share in itertools.cycle(_ANSWER_SHARES):
        length = max(int(share * limit), min(limit, _SHORTEST_ANSWER))
        rollouts = [
            Rollout(prompt, [member] * length, [], 0.0, "", "length")
            for prompt in itertools.islice(asked, groups)
            for member in range(group_size)
        ]
        batch = packed_rollouts(rollouts, {}, (), (len(rollouts), seq_len), 1, packing, in_order)
        yield Forest.of_batch(batch), rl["prompts"] * rl["group_size"] / len(rollouts)


def _worth_merging(sampled: Iterator[tuple[Forest, float]]) -> tuple[list[Forest], float] | None:
    """Return enough of the steps and their scale, which is the same for all, if they share enough."""
    found = None
    steps: list[Forest] = []
    tokens = nodes = 0
    for step, scale in itertools.islice(sampled, _MOST_STEPS):
        steps.append(step)
        tokens += len(step.tokens)
        nodes += step.size
        per_step = scale / len(steps)
        found = (steps, scale) if is_worth_merging(tokens * per_step, nodes * per_step) else None
        is_hopeless = tokens >= _FIRST_LOOK and tokens - nodes < LEAST_SHARE / 5 * tokens
        if is_hopeless or tokens >= _SAMPLE_TOKENS:
            break
    return found
