"""The checksums that checkpoints store."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from edtrainer.engine.array_checksums import _compiled_sums, array_checksums
from edtrainer.engine.checkpoints import Checkpoints, read_progress, restore_params
from edtrainer.engine.state import TrainState
from edtrainer.io.errors import UserError
from edtrainer.sharding.hosts import Hosts
from tests.helpers import mesh_of

VALUES = np.random.default_rng(0).normal(size=(4, 8, 2)).astype(np.float32)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_moved_or_negated_values_give_another_checksum(dtype):
    a = jnp.asarray(20 * VALUES).astype(dtype)
    variants = [a, a[::-1], a[:, ::-1], a[..., ::-1], -a, jnp.roll(a, 1), a.swapaxes(0, 1)]
    assert len(set(array_checksums(variants).values())) == len(variants)


def test_the_checksum_is_pinned_and_the_same_on_any_mesh():
    def scramble(bits):
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ bits >> 15) * multiplier % 2**32
        return bits ^ bits >> 16

    words = VALUES.view(np.uint32).ravel().tolist()
    expected = sum(scramble((word + place * 0x9E3779B1) % 2**32) for place, word in enumerate(words)) % 2**32
    specs = [PartitionSpec(), PartitionSpec("fsdp", "tp"), PartitionSpec(None, ("tp", "fsdp"))]
    placed = [jax.device_put(VALUES, NamedSharding(mesh_of(fsdp=4, tp=2), spec)) for spec in specs]
    assert set(array_checksums(placed).values()) == {expected}


def test_a_checkpoint_whose_values_changed_places_is_damaged(tmp_path):
    # Orbax keeps a smaller array inside its index, which has a checksum of its own.
    w, zero = np.arange(1024, dtype=np.float32), jnp.int32(0)
    with Checkpoints(tmp_path, 1, Hosts()) as checkpoints:
        checkpoints.save(1, TrainState(zero, zero, {"w": jnp.asarray(w)}, ()), None)
    for path in (tmp_path / "1" / "params").rglob("d/*"):
        path.write_bytes(path.read_bytes().replace(w.tobytes(), w[::-1].tobytes()))
    with pytest.raises(UserError, match="params/w is not what was saved"):
        restore_params(tmp_path / "1", {"w": jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=zero.sharding)})


def test_a_checkpoint_of_format_1_is_still_verified(tmp_path):
    stored = Path(__file__).parents[1] / "releases/v1/files/full/checkpoints/3"
    checkpoint = shutil.copytree(stored, tmp_path / "3")
    progress = read_progress(checkpoint)
    sharding = NamedSharding(mesh_of(), PartitionSpec())
    hidden = json.loads((stored.parents[1] / "base/config.json").read_text())["hidden_size"]
    wanted = {"final_norm": jax.ShapeDtypeStruct((hidden,), jnp.float32, sharding=sharding)}
    norm = np.asarray(restore_params(checkpoint, wanted)["final_norm"])
    assert progress["version"] == 1
    assert progress["checksums"]["params/final_norm"] == norm.view(np.uint32).sum(dtype=np.uint32)
    progress["checksums"]["params/final_norm"] += 1
    (checkpoint / "progress/metadata").write_text(json.dumps(progress))
    with pytest.raises(UserError, match="params/final_norm is not what was saved"):
        restore_params(checkpoint, wanted)


def test_summing_makes_no_copy_of_the_arrays():
    tree = {name: jax.ShapeDtypeStruct((8, 512, 512), "bfloat16") for name in "abc"}
    assert _compiled_sums().lower(tree, True).compile().memory_analysis().temp_size_in_bytes < 512 * 512
