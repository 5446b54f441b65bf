"""What lies beside a model's weights: its tokenizer, its processor, its configs and its run's record."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from edtrainer.config.data import DataOptions
from edtrainer.config.yaml_file import read_options
from edtrainer.data.prepare import tokenizer_for
from edtrainer.data.text.auto_tokenizer import PROCESSOR_TEMPLATE
from edtrainer.data.text.markers import add_tokens
from edtrainer.data.text.tokenizer import Tokenizer
from edtrainer.data.text.with_images import seeing
from edtrainer.hf.adapters.folder import AdapterFolder
from edtrainer.hf.config_files import GENERATION_FILE, config_files
from edtrainer.hf.weights.writing import json_bytes
from edtrainer.io.errors import UserError
from edtrainer.io.paths import to_path
from edtrainer.models.families import Architecture
from edtrainer.models.settings import read_json
from edtrainer.runs.folder import RunFolder, RunRecord

PROCESSOR_FILES = ["*processor_config.json", PROCESSOR_TEMPLATE]


@dataclass(frozen=True)
class ModelFiles:
    name: str
    # The Hub id, folder or URL of the model's tokenizer, and of a plain model's weights.
    files: str
    # On this disk, with the model's configs in it.
    folder: Path
    architecture: Architecture
    # If this is an adapter, its own files. They come before those of the model that it adapts.
    adapter: AdapterFolder | None = field(default=None, kw_only=True)

    def tokenizer(self, options: DataOptions, as_transformers: bool = False) -> Tokenizer:
        """The tokenizer that `options` name, or else the model's, fitted to the model."""
        as_transformers |= not options.tokenizer and self.keeps_imposed_tokenizer()
        tokenizer = tokenizer_for(options, self.files, as_transformers)
        if record := self.run_record():  # A run's config.yaml names the tokenizer without these.
            tokenizer = add_tokens(tokenizer, record.options["add_tokens"])
        adapter = self.adapter.configs if self.adapter else None
        return self.fit_tokenizer(seeing(tokenizer, options, self.folder, adapter))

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

    def keeps_imposed_tokenizer(self) -> bool:
        """Whether this is from a run that took whatever transformers built for the model's tokenizer."""
        record, config = self.run_record(), RunFolder(to_path(self.files).resolve().parent).config
        if not (record and record.imposed_tokenizer and config.exists()):
            return False
        return not read_options(config).get("tokenizer")

    def run_record(self) -> RunRecord | None:
        """That of the run whose folder the model is in, if it is in one."""
        folder = to_path(self.files).resolve()
        run = RunFolder(folder.parent)
        return run.read_record() if folder in (run.base, run.model, run.adapter) else None

    @property
    def generation_file(self) -> Path:
        """An adapter's own, or else the model's, which may not exist."""
        own = self.adapter and self.adapter.configs / GENERATION_FILE
        return own if own and own.exists() else self.folder / GENERATION_FILE

    def config_files(self, tokenizer: Tokenizer | None, chat: bool = False) -> dict[str, bytes]:
        """The files that go beside the weights in an export."""
        paths = [path for pattern in PROCESSOR_FILES for path in sorted(self.folder.glob(pattern))]
        processor = {path.name: path.read_bytes() for path in paths}
        if PROCESSOR_TEMPLATE in processor and tokenizer and (used := tokenizer.templates.get("default")):
            # Servers prefer this template to the tokenizer's, with which the model trains.
            own = read_json(self.folder / PROCESSOR_TEMPLATE)
            if own.get("chat_template") != used:
                processor[PROCESSOR_TEMPLATE] = json_bytes(own | {"chat_template": used})
        return processor | config_files(self.architecture.settings, self.generation_file, tokenizer, chat)
