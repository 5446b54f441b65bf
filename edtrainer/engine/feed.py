"""Where the loop gets its batches: the interface, and a source that prefetches them to the devices."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import jax
from jax.sharding import Sharding

from edtrainer.engine.state import TrainState
from edtrainer.engine.terms import PyTree

# Says where a source goes on after a batch. It is stored in checkpoints, as JSON.
Cursor = Any

_POLL_S = 0.1


class BatchSource(Protocol):
    def next_batch(self, state: TrainState) -> tuple[PyTree, Cursor]:
        """Return the batch for the step after `state`, and the cursor to resume from after that step.

        An online source reads `state.params`. It must keep none of the state's arrays, which the step
        donates. Every host calls this at the same point. Raise StopIteration where the data ends.
        """


class Feed(Iterator, contextlib.AbstractContextManager["Feed"]):
    """A `BatchSource` that prefetches to the devices in a thread, so its batches cannot see the weights."""

    def __init__(
        self, source: Iterable[tuple[PyTree, Cursor]], place: Sharding | Callable, depth: int = 2
    ) -> None:
        """`place` is the sharding of a batch whose rows the hosts share out, or a function to place one."""
        self._source = source
        self._place = place if callable(place) else partial(jax.make_array_from_process_local_data, place)
        self._ready: queue.Queue = queue.Queue(depth)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._fill, name="edtrainer-feed", daemon=True)
        self._thread.start()

    def next_batch(self, state: TrainState) -> tuple[PyTree, Cursor]:
        return next(self)

    def __next__(self) -> tuple[PyTree, Cursor]:
        item = None
        # In turns, since a signal that reaches another thread is handled only when this one wakes.
        while item is None:
            with contextlib.suppress(queue.Empty):
                item = self._ready.get(timeout=_POLL_S)
        if isinstance(item, BaseException):
            self._ready.put(item)
            raise item
        return item

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        if hasattr(self._source, "close"):
            # A generator that the thread is inside cannot be closed; it ends with the thread.
            with contextlib.suppress(ValueError):
                self._source.close()
        self._thread.join(timeout=5)

    def _fill(self) -> None:
        try:
            for batch, cursor in self._source:
                if not self._offer((self._place(batch), cursor)):
                    return
            self._offer(StopIteration())
        except BaseException as error:  # Or the reader would wait for ever.
            self._offer(error)

    def _offer(self, item: object) -> bool:
        while not self._closed.is_set():
            with contextlib.suppress(queue.Full):
                self._ready.put(item, timeout=_POLL_S)
                return True
        return False
