"""A loader worker for many jobs. Each channel first says what a new worker would have inherited."""

import importlib
import os
import sys

from edtrainer.data import wire
from edtrainer.data.loader import worker


def serve_in_the_jobs_folder(channel, broken, serve=worker._serve):
    try:
        folder, sys.path[:] = wire.receive(channel)
        os.chdir(folder)
    except OSError:  # The job is over.
        channel.close()
        return
    importlib.invalidate_caches()
    serve(channel, broken)


if __name__ == "__main__":
    worker._serve = serve_in_the_jobs_folder
    worker.main()
