"""JAX's persistent compile cache. A job turns it on when it starts; importing edtrainer does not."""

from pathlib import Path

import jax

from edtrainer.io.files import output_folder


def use_compile_cache(cache: Path) -> None:
    """Keep compiled programs between runs, unless the user has set up JAX's cache. Join the hosts first."""
    # On several CPU devices, a step that XLA loads from the cache can deadlock in its collectives.
    if jax.default_backend() == "cpu" and jax.device_count() > 1:
        return
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update(
            "jax_compilation_cache_dir", str(output_folder(str(cache), "cache_dir") / "compiled")
        )
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
