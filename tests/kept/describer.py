"""Imports transformers once, and runs `auto_tokenizer.py` in a fork for each folder that it is sent."""

import contextlib
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path


def describe(program, folder, output, errors):
    os.dup2(output.fileno(), 1)
    os.dup2(errors.fileno(), 2)
    sys.argv = [program, folder]
    runpy.run_path(program, run_name="__main__")


def in_a_fork(program, folder):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        fork = multiprocessing.get_context("fork").Process(
            target=describe, args=(program, folder, output, errors)
        )
        fork.start()
        fork.join()
        output.seek(0)
        errors.seek(0)
        return fork.exitcode, output.read(), errors.read()


def main(program):
    # It does its imports before it finds the folder empty.
    with tempfile.TemporaryDirectory() as empty, contextlib.suppress(Exception):
        runpy.run_path(program)["describe"](Path(empty))
    for line in sys.stdin:
        print(json.dumps(in_a_fork(program, json.loads(line))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
