"""Open whatever `--model` names: a Hub id, a model folder, an adapter, a run folder or one checkpoint."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from edtrainer.data.text.tokenizer import Tokenizer, load_tokenizer
from edtrainer.hf.adapters.base import ADAPTER_BASE, AdapterBase, fingerprint
from edtrainer.hf.adapters.config import ADAPTER_CONFIG, AdapterConfig
from edtrainer.hf.adapters.files import Adapted
from edtrainer.hf.adapters.folder import AdapterFolder
from edtrainer.hf.adapters.peft_layout import head_module
from edtrainer.hf.adapters.tensors import AdapterTensors
from edtrainer.hf.adapters.untied import Untied, untied
from edtrainer.hf.checkpoint_weights import CheckpointWeights
from edtrainer.hf.config_files import GENERATION_FILE
from edtrainer.hf.continued_adapter import ContinuedAdapter
from edtrainer.hf.frozen_weights import FrozenWeights
from edtrainer.hf.model_files import PROCESSOR_FILES, ModelFiles
from edtrainer.hf.weights.carried_mtp import WithMtp
from edtrainer.hf.weights.carried_tower import CarriedTower
from edtrainer.hf.weights.easydel_files import EasyDelFiles, is_easydel
from edtrainer.hf.weights.loading import Merged, Tensors, WeightSource
from edtrainer.hf.weights.new_head import NewHead
from edtrainer.hf.weights.new_rows import NewRows, resized
from edtrainer.hf.weights.tensor_files import TensorFiles
from edtrainer.hf.weights.weight_files import open_weights
from edtrainer.io.errors import UserError
from edtrainer.io.hub import locate
from edtrainer.io.paths import is_local, to_path
from edtrainer.models.families import Architecture, read_architecture
from edtrainer.models.families.scoring import scoring_settings
from edtrainer.models.settings import read_json
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.runs.folder import RunFolder, RunRecord, find_in_run


@dataclass(frozen=True)
class ModelSource(ModelFiles):
    checkpoint: Path | None = None
    # For an adapter: the model that it adapts.
    base: "ModelSource | None" = None
    easydel: EasyDelFiles | None = None
    # The tokens whose rows train even where the rest is frozen: added ones, and an adapter's.
    tokens: tuple[int, ...] = ()
    # If rows start anew: the model as it is stored, and what `NewRows` takes.
    stored: "ModelSource | None" = None
    new_rows: tuple[Sequence[int], Mapping[int, int | None]] = field(default_factory=lambda: ((), {}))
    # If its score head is new: the language model that it is made from.
    generator: "ModelSource | None" = None
    # If a checkpoint's adapter is to train further: that checkpoint, as it was opened.
    continued: "ModelSource | None" = None
    # If an adapter is to count as a plain model: that adapter.
    merged: "ModelSource | None" = None

    @classmethod
    def open(cls, name: str) -> "ModelSource":
        """Open a model that generates text."""
        source = cls.open_any(name)
        source.require_text("model")
        return source

    @classmethod
    def open_any(cls, name: str, adapter: bool = True) -> "ModelSource":
        """Open a reward model too. With `adapter` off, an adapter in the folder is passed over."""
        if is_local(path := to_path(name)) and is_easydel(path):
            saved = EasyDelFiles(path)
            return cls(
                name, str(saved.folder), saved.folder, read_architecture(*saved.settings()), easydel=saved
            )
        home, checkpoint = find_in_run(path) or (None, None)
        files = str(home) if home else name
        folder = locate(files, ["config.json", GENERATION_FILE, ADAPTER_CONFIG, *PROCESSOR_FILES], "model")
        if adapter and (folder / ADAPTER_CONFIG).exists():
            return cls._open_adapter(name, files, folder)
        path = folder / "config.json"
        if not path.exists():
            raise UserError(
                f"model: {name} has no config.json. Give a Hugging Face model, an adapter or a run folder."
            )
        source = cls(name, files, folder, read_architecture(read_json(path), str(path)), checkpoint)
        record = source.run_record() if checkpoint else None
        return source.with_tower() if record and record.tuning.get("images") else source

    @classmethod
    def _open_adapter(cls, name: str, own: str, folder: Path) -> "ModelSource":
        config = AdapterConfig(folder)
        try:
            base = cls.open_any(config.base, adapter=False)
        except UserError as error:
            raise UserError(
                f"{error}\nThat model is the base_model_name_or_path in {folder / ADAPTER_CONFIG}. If it has "
                "moved, correct it there."
            ) from None
        adapter = AdapterFolder.fetch(own, folder)
        if adapter.trained_on and adapter.trained_on.long_rope:
            base = base.with_long_rope()
        tensors = AdapterTensors(adapter.weights, base.architecture)
        base = base.with_tower() if tensors.reaches_tower() else base
        vocab = max(
            [tensors.saved_vocabulary() or base.architecture.config.vocab, *(n + 1 for n in config.tokens)]
        )
        base = base.with_tables(vocab, unties=tensors.unties_head())
        files = own if adapter.has_tokenizer else base.files
        base = base.with_score_head(load_tokenizer(files)) if config.has_score_head else base
        tokens = tuple(sorted(config.tokens))
        return replace(
            base, name=name, files=files, checkpoint=None, base=base, adapter=adapter, tokens=tokens
        )

    def facts(self) -> dict[str, Any]:
        """Return what all hosts must agree on before they read the weights."""
        checkpoint = self.checkpoint.name if self.checkpoint else None
        return {"config.json": self.architecture.settings, "checkpoint": checkpoint}

    def require_text(self, option: str) -> None:
        if self.architecture.config.score:
            raise UserError(
                f"{option}: this needs a model that generates text, and {self.name} "
                f"{'trains as' if self.generator else 'is'} a reward model, which gives only scores."
            )

    def with_tower(self) -> "ModelSource":
        """The model with its vision tower, for a job with images."""
        return self._changed(Architecture.with_tower)

    def with_long_rope(self) -> "ModelSource":
        """The model with LongRoPE's long factors at every length, if it has any."""
        return self._changed(Architecture.with_long_rope)

    def _changed(self, change: Callable[[Architecture, str], Architecture]) -> "ModelSource":
        """Apply a change of architecture to this model and to those that it is made from."""
        architecture = change(self.architecture, str(self.folder / "config.json"))
        if architecture is self.architecture:
            return self
        names = "base", "stored", "generator", "continued", "merged"
        inner = {name: source._changed(change) for name in names if (source := getattr(self, name))}
        return replace(self, architecture=architecture, **inner)

    def with_rows(self, tokens: Mapping[int, int | None], new: Sequence[int]) -> "ModelSource":
        """The model with a row for each of the `new` ids, in which the rows of `tokens` train.

        `tokens` maps each to the token whose row it starts from if its own is untrained, or to None.
        """
        trained = tuple(sorted({*self.tokens, *tokens}))
        if self.base and self.adapter:
            if AdapterTensors(self.adapter.weights, self.architecture).saved_vocabulary():
                raise UserError(
                    f"add_tokens: {self.name} is an adapter with its own embedding or head, which cannot "
                    "take new rows. Pass --from-adapter merge, or --add-tokens none."
                )
            base = self.base.with_rows(tokens, new)
            return replace(self, base=base, architecture=base.architecture, tokens=trained)
        architecture = resized(
            self.architecture, max(max(new, default=0) + 1, self.architecture.config.vocab)
        )
        return replace(self, architecture=architecture, tokens=trained, stored=self, new_rows=(new, tokens))

    def with_tables(self, vocab: int, unties: bool) -> "ModelSource":
        """The model as an adapter had it: with more or fewer rows, and perhaps with its head untied."""
        if vocab == self.architecture.config.vocab and not unties:
            return self
        architecture = resized(untied(self.architecture) if unties else self.architecture, vocab)
        return replace(self, architecture=architecture, stored=self, new_rows=((), {}))

    def with_score_head(self, tokenizer: Tokenizer | None) -> "ModelSource":
        """The model as a reward model, if it is none yet. As in TRL, with no padding token EOS stands in."""
        if self.architecture.config.score:
            return self
        if self.base:
            base = self.base.with_score_head(tokenizer)
            return replace(self, base=base, architecture=base.architecture)
        own, ids = self.architecture, (tokenizer.pad_id, tokenizer.eos_id) if tokenizer else ()
        pad = next((token for token in ids if token is not None and token < own.config.vocab), None)
        scoring = read_architecture(
            scoring_settings(own.settings, own.family, pad), str(self.folder / "config.json")
        )
        scoring = scoring.with_tower(str(self.folder / "config.json")) if own.config.vision else scoring
        return replace(self, architecture=scoring, generator=self, stored=None)

    def with_adapter_merged(self) -> "ModelSource":
        """A checkpoint's adapter is merged as it is."""
        return (
            replace(self, base=None, tokens=(), stored=None, generator=None, merged=self)
            if self.base
            else self
        )

    def with_adapter_continued(self) -> "ModelSource":
        """An adapter's folder is continued as it is."""
        if self.base or not (tuning := self.adapter_tuning()):
            return self
        return replace(self, continued=self, tokens=tuning.tokens)

    def adapter_tuning(self) -> Tuning | None:
        """Return how the adapter trained, if this is one, or a checkpoint with one."""
        if self.base:
            return self._adapted().tuning
        record = self.run_record() if self.checkpoint else None
        return Tuning.from_json(record.tuning) if record and record.tuning.get("lora") else None

    @property
    def plain_base(self) -> "ModelSource":
        """The model as it is stored: without an adapter beside it, new rows or a new head."""
        inner = self.base or self.stored or self.generator
        return inner.plain_base if inner else self

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.weights())

    def weights(self) -> WeightSource:
        """Finds the weights and checks them, without reading them yet."""
        if self.base:
            return self._adapted()
        if self.continued and self.checkpoint:
            own = checkpoint_weights(self.checkpoint, self.continued.architecture)
            return ContinuedAdapter(own, replace(self, continued=None).weights())
        if self.stored:
            stored = self.stored.weights()
            is_untied = self.stored.architecture.config.tied_head and not self.architecture.config.tied_head
            return NewRows(Untied(stored) if is_untied else stored, self.architecture, *self.new_rows)
        if self.generator:
            return NewHead(self.generator.weights(), self.architecture)
        if self.merged:
            return Merged(self.merged.weights())
        if self.easydel:
            return TensorFiles(self.folder, self.architecture, self.easydel)
        if self.checkpoint:
            own = checkpoint_weights(self.checkpoint, self.architecture)
            has_all = own.architecture.config == self.architecture.config
            return own if has_all else CarriedTower(own, self.architecture)
        return open_weights(self.files, self.folder, self.architecture)

    def carried(self) -> Tensors:
        """As `WeightSource.carried`, but from a server that sends ranges it fetches only the headers."""
        if inner := self.base or self.stored or self.generator or self.merged:
            return inner.carried()
        if not (self.checkpoint or self.easydel):
            with contextlib.suppress(UserError):
                return open_weights(self.files, self.folder, self.architecture, may_download=False).carried()
        return self.weights().carried()

    def held(self, dtype: str) -> Tuning:
        """As `WeightSource.held`, but it fetches no plain model's weights."""
        return self.weights().held(dtype) if self.base or self.checkpoint else Tuning(dtype)

    def _adapted(self) -> Adapted:
        assert self.base and self.adapter
        folder, base = self.adapter.weights, self.plain_base
        record = self.run_record() if self.files == self.adapter.files else None
        trained_on = self.adapter.trained_on or AdapterBase(
            bits=record.tuning.get("bits") if record else None
        )
        if trained_on.fingerprint and trained_on.fingerprint != base.fingerprint:
            has_copy = record and record.copies_base
            run = f", or give the run, {folder.parent}, which has its own copy" if has_copy else ""
            raise UserError(
                f"model: the adapter {self.name} was trained on other weights than its base, {base.name}, "
                f"has now. Name the original in its {ADAPTER_CONFIG} (base_model_name_or_path){run}.\n"
                f"To put it on these weights all the same, set fingerprint to null in its {ADAPTER_BASE}."
            )
        return Adapted(self.base.weights(), folder, trained_on.bits)

    def frozen_dtype(self) -> str:
        """The weights' type, with no download: that of local files, else of config.json, else float32."""
        if self.checkpoint or self.base or self.merged:  # Trained and merged weights are float32.
            return "float32"
        if inner := self.stored or self.generator:
            return inner.frozen_dtype()
        with contextlib.suppress(UserError):
            return TensorFiles(self.folder, self.architecture, self.easydel).dtype
        stated = self.architecture.settings.get("dtype") or self.architecture.settings.get("torch_dtype")
        stated = "bfloat16" if self.architecture.quantization else stated
        return stated if stated in ("bfloat16", "float16") else "float32"


def checkpoint_weights(checkpoint: Path, architecture: Architecture) -> CheckpointWeights:
    """The result has a vision tower only if the run had one."""
    run = RunFolder(checkpoint.parent.parent)
    if architecture.config.vision and (record := run.read_record()) and not record.tuning.get("images"):
        architecture = read_architecture(architecture.settings, str(run.base / "config.json"))
    return CheckpointWeights(checkpoint, frozen_weights(run, architecture))


def frozen_weights(run: RunFolder, architecture: Architecture) -> FrozenWeights:
    return FrozenWeights(run, architecture, open_run_base)


def open_run_base(run: RunFolder, record: RunRecord, architecture: Architecture) -> WeightSource:
    """Open the model that a run's adapter names, check it, and give it the run's vocabulary and head."""
    name, why = str(record.adapter_base), f"The run in {run.path} needs that model as its adapter's base"
    fix = "Put the original back, or say where it is in adapter_base of the run's run.json"
    try:
        base = ModelSource.open_any(name, adapter=False)
        is_same = record.base_fingerprint in (None, base.fingerprint)
    except UserError as error:
        raise UserError(f"{error}\n{why}. {fix}.") from None
    if not is_same:
        raise UserError(f"model: the weights of {name} have changed. {why}. {fix}.")
    base = base.with_tower() if architecture.config.vision else base
    base = base.with_long_rope() if architecture.has_long_rope else base
    unties = head_module(base.architecture) and "head" in architecture.weights
    base = base.with_tables(architecture.config.vocab, bool(unties))
    weights = (base.with_score_head(None) if architecture.config.score else base).weights()
    return WithMtp(weights) if architecture.config.mtp else weights
