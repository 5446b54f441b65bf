"""Write a run's model and adapter from the devices, and read them back."""

from collections.abc import Mapping
from contextlib import ExitStack

from edtrainer.data.markers import turn_end
from edtrainer.io.files import replacing_files, write_files, writing
from edtrainer.io.terminal import say, warn
from edtrainer.models.hf.adapters import adapter_files
from edtrainer.models.hf.export import WEIGHT_FILES, load_carried, write_model
from edtrainer.models.hf.merging import read_from_devices, read_merged
from edtrainer.models.hf.peft_layout import read_adapter
from edtrainer.models.weights import Params
from edtrainer.pretrained.proof import Proof
from edtrainer.pretrained.written_weights import WrittenWeights
from edtrainer.runs.folder import RunFolder
from edtrainer.sharding.hosts import Hosts
from edtrainer.training.setup import Setup

_RARELY_STOPS = 0.02


def export_run(
    setup: Setup, run: RunFolder, hosts: Hosts, arrays: Params, config_files: Mapping[str, bytes]
) -> None:
    """Every host takes part in each read from the devices, and in uploads. The leader does the rest."""
    architecture, tuning = setup.source.architecture, setup.placement.decoder.tuning
    proof = Proof(architecture, tuning, setup.tokenizer, setup.data.shape != "lm", setup.options.cache_path)
    stored = read_from_devices(arrays)
    adapter = read_adapter(architecture, tuning, stored) if tuning.lora else {}
    read = read_merged(architecture.config, tuning, stored)
    written = WrittenWeights(architecture, read)
    with ExitStack() as stack:
        stack.enter_context(writing(folder := run.model))
        if hosts.is_leader:
            folder = stack.enter_context(replacing_files(run.model, WEIGHT_FILES))
        hosts.gather()  # The earlier export's files are gone.
        write_model(
            folder, architecture, config_files, written.read, carried=load_carried(run.base), hosts=hosts
        )
    if hosts.is_leader:
        logits = proof.trainer_logits(stored)
    else:
        for _ in proof.trainer_arrays(stored):
            pass

    def finish() -> None:
        if tuning.lora:
            base = str(setup.record.adapter_base)
            files = adapter_files(architecture, tuning, base, adapter, config_files)
            with replacing_files(run.adapter) as folder:
                write_files(folder, files)
            say(proof.check_adapter(run.adapter, adapter))
        say(proof.check_model(run.model, written, logits))
        is_new = proof.chat and setup.source.tokens and turn_end(setup.tokenizer) in setup.source.tokens
        if (
            is_new
            and not architecture.config.score
            and (chance := proof.stop_probability(logits)) < _RARELY_STOPS
        ):
            warn(
                f"after a sample answer, the model ends its turn with probability {chance:.1g}, so it may "
                "not stop by itself yet. Train for more steps, or at a higher rate."
            )

    hosts.from_leader(finish)
