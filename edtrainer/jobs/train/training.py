"""A run from start to end: set up, claim the folder, load and compile, loop, export."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import jax

from edtrainer.data.loader.client import Loader
from edtrainer.engine.compile_cache import use_shared_compile_cache
from edtrainer.engine.offload import without_masters
from edtrainer.engine.optimizers.schedules import learning_rate, schedule_on
from edtrainer.engine.reporter import Record
from edtrainer.engine.state import TrainState
from edtrainer.engine.step import StepReport
from edtrainer.engine.terms import PyTree
from edtrainer.io.terminal import warn
from edtrainer.jobs.stages.data_kinds import Batches, LiveRun
from edtrainer.jobs.stages.settings import JobSettings
from edtrainer.jobs.train.arrays import copy_parent, find_weights, read_arrays
from edtrainer.jobs.train.average import listed, mean_params
from edtrainer.jobs.train.changes import check_inputs
from edtrainer.jobs.train.conclusion import conclude
from edtrainer.jobs.train.evaluation import Evaluation, has_evaluated
from edtrainer.jobs.train.export import export_run
from edtrainer.jobs.train.folder import claim_folder, is_finished
from edtrainer.jobs.train.leg import Leg
from edtrainer.jobs.train.result import TrainResult
from edtrainer.jobs.train.setup import Setup, set_up
from edtrainer.jobs.train.starting_point import Load
from edtrainer.jobs.train.summary import describe_run
from edtrainer.models.tuning.selection_file import recorded_peak
from edtrainer.objectives.frozen import Frozen
from edtrainer.planning.compiling import peak_bytes
from edtrainer.planning.speed import model_flops
from edtrainer.runs.folder import RunFolder
from edtrainer.runs.lifecycle import Run, open_run
from edtrainer.runs.metric_history import EarlyStop
from edtrainer.tracking.run import RunTracker, check_profile
from edtrainer.tracking.units import size


def run_training(request: JobSettings, loader: Loader, started_at: float) -> TrainResult:
    with open_run(RunFolder, request.options, request.options.hosts) as run:
        setup, steps = launch(run, request, loader, started_at, Leg())
        return conclude(setup, run, steps)


def launch(
    run: Run[RunFolder], request: JobSettings, loader: Loader, started_at: float, leg: Leg
) -> tuple[Setup, int]:
    """Take the run to the end of `leg`, unless it is there. Return its set-up, and the steps it has taken."""
    options, hosts = request.options, run.hosts
    use_shared_compile_cache(options.cache_path, hosts)

    setup = set_up(request, run.folder, hosts)
    record, is_resuming = setup.record, bool(run.saved_step)
    with hosts.together():
        check_profile(options.profile, record.steps)  # With epochs, only the data tells the length.
    if leg.describes:
        run.say("\n".join(describe_run(setup, request)))
    check_inputs(setup, run)

    if hosts.from_leader(lambda: is_finished(setup, run)):
        run.say(f"This run has already finished its {record.steps:,} steps. Raise --steps to go on.")
        return setup, record.steps
    if not hosts.from_leader(lambda: leg.is_done(setup, run)):
        with hosts.together():
            load = None if is_resuming or setup.history.parent else find_weights(setup, run)
            config_files = setup.model.source.config_files(setup.model.tokenizer, setup.data.is_chat)
        claim_folder(setup, run, config_files)
        Training(setup, run, loader, config_files, started_at, leg).train(load)
    return setup, run.saved_step


@dataclass(frozen=True)
class Training:
    setup: Setup
    run: Run[RunFolder]
    loader: Loader
    # The files that go beside the exported weights.
    config_files: dict[str, bytes]
    # Of the job, by `time.time`.
    started_at: float
    leg: Leg

    def train(self, load: Load | None) -> None:
        """The step compiles in a thread, while the weights are read and the first batch is made."""
        setup, run = self.setup, self.run
        options, placement, objective = setup.options, setup.placement, setup.goal.objective
        rule = options.optimizer.rule()
        program = placement.program(rule, objective, setup.own_rates)
        schedule = schedule_on(placement.decoder.mesh, rule)
        compile_step = partial(program.compile, schedule=schedule)
        run.say("compiling")
        with ThreadPoolExecutor(1) as thread:
            # The size of a reference table is known only once it has been made.
            compiling = None if objective.needs_reference else thread.submit(_timed, compile_step)
            if setup.history.parent:
                copy_parent(setup, setup.history.parent, run, program.state)
            setup, trained, frozen = read_arrays(setup, run, self.loader, load)
            compiling = compiling or thread.submit(_timed, partial(compile_step, frozen))
            state, cursor = run.start_or_resume(program.state, lambda: program.start(trained, options.seed))

            with self._tracker() as tracker:
                live = LiveRun(
                    options,
                    setup.record,
                    placement,
                    run.hosts,
                    self.loader,
                    tracker,
                    state,
                    frozen.weights,
                    cursor,
                )
                with setup.data.batches(live) as batches:
                    with tracker.phase("compile") as phase:
                        step, phase["whole_s"] = compiling.result()
                    self._compare_with_search(step)
                    training = replace(self, setup=setup)
                    training._loop(lambda *args: step(*args, schedule), state, frozen, batches, tracker)

    def _loop(
        self,
        step: Callable[[TrainState, Frozen, PyTree], tuple[TrainState, StepReport]],
        state: TrainState,
        frozen: Frozen,
        batches: Batches,
        tracker: RunTracker,
    ) -> None:
        setup, rule = self.setup, self.setup.options.optimizer.rule()

        def describe_step(number: int) -> Record:
            return batches.describe_step(number) | {"lr": float(learning_rate(rule, number - 1))}

        evaluation = Evaluation(setup, self.loader, self.run.hosts, frozen, tracker)
        evaluation.write_baseline(state, self.leg.same_start)
        self.run.train(
            state,
            batches.source,
            tracker,
            step=lambda state, batch: step(state, frozen, batch),
            mesh=setup.placement.decoder.mesh,
            last_step=self.leg.last_step(setup),
            describe_step=describe_step,
            merge_cursors=batches.merge_cursors,
            evaluate=evaluation or None,
            has_evaluated=partial(has_evaluated, setup),
            export=None if self.leg.pauses(setup) else partial(self._export, evaluation),
            skipped=setup.options.skipped,
            callbacks=setup.callbacks,
            early_stop=self._early_stop(),
        )

    def _export(self, evaluation: Evaluation, state: TrainState) -> None:
        record, run, saving = self.setup.record, self.run, self.setup.options.checkpoint
        record.exported_step, record.ended_step = int(state.step), run.saved_step
        record.averaged_steps = run.hosts.from_leader(lambda: saving.averaged(run.folder.saved_steps()))
        params = without_masters(state).params
        if steps := record.averaged_steps:
            run.say(f"exporting the mean of steps {listed(steps)}")
            params = mean_params(params, [run.folder.checkpoints / str(step) for step in steps[:-1]])
            evaluation.write_average(state._replace(params=params), steps)
        if not self.leg.shares_loader:
            self.loader.close()  # The export can use its workers' memory.
        arrays = evaluation.frozen.weights | params
        export_run(self.setup, run.folder, run.hosts, arrays, self.config_files)
        if run.hosts.is_leader:
            run.folder.write_record(record)

    def _tracker(self) -> RunTracker:
        placement = self.setup.placement
        return self.run.tracker(
            self.setup.record.steps,
            loader_pids=lambda: self.loader.pids,
            flops_per_token=model_flops(placement.work),
            peak_flops=placement.peak_flops,
            started_at=self.started_at,
        )

    def _early_stop(self) -> EarlyStop | None:
        early, best = self.setup.options.early_stop, self.setup.options.checkpoint.best
        if early.patience is None:
            return None
        return EarlyStop(early.metric or best or "loss", early.patience, early.min_delta, self.run.hosts)

    def _compare_with_search(self, step: jax.stages.Compiled) -> None:
        file, platform = self.setup.options.trainable, self.setup.placement.machine.chip.platform
        searched = file and recorded_peak(file)
        if searched and (peak := peak_bytes(step.memory_analysis(), platform)) > 1.02 * searched:
            warn(
                f"this step peaks at {size(peak)} on each device, and {file} records {size(searched)}. "
                "To use no more, keep the batch, remat and mesh options that the search had."
            )


def _timed(compile_step: Callable[[], jax.stages.Compiled]) -> tuple[jax.stages.Compiled, float]:
    started = time.perf_counter()
    return compile_step(), time.perf_counter() - started
