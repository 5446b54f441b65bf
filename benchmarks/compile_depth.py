"""Time the train step's compilation at several depths, as ratios to the shallowest.

python benchmarks/compile_depth.py
"""

import json
import time
from pathlib import Path

import jax

from edtrainer.models.decoder import Decoder
from edtrainer.models.families import read_architecture
from edtrainer.objectives.program import train_program
from edtrainer.optimizers.rule import UpdateRule
from edtrainer.sharding.mesh import build_mesh

MODEL = json.loads((Path(__file__).parents[1] / "examples/models/llama-3.2-1b/config.json").read_text())


def compile_seconds(layers: int) -> float:
    config = read_architecture(MODEL | {"num_hidden_layers": layers}, "config.json").config
    start = time.perf_counter()
    train_program(Decoder(config, build_mesh({}, jax.devices()[:1])), UpdateRule(), 1, 512, 1).compile()
    return time.perf_counter() - start


if __name__ == "__main__":
    compile_seconds(2)  # The first compilation also starts the compiler.
    seconds = {layers: compile_seconds(layers) for layers in (4, 32, 128)}
    for layers, taken in seconds.items():
        print(f"{layers:4} layers: {taken:.1f} s, {taken / seconds[4]:.2f} times that of 4")
