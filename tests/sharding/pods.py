"""The devices of TPU pods, described well enough for JAX to order them as it does real ones."""

import dataclasses
import itertools
from types import SimpleNamespace

from edtrainer.sharding.hosts import own_blocks
from edtrainer.sharding.mesh import axis_sizes, build_mesh
from edtrainer.sharding.rules import by_batch


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    device_kind: str
    coords: tuple
    core_on_chip: int
    process_index: int
    slice_index: int = 0
    platform: str = "tpu"


def pod(kind, shape, slices=1):
    """Each host has a square of four chips, and ids run along x first."""
    places = [place[::-1] for place in itertools.product(*map(range, [slices, *shape[::-1]]))]
    hosts = list(dict.fromkeys((x // 2, y // 2, *rest) for x, y, *rest in places))
    return [
        Device(number, kind, (x, y, z), 0, hosts.index((x // 2, y // 2, z, part)), part)
        for number, (x, y, z, part) in enumerate(places)
    ]


def host_shardings(devices, **sizes):
    """The sharding of a batch, as each host sees it."""
    whole = by_batch(build_mesh(axis_sizes(sizes, len(devices)), devices)).devices_indices_map

    def seen_by(host):
        def own(shape):
            return {device: part for device, part in whole(shape).items() if device.process_index == host}

        return SimpleNamespace(devices_indices_map=whole, addressable_devices_indices_map=own)

    return [seen_by(host) for host in sorted({device.process_index for device in devices})]


def assert_blocks_share_out_the_batch(devices, **sizes):
    rows, hosts = 3 * len(devices), host_shardings(devices, **sizes)
    blocks = [own_blocks(sharding, rows) for sharding in hosts]
    for sharding, own in zip(hosts, blocks, strict=True):
        parts = sharding.addressable_devices_indices_map((rows,)).values()
        assert [row for block in own for row in block] == sorted(
            {row for [part] in parts for row in range(rows)[part]}
        )
    size = len(blocks[0][0])
    assert {block for own in blocks for block in own} == {range(at, at + size) for at in range(0, rows, size)}
    return size
