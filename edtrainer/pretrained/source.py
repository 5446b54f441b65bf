"""Open whatever `--model` names: a Hub id, a model folder, an adapter, a run folder or one checkpoint."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from edtrainer.config.data import DEFAULT_SEQ_LEN
from edtrainer.data.tokenizer import Tokenizer
from edtrainer.io.errors import UserError
from edtrainer.io.files import is_local, to_path
from edtrainer.io.hub import locate
from edtrainer.io.terminal import warn
from edtrainer.models.families import Architecture, read_architecture
from edtrainer.models.hf.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapted, AdapterConfig
from edtrainer.models.hf.easydel_files import EasyDelFiles, is_easydel
from edtrainer.models.hf.loading import WeightSource
from edtrainer.models.hf.tensor_files import INDEX_FILE, TensorFiles
from edtrainer.models.settings import read_json
from edtrainer.pretrained.checkpoint_weights import CheckpointWeights
from edtrainer.pretrained.config_files import GENERATION_FILE, config_files
from edtrainer.runs.folder import find_in_run

_TOKENIZER_FILES = ["tokenizer.json", "vocab.json", "vocab.txt", "*.model", "tekken.json"]
_PROCESSOR_FILES = ["*processor_config.json", "chat_template.json"]


@dataclass(frozen=True)
class ModelSource:
    name: str
    # The Hub id, folder or URL of the model's tokenizer, and of a plain model's weights.
    files: str
    # On this disk, with the model's configs in it.
    folder: Path
    architecture: Architecture
    checkpoint: Path | None = None
    # For an adapter, the model that it adapts, and where its own configs are.
    base: "ModelSource | None" = None
    adapter_folder: Path | None = None
    easydel: EasyDelFiles | None = None

    @classmethod
    def open(cls, name: str, adapter: bool = True) -> "ModelSource":
        """With `adapter` off, an adapter in the folder is passed over."""
        if is_local(path := to_path(name)) and is_easydel(path):
            saved = EasyDelFiles(path)
            return cls(
                name, str(saved.folder), saved.folder, read_architecture(*saved.settings()), easydel=saved
            )
        home, checkpoint = find_in_run(path) or (None, None)
        files = str(home) if home else name
        folder = locate(files, ["config.json", GENERATION_FILE, ADAPTER_CONFIG, *_PROCESSOR_FILES], "model")
        if adapter and (folder / ADAPTER_CONFIG).exists():
            return cls._open_adapter(name, folder)
        path = folder / "config.json"
        if not path.exists():
            raise UserError(
                f"model: {name} has no config.json. Give a Hugging Face model, an adapter or a run folder."
            )
        return cls(name, files, folder, read_architecture(read_json(path), str(path)), checkpoint)

    @classmethod
    def _open_adapter(cls, name: str, folder: Path) -> "ModelSource":
        base_name = AdapterConfig(folder).base
        try:
            base = cls.open(base_name, adapter=False)
        except UserError as error:
            raise UserError(
                f"{error}\nThat model is the base_model_name_or_path in {folder / ADAPTER_CONFIG}. If it has "
                "moved, correct it there."
            ) from None
        found = locate(name, _TOKENIZER_FILES, "model")
        files = name if any(any(found.glob(pattern)) for pattern in _TOKENIZER_FILES) else base.files
        return replace(base, name=name, files=files, checkpoint=None, base=base, adapter_folder=folder)

    @property
    def generation_file(self) -> Path:
        """An adapter's own, or else the model's, which may not exist."""
        own = self.adapter_folder and self.adapter_folder / GENERATION_FILE
        return own if own and own.exists() else self.folder / GENERATION_FILE

    def config_files(self, tokenizer: Tokenizer | None, chat: bool = False) -> dict[str, bytes]:
        """The files that go beside the weights in an export."""
        paths = [path for pattern in _PROCESSOR_FILES for path in sorted(self.folder.glob(pattern))]
        processor = {path.name: path.read_bytes() for path in paths}
        return processor | config_files(self.architecture.settings, self.generation_file, tokenizer, chat)

    def weights(self) -> WeightSource:
        """Fetches the weights and checks them, without reading them yet. An adapter is merged in."""
        if self.base:
            return Adapted(self.base.weights(), locate(self.name, [ADAPTER_CONFIG, ADAPTER_WEIGHTS], "model"))
        if self.easydel:
            return TensorFiles(self.folder, self.architecture, self.easydel)
        if self.checkpoint:
            return CheckpointWeights(self.checkpoint, self.architecture)
        return TensorFiles(locate(self.files, ["model*.safetensors", INDEX_FILE], "model"), self.architecture)

    def frozen_dtype(self) -> str:
        """The weights' type, with no download: that of local files, else of config.json, else float32."""
        if self.checkpoint or self.base:  # Trained and merged weights are float32.
            return "float32"
        with contextlib.suppress(UserError):
            return TensorFiles(self.folder, self.architecture, self.easydel).dtype
        stated = self.architecture.settings.get("dtype") or self.architecture.settings.get("torch_dtype")
        stated = "bfloat16" if self.architecture.quantization else stated
        return stated if stated in ("bfloat16", "float16") else "float32"

    def row_length(self, seq_len: int | None) -> int:
        config = self.architecture.config
        limit = config.length_limit
        seq_len = seq_len or min(DEFAULT_SEQ_LEN, limit or config.max_length, config.max_length)
        if limit and seq_len > limit:
            reason = (
                "has no positions"
                if config.learned_positions
                else "changes its rope in a way that is not implemented"
            )
            raise UserError(f"seq_len is {seq_len}, and beyond {limit} this model {reason}. Lower --seq-len.")
        if seq_len > config.max_length:
            warn(
                f"seq_len {seq_len} is beyond the model's max_position_embeddings ({config.max_length}); "
                "it has not seen such positions."
            )
        return seq_len

    def fit_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """Without the added tokens that the model has no rows for, such as Gemma 3's for images."""
        vocab = self.architecture.config.vocab
        if tokenizer.size <= vocab:
            return tokenizer
        added = tokenizer.backend.get_added_tokens_decoder()
        needed = tokenizer.bos_id, tokenizer.eos_id
        if any(token not in added or token in needed for token in range(vocab, tokenizer.size)):
            raise UserError(
                f"The tokenizer has {tokenizer.size:,} ids, but the embedding of {self.name} "
                f"has only {vocab:,} rows (vocab_size). Use the model's own tokenizer, "
                "or raise vocab_size and pass --init random."
            )
        return replace(tokenizer, size=vocab)
