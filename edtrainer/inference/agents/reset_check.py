"""Find an environment whose tasks follow from its earlier resets, as by a counter.

TRL reuses its instances. Here each episode has a new one, which would always give the first task.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from edtrainer.inference.agents.task_parts import OBSERVATION, Parts
from edtrainer.inference.agents.toolbox import Toolbox
from edtrainer.inference.agents.worker import ONLY
from edtrainer.io.errors import UserError
from edtrainer.io.terminal import warn

# Random tasks may come out alike by chance, but hardly so many times.
_TRIALS = 4
_WAY_OUT = (
    "Draw the task in reset with `random`, as in random.choice(TASKS) or seed=random.randrange(2**31): "
    "it is seeded anew for each group. Or take the task from a column of the rows."
)


class Start(NamedTuple):
    """What an episode has before its `reset`."""

    tokens: Sequence[int]
    row: Mapping[str, Any]


def check_resets(toolbox: Toolbox, starts: Sequence[Start], repeats: int) -> None:
    """Reset each environment again and again. If that changes its task, see whether anything else does."""
    by_name: dict[str, list[Start]] = {}
    for start in starts:
        by_name.setdefault(toolbox.environment_of(start.row), []).append(start)
    for name, (first, *others) in by_name.items():
        other = next((each for each in reversed(others) if repr(each) != repr(first)), first)
        _check(toolbox, name, first, other, repeats)


def _check(toolbox: Toolbox, name: str, start: Start, other: Start, repeats: int) -> None:
    """A reset that fails proves nothing here. Its episodes will say why it does."""
    tasks = toolbox.tasks(start.row, 0, repeats)
    counted = _changing(tasks)
    # What new processes do not repeat, such as the time or a server's draws.
    noise: set[str] = set()
    for _ in range(_TRIALS):
        if counted:
            again = toolbox.tasks(start.row, 0, repeats) or [{}]
            noise = noise.union(*map(_changing, zip(tasks, again, strict=False)))
            counted -= noise
    if not counted:
        return
    firsts = (task for seed in range(_TRIALS) for task in toolbox.tasks(other.row, 1 + seed, 0))
    varied = _changing([tasks[0], *firsts])
    part = OBSERVATION if OBSERVATION in counted else min(counted)
    cause = (
        f"{'' if name == ONLY else f'in {name}, '}{part} depends on the earlier resets, as with a counter. "
        "Each episode gets a new instance in a new process, so"
    )
    has_other_tasks = varied - noise or start.tokens != other.tokens
    if OBSERVATION in counted - varied or not has_other_tasks:
        raise UserError(f"environment: {cause} all would get the first task.\n{_WAY_OUT}")
    warn(f"environment: {cause} all are as the first reset. If that chooses the task, mend it. {_WAY_OUT}")


def _changing(tasks: Sequence[Parts]) -> set[str]:
    return {name for task in tasks for name in task if any(each.get(name) != task[name] for each in tasks)}
