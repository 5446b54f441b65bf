"""The data stage: read the rows, and settle the options that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from edtrainer.config.training import TrainOptions
from edtrainer.data.prepare import prepare_training, with_defaults
from edtrainer.data.preparer import Preparer
from edtrainer.data.sources.corpus import resolve
from edtrainer.data.store.row_length import RowLength
from edtrainer.data.store.together import Share
from edtrainer.data.text.encode import PARSER_VERSION
from edtrainer.hf.row_length import check_row_length, row_length
from edtrainer.hf.vocabulary import markers_to_train, with_added_tokens
from edtrainer.jobs.stages.data_kinds import Examples, Rollouts, TrainingData
from edtrainer.jobs.stages.fork import Parent
from edtrainer.jobs.stages.history import NO_HISTORY, RunHistory
from edtrainer.jobs.stages.images import for_images
from edtrainer.jobs.stages.model import ModelSpec
from edtrainer.jobs.stages.settings import JobSettings
from edtrainer.jobs.stages.site import Site
from edtrainer.models.config import DecoderConfig
from edtrainer.objectives.registry import row_spec
from edtrainer.planning.pacing import SIZES, choose_pacing
from edtrainer.planning.sizing import default_shards
from edtrainer.rl.dataset import PromptDataset, online_objective


def read_data(
    settings: JobSettings, model: ModelSpec, site: Site, history: RunHistory = NO_HISTORY
) -> tuple[JobSettings, ModelSpec, TrainingData]:
    """Read the data for training. The model gains the markers that it lacks, and the rows' defaults."""
    reader = DataReader(site, history)
    if model.tokenizer.prints_date:
        settings = settings.fill({"template_date": str(site.today)})
    if history.parent and "seq_len" in settings.derived:
        settings, data = _read_for_fork(reader, settings, model, history.parent)
    else:
        data = reader.read(settings.options, model)
    if data.is_chat and not history.past:
        settings, model, data = _with_markers(reader, settings, model, data)
    settings = settings.fill({"seq_len": data.train.seq_len})
    with site.hosts.together():
        check_row_length(model.config, data.train.seq_len, data.train.shape)
    is_new_job = not history.past
    if history.parent:
        is_new_job = history.parent.is_new_job(settings.options, data.train)
        settings = history.parent.refit(settings, is_new_job)
    if is_new_job and data.train.rows and settings.options.init == "pretrained":
        settings, data = _paced(reader, settings, model, data)
    system = (settings.options.system or data.train.system) if data.is_chat else None
    tokenizer = with_defaults(model.tokenizer, system, data.train.thinks)
    # A fork has its parent's arrays, whatever its own data.
    if data.has_images or (history.past and history.past.tuning.get("images")):
        model = for_images(settings.options, model)
    return settings, model._replace(tokenizer=tokenizer), data


@dataclass(frozen=True)
class DataReader:
    """Reading again under other options packs the rows again. Their tokens are cached."""

    site: Site
    history: RunHistory = NO_HISTORY
    # Whether held-out rows must be as long as the others.
    one_length: bool = False

    def read(self, options: TrainOptions, model: ModelSpec, length: RowLength | None = None) -> TrainingData:
        hosts, past = self.site.hosts, self.history.past
        with hosts.together():
            if objective := online_objective(options):
                as_text = bool(past and past.cells_as_text)
                prompts = PromptDataset.read(options, objective, *model, self.site.date(options), as_text)
                return Rollouts(prompts.data, None, prompts)
            rows = row_spec(options.objective)
            sizes = length or self.row_length(options, model.config)
        version = (
            self.history.earlier.data_identity.parser_version if self.history.earlier else PARSER_VERSION
        )
        if hosts.count > 1:
            preparer = partial(
                Preparer, tokenizer=model.tokenizer, seq_len=sizes, rows=rows, parser_version=version
            )
            options = self._tokenise_together(options, preparer)
        prepare = partial(prepare_training, one_length=self.one_length, parser_version=version)
        return Examples(*hosts.leader_first(lambda: prepare(options, model.tokenizer, sizes, rows)))

    def _tokenise_together(self, options: TrainOptions, preparer: Callable[..., Preparer]) -> TrainOptions:
        """Share the work on large corpora. Return the options with the folder that holds the stores."""
        hosts, folder = self.site.hosts, self.history.folder
        is_open = bool(folder and not (options.store_dir or options.cache_dir))
        with hosts.together():
            is_stored = options.data is not None and not options.streaming
            corpora = resolve(options.data or [], options, options.split, held_out=False) if is_stored else []
            is_cached = is_open and preparer(options).has_large_stores(corpora)
        # Unless `edtrainer data` has been first, the run folder is the one place that all are known to share.
        if not all(hosts.gather(is_cached)) and folder and is_open:
            options = options.model_copy(update={"store_dir": str(folder.store)})
        with hosts.together():
            preparer(options).tokenise_share(corpora, Share(hosts.index, hosts.count))
        return options

    def row_length(self, options: TrainOptions, config: DecoderConfig) -> RowLength:
        shards = default_shards(options, self.site.machine) if options.init == "pretrained" else None
        return row_length(config, options.seq_len, shards)


def with_pacing(settings: JobSettings, data: TrainingData, site: Site) -> JobSettings:
    """Choose the batch, the epochs and how full the rows are, for fine-tuning on stored data."""
    options = settings.options
    shards = default_shards(options, site.machine)
    steps_are_set = bool(options.steps or options.cooldown)
    pacing = choose_pacing(data.train, shards, options.batch_size, options.epochs, steps_are_set)
    if options.packing and not all(map(settings.is_users, SIZES)):
        settings = settings.fill({"row_fill": pacing.row_fill})
    return settings.fill({"batch_size": pacing.batch_size, "epochs": pacing.epochs})


def _read_for_fork(
    reader: DataReader, settings: JobSettings, model: ModelSpec, parent: Parent
) -> tuple[JobSettings, TrainingData]:
    """Keep the length that the parent chose, unless it is too short or the fork is a new job."""
    options = settings.options
    with reader.site.hosts.together():
        length = reader.row_length(options, model.config)
    if options.on_long == "error":
        length = length._replace(given=None, preferred=options.seq_len)
    data = reader.read(options, model, length)
    if parent.is_new_job(options, data.train):
        settings = settings.unset(["seq_len"])
        return settings, reader.read(settings.options, model)
    if data.train.seq_len != options.seq_len:
        settings = settings.unset(["seq_len"])
    return settings, data


def _with_markers(
    reader: DataReader, settings: JobSettings, model: ModelSpec, data: TrainingData
) -> tuple[JobSettings, ModelSpec, TrainingData]:
    with reader.site.hosts.together():
        markers = markers_to_train(settings.options, *model, may_fetch=not reader.site.is_plan)
        grown = ModelSpec(*with_added_tokens(*model, markers))
    settings = settings.fill({"add_tokens": markers or None})
    if grown.tokenizer.fingerprint != model.tokenizer.fingerprint:
        data = reader.read(settings.options, grown)
    return settings, grown, data


def _paced(
    reader: DataReader, settings: JobSettings, model: ModelSpec, data: TrainingData
) -> tuple[JobSettings, TrainingData]:
    """Pacing counts full rows, so a fork first drops the `row_fill` that its parent chose."""
    was_filled = "row_fill" in settings.derived
    settings = settings.unset_derived("batch_size", "row_fill")
    if was_filled:
        data = reader.read(settings.options, model)
    with reader.site.hosts.together():
        settings = with_pacing(settings, data, reader.site)
    if "row_fill" in settings.derived:
        data = reader.read(settings.options, model)
    return settings, data
