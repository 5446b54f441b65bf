"""Start a run from another's checkpoint. The parent is only read, and only until the fork's first save."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from edtrainer.config.fork import PARENT_CONFIG, cannot_change, split_checkpoint
from edtrainer.config.steering import first_new_skip
from edtrainer.config.training import TrainOptions, fixed_options
from edtrainer.data.prepared import Factory, Prepared, Sampled, Stored, Streamed
from edtrainer.data.store.order import rebatched
from edtrainer.data.store.phases import rows_before
from edtrainer.engine.checkpoints import read_progress
from edtrainer.engine.feed import Cursor
from edtrainer.io.errors import UserError
from edtrainer.io.files import write_bytes
from edtrainer.io.terminal import say
from edtrainer.jobs.stages.settings import JobSettings
from edtrainer.runs.folder import RunFolder, RunRecord
from edtrainer.sharding.hosts import Hosts

_INTERCHANGEABLE = {"lm", "sft"}


@dataclass(frozen=True)
class Parent:
    folder: RunFolder
    record: RunRecord
    step: int
    cursor: Cursor

    @classmethod
    def find(cls, options: TrainOptions, out: Path, hosts: Hosts) -> Self:
        with hosts.together():
            path, step = split_checkpoint(str(options.fork))
            if path in (own := out.resolve(), *own.parents):
                raise UserError(f"out: {out} is the parent, or inside it. Give the fork a folder of its own.")
            folder = RunFolder(path)
            if (record := folder.read_record()) is None:
                raise folder.damaged("it is not that of a run of `edtrainer train`")
        step = hosts.from_leader(lambda: _choose_step(folder, record, step, options))
        with hosts.together():
            return cls(folder, record, step, read_progress(folder.checkpoints / str(step))["cursor"])

    @property
    def checkpoint(self) -> Path:
        return self.folder.checkpoints / str(self.step)

    def has_other_rows(self, data: Prepared) -> bool:
        return bool(data.identity.change_since(self.record.data_identity))

    def is_new_job(self, options: TrainOptions, data: Prepared) -> bool:
        """Whether the fork trains on other data for a length of its own, and not to its parent's end."""
        keeps_end = options.steps == self.record.steps > self.step
        return self.has_other_rows(data) and not (keeps_end or options.cooldown or options.move_decay)

    def refit(self, settings: JobSettings, is_new_job: bool) -> JobSettings:
        """Unset what the parent worked out for its own data, and a schedule that does not fit the fork."""
        options = settings.options
        if is_new_job:
            settings = settings.unset({"steps"} & settings.inherited).unset_derived("epochs")
        lengths = ("optimizer.start_step", "optimizer.stable_steps", "optimizer.decay_steps")
        is_placed = any(settings.is_users(name) and name not in settings.inherited for name in lengths)
        if is_placed or options.cooldown or options.move_decay or options.optimizer.schedule == "constant":
            return settings
        has_more_epochs = options.epochs and "epochs" not in settings.inherited
        is_longer = has_more_epochs or (options.steps or 0) > self.record.steps
        if not (is_new_job or (is_longer and self._has_decayed())):
            return settings
        settings = settings.unset(lengths).unset_derived("optimizer.warmup_steps")
        return settings.fill({"optimizer.start_step": self.step})

    def _has_decayed(self) -> bool:
        """Whether the parent is at its final rate."""
        before, names = self.record.options, ("start_step", "warmup_steps", "stable_steps", "decay_steps")
        end = sum(before[f"optimizer.{name}"] or 0 for name in names)
        return before["optimizer.schedule"] != "constant" and self.step >= end

    def place_in(self, data: Prepared, options: TrainOptions, batch_size: int) -> Cursor:
        """Return where the fork goes on in its data. Other rows, or another order, begin at their start."""
        before, cursor = self.record.options, self.cursor
        is_seeded = options.shuffle or isinstance(data.recipe, Factory)
        is_reordered = options.shuffle != before["shuffle"] or (is_seeded and options.seed != before["seed"])
        has_phases = options.has_phases or "taken" in cursor
        if has_phases and isinstance(data.recipe, Stored) and not is_reordered:
            taken = self._rows_taken(data)
            if any(taken):
                if self.has_other_rows(data):
                    say("the fork goes on in each source that its parent had at the same place in data.")
                return {"batch": cursor["batch"], "taken": taken}
        if is_reordered or self.has_other_rows(data):
            say("the data or its order is not the parent's, so the fork reads it from its start.")
            return {"batch": 0}
        if isinstance(data.recipe, Sampled):
            now, rl = fixed_options(options), options.rl.model_dump()
            deciding = [name for name in now if name.startswith(("rl.", "reward", "tools", "environment"))]
            if all(before[name] == now[name] for name in deciding):
                return cursor
            # Without any answers that the parent was still training on.
            prompt = cursor.get("prompt", 0)
            return {"batch": prompt // rl["prompts"] * rl["iterations"], "prompt": prompt}
        if batch_size == before["batch_size"]:
            return cursor
        if data.rows:
            return rebatched(cursor, data.rows, before["batch_size"], batch_size)
        if len(cursor.get("lanes", ())) > batch_size:
            raise UserError(
                f"batch_size: the parent streams in {len(cursor['lanes'])} lanes, and each needs a row of "
                "every batch. Give at least as many rows, or another --seed to read the data from its start."
            )
        return cursor | {"batch": -(-cursor["batch"] * before["batch_size"] // batch_size)}

    def _rows_taken(self, data: Prepared) -> list[int]:
        """Count the rows that the parent took from each of the fork's sources."""
        assert isinstance(data.recipe, Stored)
        before, own = self.record.options, data.recipe.mixture()
        theirs = self.record.data_account.get("mixture") if self.has_other_rows(data) else own
        if not theirs:
            return []
        if not (taken := self.cursor.get("taken")):
            position = rebatched(self.cursor, sum(theirs["rows"]), before["batch_size"], 1)["batch"]
            is_interleaved = bool(before["shuffle"] or theirs["quotas"])
            taken = rows_before(position, theirs["quotas"] or theirs["rows"], is_interleaved).tolist()
        # A source's shuffle depends on its place in the list.
        places = dict(zip(enumerate(theirs["sources"]), taken, strict=True))
        return [places.get(source, 0) for source in enumerate(own["sources"])]

    def check_objective(self, name: str) -> None:
        before = self.record.data_account["objective"]
        if name != before and not {name, before} <= _INTERCHANGEABLE:
            raise UserError(cannot_change(f"objective is {before}", self.folder.path))

    def check_fits(self, fork: RunRecord) -> None:
        """Refuse a fork that the parent's arrays do not fit, or that has no step to take."""
        before, now = self.record.options, fork.options
        has_momentum = {
            bool(each["optimizer.b1"]) for each in (before, now) if now["optimizer.name"] == "sgd"
        }
        for what, differs in {
            "config.json of the model is another": fork.model_settings != self.record.model_settings,
            "data had no images": fork.tuning.get("images") and not self.record.tuning.get("images"),
            "trained weights (--lora.*, --quantize, --trainable, --freeze, --mtp.*) are others": fork.tuning
            != self.record.tuning,
            "added tokens (--add-tokens) are others": now["add_tokens"] != before["add_tokens"],
            "rl.beta is 0, so no starting weights were kept": now["rl.beta"] and not before["rl.beta"],
            f"model is {before['model']}": now["model"] != before["model"],
            f"init is {before['init']}": now["init"] != before["init"],
            f"SGD has {'' if before['optimizer.b1'] else 'no '}momentum": len(has_momentum) > 1,
        }.items():
            if differs:
                raise UserError(cannot_change(what, self.folder.path))
        if fork.steps <= self.step:
            raise UserError(
                f"fork: it would start after step {self.step:,} and end at step {fork.steps:,}. "
                f"Raise --steps, pass --cooldown, or name an earlier checkpoint ({_listed(self.folder)})."
            )

    def copy_files(self, run: RunFolder) -> None:
        write_bytes(run.path / PARENT_CONFIG, self.folder.config.read_bytes())
        if self.folder.reference.exists():
            write_bytes(run.reference, self.folder.reference.read_bytes())


def in_lanes_of(data: Prepared, cursor: Cursor) -> Prepared:
    """A stream's place is that of each lane, so a fork with a larger batch keeps their number."""
    if isinstance(data.recipe, Streamed) and "lanes" in cursor:
        return replace(data, recipe=data.recipe._replace(lanes=len(cursor["lanes"])))
    return data


def _choose_step(folder: RunFolder, record: RunRecord, named: int | None, options: TrainOptions) -> int:
    """The checkpoint named, or else the newest that has not trained on a step which is to be left out."""
    first = first_new_skip(record.skip_steps, options.skip_steps or ())
    steps = [step for step in folder.saved_steps() if named in (None, step)]
    if not steps:
        raise UserError(f"fork: there is no complete checkpoint in {options.fork} ({_listed(folder)}).")
    if first and steps[0] >= first:
        raise UserError(
            f"skip_steps: step {first:,} is already in the weights of step {steps[0]:,}. Fork an earlier "
            f"checkpoint ({_listed(folder)}), or train anew with --skip-steps. "
            "--checkpoint.keep-every keeps more of them."
        )
    return max(step for step in steps if not first or step < first)


def _listed(folder: RunFolder) -> str:
    return f"the run has: {', '.join(map(str, folder.saved_steps())) or 'none'}"
