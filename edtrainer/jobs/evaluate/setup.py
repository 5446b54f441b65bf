"""Everything that `eval` checks and decides before it reads any weights."""

from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from edtrainer.config.rl import RLOptions
from edtrainer.config.training import EvaluateOptions, TrainOptions, as_training
from edtrainer.data.prepare import prepare_evaluation
from edtrainer.data.prepared import Prepared
from edtrainer.data.sources.corpus import resolve
from edtrainer.data.store.row_length import RowLength
from edtrainer.evaluation.episodes import check_environments, environment_rewards
from edtrainer.evaluation.measures import HeldOutPrompts, Measures, default_scores
from edtrainer.hf.row_length import check_row_length, row_length
from edtrainer.hf.teacher import named
from edtrainer.hf.weights.loading import WeightSource
from edtrainer.inference.agents.agent import Agent
from edtrainer.inference.run_reading import warn_of_missing_tools
from edtrainer.io.errors import UserError
from edtrainer.io.terminal import say
from edtrainer.jobs.evaluate.from_run import (
    as_in_run,
    differences_from_run,
    starting_weights,
    with_objective_for,
)
from edtrainer.jobs.evaluate.own_columns import with_runs_columns
from edtrainer.jobs.evaluate.own_data import OwnData
from edtrainer.jobs.stages.data import DataReader
from edtrainer.jobs.stages.data_kinds import Rollouts, RowSizes
from edtrainer.jobs.stages.images import for_images
from edtrainer.jobs.stages.layout import describe_work
from edtrainer.jobs.stages.model import ModelSpec, open_model
from edtrainer.jobs.stages.objective import Goal, choose_objective
from edtrainer.jobs.stages.settings import JobSettings, with_values
from edtrainer.jobs.stages.site import Site
from edtrainer.models.weights import Params
from edtrainer.objectives.interface import Objective
from edtrainer.objectives.language_model import LanguageModel
from edtrainer.objectives.registry import find_objective, row_spec
from edtrainer.rl.prompts import held_out_room, questions_by_source, read_prompts
from edtrainer.runtime.placement import Placement, place
from edtrainer.tracking.units import size


class Placed(NamedTuple):
    """A model whose weights are checked and planned for, but not read."""

    weights: WeightSource
    placement: Placement

    def read(self) -> Params:
        return self.weights.load(self.placement.decoder.tuning, self.placement.decoder.mesh)


@dataclass(frozen=True)
class Setup:
    model: ModelSpec
    placed: Placed
    # What `against` names, and the policy that the objective's loss is relative to. They may be one.
    base: Placed | None
    reference: Placed | None
    # None with tasks alone, or with prompts that have no answers.
    data: Prepared | None
    goal: Goal
    measures: Measures
    notes: list[str]

    def describe(self) -> list[str]:
        return self.notes + self.measures.describe() + self.placed.placement.describe()


def set_up(asked: EvaluateOptions, own: OwnData | None, site: Site) -> Setup:
    """`own` is given if `asked` names the data that the model's run held out."""
    hosts, date = site.hosts, site.date(asked)
    with hosts.together():
        asked = asked if own else with_runs_columns(asked)
        options = as_training(asked)
        model = open_model(options)
        base = _open_base(options, model, asked.against) if asked.against else None
        options = with_objective_for(model.source, options)
        configs = [each.config for each in (model, base) if each]
        length = row_length(min(configs, key=lambda config: config.most_positions), options.seq_len)
        # As in GRPO, the rows are then prompts, which need no answers.
        has_only_prompts = options.has_tools or bool(
            options.scores and not base and _is_online(options.objective)
        )
        warn_of_missing_tools(options.model, options)

    with own.reading() if own else nullcontext():
        if own and own.split_options():
            data, prompts = _read_share(with_values(options, own.split_options()), model, site)
        else:
            length = own.row_length(length) if own else length
            data, prompts = _read_all(options, model, length, site, has_only_prompts)
    if has_only_prompts:
        options = options.model_copy(update={"objective": "auto", "rl": RLOptions()})
    sizes = RowSizes(length.unmeasured)
    if data:
        sizes = RowSizes(data.seq_len, data.shape, data=data, image_tokens=data.image_tokens)

    with hosts.together():
        if sizes.image_tokens or (prompts and prompts.has_images):
            model, base = for_images(options, model), base and for_images(options, base)
        for config in dict.fromkeys(configs):
            check_row_length(config, sizes.seq_len, sizes.shape)
        _, goal = choose_objective(as_in_run(JobSettings(options), sizes.shape), sizes, model.tokenizer)
        placed = _place(model.source.weights(), options, sizes, goal.objective, site)
        placed_base = reference = None
        if base:
            placed_base = _place_beside(placed.placement, base.source.weights(), options, sizes, site)
            _check_both_fit(placed.placement, placed_base.placement)
        if data and goal.objective.needs_reference:
            reference = placed_base or _place_beside(
                placed.placement, starting_weights(model.source, goal.objective), options, sizes, site
            )
        rows = row_spec(options.objective)
        if not (asked.scores or asked.has_tools):
            scores = default_scores(data, rows, *model, date) or (["exact_match"] if asked.out else None)
            asked = asked.model_copy(update={"scores": scores})
        measures = Measures(asked, data, rows, *model, date, prompts)
        notes = data.describe() if data else []
        if own:
            notes += own.describe(data, measures, asked)
        elif data:
            notes += differences_from_run(options.model, sizes.seq_len)

    setup = Setup(model, placed, placed_base, reference, data, goal, measures, notes)
    hosts.require_same(_facts(setup, base))
    return setup


def _read_all(
    options: TrainOptions, model: ModelSpec, length: RowLength, site: Site, as_prompts: bool
) -> tuple[Prepared | None, HeldOutPrompts | None]:
    if options.data is None:
        return None, None
    if as_prompts:
        with site.hosts.together():
            return None, _read_prompts(options, model, length.unmeasured, site)
    rows = row_spec(options.objective)
    return site.hosts.leader_first(lambda: prepare_evaluation(options, model.tokenizer, length, rows)), None


def _read_share(
    options: TrainOptions, model: ModelSpec, site: Site
) -> tuple[Prepared | None, HeldOutPrompts | None]:
    """Divide the data as `train` does, and return the part that it holds out."""
    data = DataReader(site).read(with_values(options, {"batch_size": None}), model)
    if not (isinstance(data, Rollouts) and (prompts := data.prompts.held_out)):
        return data.held_out, None
    return None, prompts._replace(rewards=environment_rewards(data.prompts.agent, []))


def _is_online(objective: str) -> bool:
    return objective != "auto" and find_objective(objective).is_online


def _open_base(options: TrainOptions, model: ModelSpec, name: str) -> ModelSpec:
    model.source.require_text("model")
    with named("against"):
        base = open_model(options.model_copy(update={"model": name}))
        base.source.require_text("model")
        row_length(base.config, options.seq_len)
    own, theirs = model.tokenizer.backend.get_vocab(), base.tokenizer.backend.get_vocab()
    if not (theirs.items() <= own.items() or own.items() <= theirs.items()):
        raise UserError(
            f"against: {name} has another vocabulary than {options.model}, so their tokens "
            "cannot be compared. Give the model that it was tuned from, or evaluate each alone."
        )
    if added := range(base.tokenizer.size, model.tokenizer.size):
        say(f"{name} lacks {len(added):,} added tokens; their rows start as in training")
        return base._replace(source=base.source.with_rows({}, new=added))
    return base


def _read_prompts(options: TrainOptions, model: ModelSpec, seq_len: int, site: Site) -> HeldOutPrompts:
    assert options.data is not None
    corpora = resolve(options.data, options, options.split, held_out=True)
    room = held_out_room(options, seq_len - 1)
    date = site.date(options)
    agent = Agent.of(options, model.tokenizer, date)
    read = [read_prompts(corpus, options, model.tokenizer, date, room, agent=agent) for corpus in corpora]
    say("\n".join(line for each in read for line in each.describe()))
    check_environments([question for each in read for question in each.questions])
    return HeldOutPrompts(questions_by_source(read), seq_len, environment_rewards(agent, []))


def _place(
    weights: WeightSource, options: TrainOptions, sizes: RowSizes, objective: Objective, site: Site
) -> Placed:
    config = weights.architecture.config
    work = describe_work(options, config, sizes, objective, weights.held(), site, trains=False)
    return Placed(weights, place(options, work, site.machine))


def _place_beside(
    other: Placement, weights: WeightSource, options: TrainOptions, sizes: RowSizes, site: Site
) -> Placed:
    """Plan a second model for the same mesh and batches."""
    layout = other.choice.layout
    same = {"mesh": layout.mesh, "micro_batch_size": layout.micro_batch_size, "batch_size": other.batch_size}
    return _place(weights, with_values(options, same), sizes, LanguageModel(), site)


def _check_both_fit(model: Placement, base: Placement) -> None:
    memories, chip = (model.choice.memory, base.choice.memory), model.machine.chip
    needed = sum(each.weights for each in memories) + max(each.activations for each in memories)
    if needed > chip.memory:
        raise UserError(
            f"against: the two models together need an estimated {size(needed)} on each device, which has "
            f"{size(chip.memory)}. Use more devices or a lower --micro-batch-size, or evaluate each alone."
        )


def _facts(setup: Setup, base: ModelSpec | None) -> dict[str, Any]:
    """What all hosts must agree on before they read the weights."""
    placement = setup.placed.placement
    return {
        **setup.model.source.facts(),
        "against": base.source.facts() if base else None,
        "data": setup.data.fingerprint if setup.data else None,
        "scores and tasks": setup.measures.fingerprint,
        "dtype": placement.work.stated_dtype,
        "batch_size": placement.batch_size,
        **asdict(placement.choice.layout),
    }
