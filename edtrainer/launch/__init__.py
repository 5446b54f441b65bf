"""Start a command on several hosts: local processes, TPU VMs, GKE or SLURM. Nothing here imports JAX."""

# Each is a module here with `add_command(group)`, which declares its subcommand of `edtrainer launch`.
LAUNCHERS = ("gke", "local", "slurm", "tpu")
