"""The tools and environments that a command was given: their schemas, and processes to run them in."""

from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle

from edtrainer.config.evaluation import IN_MEMORY
from edtrainer.config.rl import ToolOptions
from edtrainer.data.records import BadRow
from edtrainer.data.values import fold, folded
from edtrainer.inference.agents.processes import ForkServer, ToolProcess, close_environments
from edtrainer.inference.agents.task_parts import Parts
from edtrainer.inference.agents.worker import ONLY, ToolCode
from edtrainer.io import checksums
from edtrainer.io.code_fingerprint import function_fingerprint
from edtrainer.io.errors import UserError
from edtrainer.io.factory_calls import split_call
from edtrainer.io.terminal import warn

# Describing them imports transformers, and makes each environment once.
_DESCRIBING_S = 600.0


class Toolbox:
    """It loads and checks the user's code when it is made, in another process."""

    def __init__(self, options: ToolOptions) -> None:
        tools, environment = options.tools or [], options.environment
        self.has_environment = environment is not None
        self.is_waited_for = options.wait_for_tools
        self._seconds = options.tool_timeout
        sent = [_sendable(each, "tools") for each in tools]
        self._server = ForkServer(ToolCode(sent, environment and _sendable(environment, "environment")))
        self._idle: list[ToolProcess] = []
        self._has_warned = False

        process = ToolProcess(self._server, self._seconds)
        reply = process.ask("describe", seconds=max(self._seconds, _DESCRIBING_S))
        process.kill()
        if reply.error:
            self.close()
            is_explained = reply.error.startswith(("tools:", "environment:"))
            raise UserError(reply.error if is_explained else f"environment: {reply.error}")
        # By the environment's name: its tools, and its class's name if it has `get_reward`.
        self.schemas: dict[str, list[dict[str, Any]]] = reply.value["schemas"]
        self.rewards: dict[str, str] = reply.value["rewards"]
        self.fingerprint = checksums.digest(reply.value["code"], list(map(_identity, (*tools, environment))))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(tool["function"]["name"] for own in self.schemas.values() for tool in own))

    def environment_of(self, row: Mapping[str, Any]) -> str:
        """Raises `BadRow` if there are several, and the row names none of them."""
        if ONLY in self.schemas:
            return ONLY
        name = folded(dict(row)).get("environment")
        if isinstance(name, str) and name not in self.schemas:
            name = name.strip()
        if not isinstance(name, str) or name not in self.schemas:
            raise BadRow(
                f"its `environment` is {name!r:.60}; give one of {', '.join(map(str, self.schemas))}"
            )
        return name

    def reset_arguments(self, row: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the environment's name, and the columns that its `reset` gets."""
        name = self.environment_of(row)
        keys = (key for key in row if name == ONLY or fold(key) != "environment")
        return name, {str(key): row[key] for key in keys}

    def tasks(self, row: Mapping[str, Any], seed: int, repeats: int) -> list[Parts]:
        """Return the tasks of a new process's resets, or none if the first fails."""
        process = self.take()
        try:
            reply = process.ask("tasks", *self.reset_arguments(row), seed, repeats, seconds=2 * self._seconds)
            return reply.value or []
        finally:
            self.give_back([process])

    def take(self) -> ToolProcess:
        """Return a process for one episode."""
        return self._idle.pop() if self._idle else ToolProcess(self._server, self._seconds)

    def give_back(self, processes: Sequence[ToolProcess]) -> None:
        """Plain tools keep their process, with what they have loaded. An environment's ends with it."""
        if not self.has_environment:
            for process in processes:
                if process.is_busy:
                    process.kill()
                if not process.is_gone:
                    self._idle.append(process)
        elif (errors := close_environments(processes)) and not self._has_warned:
            self._has_warned = True
            warn(f"an environment did not close, so its process was killed: {errors[0]}")

    def close(self) -> None:
        """End all processes. They start again if they are needed."""
        while self._idle:
            self._idle.pop().kill()
        self._server.close()


def _identity(entry: Any) -> str:
    """Without the path of its file, which may move."""
    if not isinstance(entry, str):
        return function_fingerprint(entry)
    reference, arguments = split_call(entry)
    return reference.rpartition(":")[2] + arguments


def _sendable(entry: Any, option: str) -> str | bytes:
    if entry == IN_MEMORY:
        raise UserError(f"{option}: the run was given this from Python. Give it again.")
    if isinstance(entry, str):
        return entry
    try:
        return cloudpickle.dumps(entry)
    except Exception as error:
        raise UserError(
            f"{option}: {entry!r:.80} runs in a process of its own, and cannot be sent there "
            f"({error!s:.200}). Put it in a file, and pass file.py:name."
        ) from None
