"""Describe the devices of this process's run as a machine to plan for."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import jax
import psutil

from edtrainer.data.pool import usable_cores
from edtrainer.io.terminal import warn
from edtrainer.planning.chips import CHIPS, GIB, PCIE_4, Chip, Machine, known_chip, unknown_gpu
from edtrainer.sharding.mesh import slice_count

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# In a data sheet's terms, which the estimate of speed turns into 65 GFLOP/s of float32 for each core.
_CORE_FLOPS = 2e11
# Far below the memory's own, since XLA copies each weight several times for a micro-batch.
_CPU_BANDWIDTH = 4e9
# The rest is for the loader, and for saving.
_HOST_SHARE = 0.75


def detect_machine(devices: Sequence[jax.Device]) -> Machine:
    local = [device for device in devices if device.process_index == jax.process_index()]
    device = local[0]
    if device.platform == "cpu":
        flops = _CORE_FLOPS * usable_cores() / len(local)
        chip = Chip("CPU", "cpu", _host_memory() / len(local), flops, _CPU_BANDWIDTH, 1e10, 1e9, len(local))
        return Machine(chip, len(devices))
    chip = _tpu(device) if device.platform == "tpu" else _gpu(device)
    if memory := (device.memory_stats() or {}).get("bytes_limit"):
        chip = dataclasses.replace(chip, memory=memory)
    elif not chip.rates_known:
        warn(
            f"{chip.name} does not report its memory, so {chip.memory / GIB:.0f} GiB is assumed. "
            "If a step runs out of memory, set --micro-batch-size and --remat."
        )
    # Hosts must agree on a layout, so this is from the memory that is fitted, not from what is free.
    return Machine(chip, len(devices), slice_count(devices), _HOST_SHARE * _host_memory() / len(local))


def _tpu(device: jax.Device) -> Chip:
    """An unknown TPU's layouts are ranked as for a v6e."""
    return known_chip(device.device_kind) or dataclasses.replace(
        CHIPS["v6e"], name=device.device_kind, kinds=(), matmul_dtypes=(), rates_known=False
    )


def _gpu(device: jax.Device) -> Chip:
    chip = known_chip(device.device_kind) or unknown_gpu(device.device_kind, CHIPS["a100"].memory)
    if chip.name == "a100" and "pcie" in device.device_kind.lower():
        chip = dataclasses.replace(chip, fast_link=PCIE_4[0])
    # AMD's GPUs answer with a name, such as gfx942.
    if stated := re.match(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", ""))):
        chip = chip.with_capability((int(stated[1]), int(stated[2])))
    return chip


def _host_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
