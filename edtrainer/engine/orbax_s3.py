"""Let Orbax keep arrays in S3. TensorStore can, but Orbax picks only its drivers for GCS and for disks.

This replaces three of its private functions, for `s3://` paths alone. The `s3` extra bounds its version.
"""

import functools
import os
from typing import Any

from edtrainer.io.files import filesystem


@functools.cache
def teach_orbax_s3() -> None:
    from orbax.checkpoint._src.path import gcs_utils
    from orbax.checkpoint._src.serialization import tensorstore_utils

    def extend(module: Any, name: str, for_s3: Any) -> None:
        original = getattr(module, name)
        setattr(module, name, lambda path: (for_s3 if str(path).startswith("s3://") else original)(path))

    extend(tensorstore_utils, "_normalize_path", lambda url: "s3://" + os.path.normpath(url[len("s3://") :]))
    extend(tensorstore_utils, "_use_gcs_driver", lambda url: True)
    extend(gcs_utils, "get_kvstore_for_gcs", _store)


def _store(url: str) -> dict[str, str]:
    bucket, _, path = str(url).removeprefix("s3://").partition("/")
    store = {"driver": "s3", "bucket": bucket, "path": path}
    # The server that the run's other files go to. On AWS, TensorStore finds the bucket's region itself.
    client = filesystem(str(url)).s3.meta
    if not client.endpoint_url.endswith(".amazonaws.com"):
        region = (client.region_name or "aws-global").replace("aws-global", "us-east-1")
        store |= {"endpoint": client.endpoint_url.rstrip("/"), "aws_region": region}
    return store
