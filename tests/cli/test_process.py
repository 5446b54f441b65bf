import asyncio
import sys

import tensorstore

from edtrainer.cli.process import hide_late_writes


def finish_a_write_after_its_loop_has_closed():
    promise, future = tensorstore.Promise.new()

    async def start():
        future.__await__()

    asyncio.run(start())
    promise.set_result(None)


def test_a_late_write_is_hidden_and_other_unraisable_errors_are_not(monkeypatch):
    class Broken:
        def __del__(self):
            raise ValueError

    shown = []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: shown.append(unraisable.exc_type))
    finish_a_write_after_its_loop_has_closed()
    assert shown == [RuntimeError]
    hide_late_writes()
    finish_a_write_after_its_loop_has_closed()
    Broken()
    assert shown == [RuntimeError, ValueError]
