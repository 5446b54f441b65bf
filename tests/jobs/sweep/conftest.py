import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """A sweep collects garbage after each run. That need not go through all that earlier tests left."""
    gc.freeze()
    yield
    gc.unfreeze()
