"""Refuse a batch that no step could take. Gradient accumulation hides it from the estimate of memory."""

import psutil

from edtrainer.io.errors import UserError
from edtrainer.planning.chips import GIB

_MAX_TOKENS = 2**31 - 1  # A step counts its tokens in 32 bits.
# Five arrays of 32 bits, in each of the batches that are on their way from the loader to the devices.
_HOST_BYTES_PER_TOKEN = 20 * 8
_MAX_EMPTY_ROWS_PER_DEVICE = 1024
_ADVICE = "It counts sequences, not tokens: lower --batch-size."


def check_batch_is_countable(batch_size: int, seq_len: int) -> None:
    if batch_size * seq_len > _MAX_TOKENS:
        raise UserError(
            f"batch_size is {batch_size:,}, which at seq_len {seq_len:,} makes {batch_size * seq_len:,} "
            f"tokens in a step, and 2^31 is the limit.\n{_ADVICE}"
        )


def check_batch_fits_host(batch_size: int, seq_len: int, hosts: int) -> None:
    needed, memory = _HOST_BYTES_PER_TOKEN * batch_size * seq_len // hosts, psutil.virtual_memory().total
    if needed > memory:
        raise UserError(
            f"batch_size is {batch_size:,}, and such batches of seq_len {seq_len:,} would take "
            f"{needed / GIB:,.0f} GiB of this host's {memory / GIB:,.0f} while they wait.\n{_ADVICE}"
        )


def check_batch_is_filled(batch_size: int, rows: int | None, devices: int) -> None:
    """A batch never spans two epochs, so what the data leaves of it is padding."""
    if rows and batch_size > max(10 * rows, rows + _MAX_EMPTY_ROWS_PER_DEVICE * devices):
        raise UserError(
            f"batch_size is {batch_size:,}, but the data fills only {rows:,} rows, so each step would be "
            f"nearly all padding.\n{_ADVICE}"
        )
