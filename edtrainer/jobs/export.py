"""The `export` job: write a checkpoint, or any model that loads, as a Hugging Face folder."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import psutil

from edtrainer.config.load import ConfigFile, load_options
from edtrainer.config.training import ExportOptions
from edtrainer.data.text.tokenizer import Tokenizer, describing_ahead, load_tokenizer
from edtrainer.hf.adapters.files import adapter_files
from edtrainer.hf.adapters.peft_layout import read_adapter
from edtrainer.hf.checkpoint_weights import CheckpointWeights
from edtrainer.hf.export.proof import Proof
from edtrainer.hf.export.publishing import CARD_FILE, model_card, open_repository, upload
from edtrainer.hf.source import ModelSource
from edtrainer.hf.weights.carried_mtp import with_mtp_as
from edtrainer.hf.weights.loading import WeightSource
from edtrainer.hf.weights.writing import write_model
from edtrainer.hf.weights.written_weights import WrittenWeights
from edtrainer.io.errors import UserError
from edtrainer.io.files import write_text
from edtrainer.io.folders import output_folder, replacing_files, unused_folder, write_files
from edtrainer.io.hub import locate
from edtrainer.io.paths import default_cache_path, is_local
from edtrainer.io.terminal import say, warn
from edtrainer.jobs.keywords import ExportKeywords
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.runs.folder import RunFolder


@dataclass(frozen=True)
class ExportResult:
    # None if it was only uploaded.
    model: Path | None
    # The checkpoint's step, when the weights came from one.
    step: int | None
    # With `push`, the repository's page.
    url: str | None = None


def export(config: ConfigFile = None, **options: Unpack[ExportKeywords]) -> ExportResult:
    """Write `model` to the folder `out`, or upload it. Options are those of `edtrainer export`."""
    settings = load_options(ExportOptions, config, options)
    out = unused_folder(settings.out, "out") if settings.out else None
    if out:
        _check_place(out)
    source = ModelSource.open_any(settings.model)
    weights = source.weights()
    if settings.adapter and not (isinstance(weights, CheckpointWeights) and weights.tuning.lora):
        raise UserError(
            f"adapter: {settings.model} has no LoRA checkpoint to take one from. Leave out --adapter."
        )
    try:
        tokenizer = load_tokenizer(source.files, as_transformers=source.keeps_imposed_tokenizer())
    except UserError as error:
        warn(f"the export will have no tokenizer: {error}")
        tokenizer = None
    url = open_repository(settings.push, settings.public) if settings.push else None
    with contextlib.ExitStack() as stack:
        folder = out or Path(stack.enter_context(_scratch_folder()))
        write = _write_adapter if settings.adapter else _write_model
        say(proof := write(folder, source, weights, tokenizer, settings.dtype))
        if out and not is_local(out):
            _keep_from_cleanup(out)
        if settings.push:
            write_text(folder / CARD_FILE, model_card(settings.push, source, settings.adapter, proof))
            say(f"uploading to {url}")
            upload(locate(str(folder), ["*.*", "*/*.*"], "out"), settings.push)
    return ExportResult(out, int(source.checkpoint.name) if source.checkpoint else None, url)


def _check_place(out: Path) -> None:
    """Refuse the places that a run deletes or replaces."""
    path = out.resolve()
    for place in (path, *path.parents):
        is_step = place.parent.name == "checkpoints" and place.name.isdecimal()
        if is_step or place.name in ("start", "base"):
            run = RunFolder(place.parent.parent if is_step else place.parent)
            if run.read_record():
                raise UserError(
                    f"out: the run in {run.path} takes {place} for its own, and may delete it. Choose "
                    f"another place, such as {run.path / 'exports' / path.name}."
                )


def _keep_from_cleanup(out: Path) -> None:
    """In a bucket, Orbax deletes any folder among the checkpoints that lacks this file, as unfinished."""
    for place in (out, *out.parents):
        if place.parent.name == "checkpoints" and RunFolder(place.parent.parent).read_record():
            write_text(place / "commit_success.txt", "")


def _scratch_folder() -> tempfile.TemporaryDirectory:
    """In the cache, since /tmp is often small, or in memory."""
    cache = output_folder(str(default_cache_path()), "the cache")
    cache.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="upload-", dir=cache)


def _write_model(
    out: Path, source: ModelSource, weights: WeightSource, tokenizer: Tokenizer | None, dtype: str | None
) -> str:
    architecture, beside = source.architecture, source.config_files(tokenizer)
    written = WrittenWeights(architecture, weights.tensor, dtype)
    carried = with_mtp_as(dtype, architecture, weights.carried())
    with _describing_meanwhile(beside):
        with replacing_files(out) as folder:
            write_model(folder, architecture, beside, written.read, dtype, carried=carried)
        return _read_back(out, weights, written, tokenizer)


@contextlib.contextmanager
def _describing_meanwhile(files: dict[str, bytes]) -> Iterator[None]:
    """The read-back needs transformers' word on these tokenizer files, which takes seconds to get."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # It only saves time.
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            write_files(Path(scratch), files)
            stack.enter_context(describing_ahead(scratch, default_cache_path()))
        yield


def _read_back(out: Path, weights: WeightSource, written: WrittenWeights, tokenizer: Tokenizer | None) -> str:
    architecture = weights.architecture
    proof = Proof(architecture, Tuning(), tokenizer)
    # Logits need a layer of every stack, and a checkpoint is read only by whole stacks.
    room = psutil.virtual_memory().available // 4
    is_too_large = 4 * sum(weight.size for weight in architecture.weights.values()) > room
    # The very weights that were written give the same logits, so those would prove no more.
    is_plain_copy = not (isinstance(weights, CheckpointWeights) or written.is_rounded)
    if is_too_large or is_plain_copy:
        return proof.check_weights(out, written)
    if isinstance(weights, CheckpointWeights):
        proof = Proof(architecture, weights.tuning, tokenizer)
        logits = proof.trainer_logits(weights.stored, room)
    else:
        logits = proof.trainer_logits(weights.tensor)
    return proof.check_model(out, written, logits)


def _write_adapter(
    out: Path, source: ModelSource, weights: WeightSource, tokenizer: Tokenizer | None, dtype: str | None
) -> str:
    assert isinstance(weights, CheckpointWeights) and weights.tuning.lora
    architecture = source.architecture
    tensors = read_adapter(architecture, weights.tuning, weights.stored)
    tensors = {name: tensor.astype(dtype or "float32") for name, tensor in tensors.items()}
    beside = source.config_files(tokenizer)
    base, fingerprint = str(weights.record.adapter_base), weights.record.base_fingerprint
    with replacing_files(out) as folder:
        write_files(folder, adapter_files(architecture, weights.tuning, base, tensors, beside, fingerprint))
    return Proof(architecture, weights.tuning, tokenizer).check_adapter(out, tensors)
