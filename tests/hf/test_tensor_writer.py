import json
import weakref

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from edtrainer.hf.weights.tensor_writer import write_tensors

TYPES = np.float32, ml_dtypes.bfloat16, np.float16, np.int64, np.uint8, bool


@pytest.mark.parametrize("seed", range(5))
def test_the_library_reads_the_same_tensors_each_from_a_multiple_of_its_types_size(tmp_path, seed):
    random = np.random.default_rng(seed)
    tensors = {
        f'é"{number}': np.asarray(
            random.integers(0, 99, random.integers(0, 6, random.integers(0, 4))), TYPES[random.integers(6)]
        ).T
        for number in range(40)
    }
    write_tensors(path := tmp_path / "file", {n: each.shape for n, each in tensors.items()}, tensors.items())
    found = load_file(path)
    assert found.keys() == tensors.keys()
    start = 8 + int.from_bytes(path.read_bytes()[:8], "little")
    header = json.loads(path.read_bytes()[8:start])
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name], tensor, strict=True)
        assert (start + header[name]["data_offsets"][0]) % tensor.itemsize == 0


def test_written_tensors_are_let_go(tmp_path):
    made, most_held = [], 0

    def tensors():
        nonlocal most_held
        for name in "abcdef":
            most_held = max(most_held, sum(each() is not None for each in made))
            made.append(weakref.ref(tensor := np.zeros(8)))
            yield name, tensor

    write_tensors(tmp_path / "file", dict.fromkeys("abcdef", (8,)), tensors())
    assert most_held == 1
