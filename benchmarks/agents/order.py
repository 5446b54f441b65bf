"""Find which of the sampler's choices change a sequence's logits, and what a CPU gains by making them.

    python -m benchmarks.agents.order [--layers 4] [--dtype float32]

Each choice follows from the other episodes, and so from which tool answered first. The model has the widths
of SmolLM2-135M, and random weights. With 4 devices or more, it also tries `tp=4`.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from edtrainer.inference.rows import Cached, CacheRows
from edtrainer.inference.shared_reads import shared_reads
from edtrainer.models.decoder import Decoder
from edtrainer.models.families import read_architecture
from edtrainer.models.kv_cache import advancer
from edtrainer.models.weights import abstract_params
from edtrainer.sharding.mesh import build_mesh

CONFIG = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
ROWS, SLOTS, LENGTH, REPEATS = 64, 512, 320, 5
PROMPT = np.random.default_rng(0).integers(CONFIG["vocab_size"], size=LENGTH, dtype=np.int32)


class Model:
    def __init__(self, layers: int, dtype: str, tp: int = 1) -> None:
        heads = {"num_attention_heads": 2 * tp, "num_key_value_heads": tp} if tp > 1 else {}
        config = read_architecture(CONFIG | heads | {"num_hidden_layers": layers}, "config.json").config
        self.decoder = Decoder(config, build_mesh({"tp": tp}, jax.devices()[:tp]), dtype)
        draws = np.random.default_rng(0)
        params = {
            name: jax.device_put(
                ("norm" in name) + 0.04 * draws.standard_normal(like.shape, np.float32), like.sharding
            )
            for name, like in abstract_params(config, self.decoder.mesh).items()
        }
        self.advance = advancer(self.decoder, params)

    def prefilled(self, rows: int = 1, chunk: int = 64) -> Cached:
        pool = CacheRows(self.decoder, rows, SLOTS)
        starts = np.full(rows, pool.slot, np.int32)
        for at in range(0, LENGTH, chunk):
            tokens = np.tile(PROMPT[at : at + chunk], (rows, 1))
            pool.logits, pool.cache = self.advance(
                pool.cache, tokens, pool.slot + at, starts, starts + LENGTH
            )
        return Cached(pool, 0, pool.slot + LENGTH, LENGTH)

    def stepper(
        self, prompt: Cached, count: int = ROWS, later: int = 0, shares: bool = False
    ) -> Callable[[], np.ndarray]:
        """Return a step of `count` rows that hold the prompt, and joined `later` by so many slots."""
        rows = CacheRows(self.decoder, count, SLOTS)
        rows.slot += later
        rows.take(dict.fromkeys(range(count), prompt))
        starts = np.full(count, rows.slot - LENGTH, np.int32)
        groups = {row: [row // 8, *PROMPT[1:].tolist()] for row in range(count)}
        shared = shared_reads(groups, count) if shares else None

        def step() -> np.ndarray:
            tokens = np.ones((count, 1), np.int32)
            logits, rows.cache = self.advance(rows.cache, tokens, rows.slot, starts, None, shared)
            return np.asarray(logits)

        return step


def compare(change: str, usual: np.ndarray, other: np.ndarray) -> None:
    print(
        f"{change}: {np.mean(usual != other):.0%} of logits differ, by up to {abs(usual - other).max():.1e}"
    )


def cpu_seconds(step: Callable[[], np.ndarray]) -> float:
    def once() -> float:
        started = time.process_time()
        step()
        return time.process_time() - started

    return min(once() for _ in range(REPEATS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--dtype", default="float32")
    given = parser.parse_args()
    model = Model(given.layers, given.dtype)
    prompt = model.prefilled()
    stepper = partial(model.stepper, prompt)
    full, shrunk, sharing = stepper(), stepper(count=4), stepper(shares=True)
    usual = full()
    compare("another row", usual[0], usual[1:])
    compare("a slot that is 4 later", usual[0], stepper(later=4)()[0])
    compare("a slot that is 128 later", usual[0], stepper(later=128)()[0])
    compare("4 rows in place of 64", usual[0], shrunk()[0])
    compare("a prompt that is read for a group", usual[0], sharing()[0])
    wide = model.prefilled(rows=5, chunk=16)
    compare("another shape of prefill", np.asarray(prompt.rows.logits)[0], np.asarray(wide.rows.logits)[0])
    if jax.device_count() >= 4:
        sharded = Model(given.layers, given.dtype, tp=4)
        logits = sharded.stepper(sharded.prefilled())()
        compare("another row, with tp=4", logits[0], logits[1:])
    full_s = cpu_seconds(full)
    print(f"A step of 64 rows takes {full_s / cpu_seconds(shrunk):.1f} times the CPU time of one of 4,")
    print(f"and {full_s / cpu_seconds(sharing):.1f} times that of one that reads each group's prompt once.")


if __name__ == "__main__":
    main()
