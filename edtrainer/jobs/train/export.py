"""Write a run's model and adapter from the devices, and read them back."""

from collections.abc import Mapping
from contextlib import ExitStack

from edtrainer.data.text.markers import turn_end
from edtrainer.data.text.tokenizer import describing_ahead
from edtrainer.hf.adapters.files import adapter_files
from edtrainer.hf.adapters.peft_layout import read_adapter
from edtrainer.hf.export.proof import Proof
from edtrainer.hf.weights.carried_mtp import trained_tensors
from edtrainer.hf.weights.merging import read_from_devices, read_merged
from edtrainer.hf.weights.naming import ReadTensor
from edtrainer.hf.weights.writing import WEIGHT_FILES, write_model
from edtrainer.hf.weights.written_weights import WrittenWeights
from edtrainer.io.files import writing
from edtrainer.io.folders import replacing_files, write_files
from edtrainer.io.terminal import say, warn
from edtrainer.jobs.train.setup import Setup
from edtrainer.jobs.train.starting_point import SavedStart
from edtrainer.models.families.mtp import with_mtp
from edtrainer.models.weights import Params
from edtrainer.runs.folder import RunFolder
from edtrainer.sharding.hosts import Hosts

_RARELY_STOPS = 0.02


def export_run(
    setup: Setup, run: RunFolder, hosts: Hosts, arrays: Params, config_files: Mapping[str, bytes]
) -> None:
    """Every host takes part in each read from the devices, and in uploads. The leader does the rest."""
    with ExitStack() as stack:
        if hosts.is_leader:  # The read-back needs transformers' word on these same tokenizer files.
            stack.enter_context(describing_ahead(str(run.base), setup.options.cache_path))
        _write_and_check(setup, run, hosts, arrays, config_files)


def _write_and_check(
    setup: Setup, run: RunFolder, hosts: Hosts, arrays: Params, config_files: Mapping[str, bytes]
) -> None:
    architecture, tuning = setup.model.source.architecture, setup.placement.decoder.tuning
    proof = Proof(architecture, tuning, setup.model.tokenizer, setup.data.is_chat, setup.options.cache_path)
    stored, record = read_from_devices(arrays), setup.record
    adapter = read_adapter(architecture, tuning, stored) if tuning.lora else {}

    def write_adapter() -> None:
        base = str(record.adapter_base)
        files = adapter_files(architecture, tuning, base, adapter, config_files, record.base_fingerprint)
        with replacing_files(run.adapter) as folder:
            write_files(folder, files)
        say(proof.check_adapter(run.adapter, adapter))

    # First, since it is the smaller, and is all that is needed if the disk then fills.
    if tuning.lora:
        hosts.from_leader(write_adapter)
    if record.adapter_only and not _trains_turn_end(setup):
        return
    written = None if record.adapter_only else _write_merged(setup, run, hosts, stored, config_files)
    if hosts.is_leader:
        logits = proof.trainer_logits(stored)
    else:
        for _ in proof.trainer_arrays(stored):
            pass

    def check() -> None:
        if written:
            say(proof.check_model(run.model, written, logits))
        if _trains_turn_end(setup) and (chance := proof.stop_probability(logits)) < _RARELY_STOPS:
            warn(
                f"after a sample answer, the model ends its turn with probability {chance:.1g}, so it may "
                "not stop by itself yet. Train for more steps, or at a higher rate."
            )

    hosts.from_leader(check)


def _write_merged(
    setup: Setup, run: RunFolder, hosts: Hosts, stored: ReadTensor, config_files: Mapping[str, bytes]
) -> WrittenWeights:
    architecture, decoder = setup.model.source.architecture, setup.placement.decoder
    written = WrittenWeights(architecture, read_merged(architecture.config, decoder.tuning, stored))
    carried = SavedStart(run, decoder, hosts).carried()
    mtp = None
    if decoder.config.mtp:
        read = read_merged(decoder.config, decoder.tuning, stored)
        mtp = trained_tensors(with_mtp(architecture), read, carried)
    with ExitStack() as stack:
        stack.enter_context(writing(folder := run.model))
        if hosts.is_leader:
            folder = stack.enter_context(replacing_files(run.model, WEIGHT_FILES))
        hosts.gather()  # The earlier export's files are gone.
        write_model(
            folder, architecture, config_files, written.read, carried=carried, hosts=hosts, trained=mtp
        )
    return written


def _trains_turn_end(setup: Setup) -> bool:
    source = setup.model.source
    is_chat = setup.data.is_chat and not source.architecture.config.score
    return is_chat and bool(source.tokens) and turn_end(setup.model.tokenizer) in source.tokens
