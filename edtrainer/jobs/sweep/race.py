"""A sweep's rounds. No result is stored: a resume finds in the runs' logs how each round ended."""

import gc
import time
from fractions import Fraction

from edtrainer.config.commands.sweep import HELD_OUT_SHARE, Contender, Sweep
from edtrainer.data.loader.client import Loader
from edtrainer.io.errors import RunFailed, UserError
from edtrainer.io.terminal import say, warn
from edtrainer.jobs.search.racing import Round, plan_rounds
from edtrainer.jobs.stages.settings import JobSettings
from edtrainer.jobs.sweep.folder import SweepFolder
from edtrainer.jobs.sweep.result import SweepResult, SweptRun
from edtrainer.jobs.train.leg import Leg
from edtrainer.jobs.train.remembered import read_request
from edtrainer.jobs.train.training import launch
from edtrainer.runs.folder import RunFolder
from edtrainer.runs.lifecycle import open_run
from edtrainer.sharding.joining import joined
from edtrainer.tracking.metric_names import is_result
from edtrainer.tracking.metrics_log import log_path
from edtrainer.tracking.reports import ranking
from edtrainer.tracking.reports.history import History
from edtrainer.tracking.reports.outcome import say_verdict
from edtrainer.tracking.reports.report import write_report
from edtrainer.tracking.reports.results import results_of
from edtrainer.tracking.units import figure

# Each round costs every run in it a load, a save and an evaluation, so there are few, far apart.
_FACTOR = 4
_MOST_ROUNDS = 3
# The last two go this far. A high rate often trails until its decay is well under way.
_LAST_CUT = Fraction(2, 3)
# Options that leave the starting weights' answers as they are.
_OF_UPDATES = ("optimizer.", "steps", "epochs", "batch_size", "lora.rank", "lora.alpha", "lora.dropout")


def sweep_rounds(runs: int, finalists: int) -> list[Round]:
    """Return the rounds before the finalists'. Of five runs, all go a sixth of the way and two go 2/3."""
    rounds = plan_rounds(runs, factor=_FACTOR, few=2, most_rounds=_MOST_ROUNDS)
    return [Round(size, share * _LAST_CUT) for size, share in rounds if size > finalists]


class Race:
    def __init__(self, sweep: Sweep, loader: Loader) -> None:
        """Check the folder and the machine. Nothing is written."""
        self._sweep = sweep
        self._loader = loader
        self._first = sweep.contenders[0]
        self._metric = sweep.race.metric
        self._is_first_leg = True
        self._folder = SweepFolder(sweep)
        with joined(self._first.options.hosts) as hosts, hosts.together():
            if hosts.count > 1:
                raise UserError(f"A sweep runs on one host, and {hosts.count} have joined. Run it on one.")

    def request(self, contender: Contender) -> JobSettings:
        return read_request(None, contender.given | {"out": str(self._folder.of(contender))})

    def run(self) -> SweepResult:
        racing = self._sweep.contenders
        finalists = self._sweep.race.finalists
        self._folder.claim()
        say(f"sweep: {len(racing)} runs, which differ in {', '.join(self._first.choice)}")
        if self._sweep.holds_out:
            say(f"holding out {HELD_OUT_SHARE:.0%} of the data to rank them, since there is no --eval-data")
        for size, share in sweep_rounds(len(racing), finalists):
            entries = {each.name: self._leg(each, share) for each in racing[:size]}
            # Those that were dropped keep their places, in case all that are ahead diverge.
            racing = sorted(racing[:size], key=lambda each: entries[each.name].order) + racing[size:]
            diverged = [each for each in racing[:size] if not entries[each.name].line]
            racing = [each for each in racing if each not in diverged]
            figures = (f"{name} {figure(entry.value, '.4g')}" for name, entry in entries.items())
            say(f"\nafter {float(share):.0%} of the steps, {self._metric} is: {'; '.join(figures)}")
        finished = 0
        for contender in racing:
            finished += self._leg(contender, Fraction(1)).value is not None
            if finished == finalists:
                break
        if not finished:
            raise RunFailed(f"No run ended with a finite {self._metric}. Try lower values of --optimizer.lr.")
        return self._conclude()

    def _leg(self, contender: Contender, share: Fraction) -> ranking.Entry:
        """Train a run up to this share of its steps, and return how it did there."""
        say(f"\n{contender.name}: {'to the end' if share == 1 else f'to {float(share):.0%} of its steps'}")
        request = self.request(contender)
        starts_alike = contender is not self._first and all(
            name.startswith(_OF_UPDATES) for name in contender.choice
        )
        same_start = self._folder.of(self._first) if starts_alike else None
        had_diverged = ranking.has_diverged(self._history(contender))
        leg = Leg(
            share, same_start, describes=self._is_first_leg, trains=not had_diverged, shares_loader=True
        )
        step = float("inf")
        try:
            with open_run(RunFolder, request.options, request.options.hosts) as run:
                step = leg.last_step(launch(run, request, self._loader, time.time(), leg)[0])
        except RunFailed:
            if had_diverged or not ranking.has_diverged(self._history(contender)):
                raise
            warn(f"{contender.name} has diverged, and is dropped.")
        if self._is_first_leg:
            self._folder.warn_of_disk(contender)
            self._is_first_leg = False
        gc.collect()  # The next run needs the devices' memory, which cycles may still hold.
        history = self._history(contender)
        return ranking.entry_at(history, self._checked_metric(history), step)

    def _history(self, contender: Contender) -> History:
        return History(log_path(self._folder.of(contender)))

    def _checked_metric(self, history: History) -> str:
        """Settle the metric by the first run's evaluations, and refuse a run that cannot be ranked by it."""
        metric = self._metric = self._metric or ranking.default_metric(history)
        # A line lacks its scores if they failed, or the weights had diverged.
        measured = {name: value for line in history.evaluations for name, value in line.items()}
        fields = [name for name, value in measured.items() if is_result(name, value)]
        if ranking.field_of(metric) not in fields:
            raise UserError(
                f"metric: the eval line has no metric named {metric}. Choose from {', '.join(fields)}; "
                "no step is lost."
            )
        if not ranking.is_comparable(history, self._history(self._first), metric):
            raise UserError(
                f"The runs' {metric} cannot be compared: it is not the same measure of the same tokens. "
                "Pass --scores or --tasks to rank them by, or another --metric; no step is lost."
            )
        return metric

    def _conclude(self) -> SweepResult:
        assert self._metric
        by_name = {each.name: each for each in self._sweep.contenders}
        histories = [self._history(each) for each in by_name.values()]
        ranked = ranking.rank(histories, self._metric)
        runs = [_swept_run(entry, by_name[entry.history.folder.name]) for entry in ranked]
        verdict = ranking.leaders_verdict(ranked)
        say_verdict(verdict, results_of(ranked[0].history))
        for remark in ranking.remarks(ranked):
            say(remark)
        page = self._folder.report
        write_report([each.log for each in histories], page, self._metric)
        folder = RunFolder(runs[0].out)
        # Judged alone, the winner might be advised a rate that a rival has lost with.
        write_report([ranked[0].history.log], folder.path / page.name, verdict=verdict)
        record = folder.read_record()
        model = folder.adapter if record and record.adapter_only else folder.model
        return SweepResult(runs[0], model, ranking.field_of(self._metric), runs, verdict, page)


def _swept_run(entry: ranking.Entry, contender: Contender) -> SweptRun:
    state = "diverged" if not entry.line else "dropped" if entry.history.progress() < 1 else "finished"
    return SweptRun(
        entry.history.folder, contender.choice, state, entry.step or None, entry.value, entry.loss
    )
