"""The `export` job: write a checkpoint, or any model that loads, as a Hugging Face folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edtrainer.config.load import ConfigFile, load_options
from edtrainer.config.training import ExportOptions
from edtrainer.data.tokenizer import load_tokenizer
from edtrainer.io.errors import UserError
from edtrainer.io.files import replacing_files, unused_folder, write_files
from edtrainer.io.terminal import warn
from edtrainer.models.hf.adapters import adapter_files, read_adapter
from edtrainer.models.hf.export import write_model
from edtrainer.models.hf.loading import WeightSource
from edtrainer.pretrained.checkpoint_weights import CheckpointWeights
from edtrainer.pretrained.source import ModelSource


@dataclass(frozen=True)
class ExportResult:
    model: Path
    # The checkpoint's step, when the weights came from one.
    step: int | None


def export(config: ConfigFile = None, **options: Any) -> ExportResult:
    """Write `model` to the folder `out`. Options are those of `edtrainer export`."""
    settings = load_options(ExportOptions, config, options)
    out = unused_folder(settings.out, "out")
    source = ModelSource.open(settings.model)
    weights = source.weights()
    try:
        tokenizer = load_tokenizer(source.files)
    except UserError as error:
        warn(f"the export will have no tokenizer: {error}")
        tokenizer = None
    beside = source.config_files(tokenizer)
    with replacing_files(out) as folder:
        if settings.adapter:
            write_files(folder, _adapter(weights, settings, beside))
        else:
            carried = weights.carried()
            write_model(folder, source.architecture, beside, weights.tensor, settings.dtype, carried=carried)
    return ExportResult(out, int(source.checkpoint.name) if source.checkpoint else None)


def _adapter(weights: WeightSource, settings: ExportOptions, beside: dict[str, bytes]) -> dict[str, bytes]:
    if not (isinstance(weights, CheckpointWeights) and (lora := weights.tuning.lora)):
        raise UserError(
            f"adapter: {settings.model} has no LoRA checkpoint to take one from. Leave out --adapter."
        )
    tensors = read_adapter(weights.architecture, lora, weights.stored)
    tensors = {name: tensor.astype(settings.dtype or "float32") for name, tensor in tensors.items()}
    return adapter_files(weights.architecture, lora, str(weights.adapter_base), tensors, beside)
