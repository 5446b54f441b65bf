"""What a tool process does: it holds the user's tools and one episode's environment, and answers requests."""

import asyncio
import contextlib
import inspect
import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from edtrainer.inference.agents.task_parts import Parts, is_generator, task_parts
from edtrainer.io.checksums import digest
from edtrainer.io.code_fingerprint import is_own_module, module_fingerprint
from edtrainer.io.errors import UserError
from edtrainer.io.factory_calls import split_call, with_arguments
from edtrainer.io.time_limit import TimeIsUp, time_limit
from edtrainer.io.user_calls import Unwinding, call_user_code
from edtrainer.io.user_code import attribute, imported_files, load_reference, loaded_module, split_reference

# The name of the environment, where there are not several.
ONLY = ""
_LONGEST_ERROR = 2000
# A slow environment is reset only twice, to see whether it counts its resets.
_REPEATING_S = 1.0


class ToolCode(NamedTuple):
    """Each is `file.py:name` or `module:name`, or else the pickle of what was given from Python."""

    tools: Sequence[str | bytes]
    environment: str | bytes | None


class Reply(NamedTuple):
    """The answer to a request. It is JSON, but for an attribute's value, since other hosts are told it."""

    value: Any = None
    error: str | None = None
    seconds: float = 0.0
    # Whether the process has ended, and its environment with it.
    is_gone: bool = False


class Worker:
    """It imports the user's code when it is made. Each public method but `answer` is a request."""

    def __init__(self, code: ToolCode) -> None:
        # By file or module, one reference to it. Each is imported once, so that its tools share its globals.
        self._imported: dict[str, str] = {}
        self._tools: list[Callable[..., Any]] = []
        for entry in code.tools:
            found = self._load(entry, "tools")
            if isinstance(entry, str) and split_call(entry)[1]:
                found = call_user_code(found, f"tools: {entry} failed:")
            self._tools += found if isinstance(found, list | tuple) else [found]
        factory = self._load(code.environment, "environment") if code.environment else {}
        self._factories = factory if isinstance(factory, Mapping) else {ONLY: factory}
        self._environment: Any = None
        self._own_modules = list(filter(is_own_module, list(sys.modules.values())))

    def answer(self, request: str, arguments: Sequence[Any], seconds: float) -> Reply:
        started = time.monotonic()
        try:
            with time_limit(seconds):
                reply = Reply(getattr(self, request)(*arguments))
        except TimeIsUp:
            reply = Reply(error=too_slow(seconds))
        except UserError as error:
            reply = Reply(error=str(error)[-_LONGEST_ERROR:])
        return reply._replace(seconds=time.monotonic() - started)

    def describe(self) -> dict[str, Any]:
        """Return each environment's tools, the names of those that reward, and the code's fingerprint."""
        tools = {} if self._factories else {ONLY: self._tools}
        rewards = {}
        for name in self._factories:
            self._make(name)
            try:
                tools[name] = self._callables()
                if hasattr(self._environment, "get_reward"):
                    rewards[name] = type(self._environment).__name__
            finally:
                self.close()
        schemas = {name: _schemas(own) for name, own in tools.items()}
        modules = map(loaded_module, self._imported.values())
        return {
            "schemas": schemas,
            "rewards": rewards,
            "code": digest(list(map(module_fingerprint, modules))),
        }

    def reset(self, name: str, row: Mapping[str, Any], own_seed: int, group_seed: int) -> str:
        """Make the episode's environment, and return its first observation."""
        self._seed(own_seed)
        self._make(name)
        return self._reset(row, group_seed)

    def tasks(self, name: str, row: Mapping[str, Any], seed: int, repeats: int) -> list[Parts]:
        """Return the task of a reset, of its repeats with the same seed, and of a second instance."""

        def task(observation: str) -> Parts:
            methods = [*self._callables(), getattr(self._environment, "get_reward", None)]
            return task_parts(observation, self._environment, methods)

        until = time.monotonic() + _REPEATING_S
        tasks = [task(self.reset(name, row, seed, seed))]
        with contextlib.suppress(UserError):  # Its tasks may run out.
            for _ in range(repeats):
                tasks.append(task(self._reset(row, seed)))
                if time.monotonic() > until:
                    return tasks
            if repeats:
                self.close()
                tasks.append(task(self.reset(name, row, seed, seed)))
        return tasks

    def call(self, calls: Sequence[Mapping[str, Any]], most_chars: int, seed: int | None) -> list[Any]:
        """Return each call's text, and whether it failed. Async tools run together, the others in order."""
        if seed is not None:
            self._seed(seed)
        tools = {tool.__name__: tool for tool in self._callables()}

        async def awaited(result: Any) -> tuple[str, bool]:
            try:
                return _result(await result, most_chars)
            except BaseException as error:
                return _failure(error)

        results: list[Any] = []
        tasks = {}
        for at, call in enumerate(calls):
            try:
                result = tools[call["name"]](**call["arguments"])
                if inspect.isawaitable(result):
                    tasks[at] = self._loop.create_task(awaited(result))
                    result = None
                results.append(_result(result, most_chars))
            except BaseException as error:
                results.append(_failure(error))
        for at, task in tasks.items():
            results[at] = self._loop.run_until_complete(task)
        return results

    def get_reward(self) -> float | None:
        def number() -> float | None:
            reward = self._awaited(self._environment.get_reward())
            return None if reward is None else float(reward)

        return self._run(number, "its get_reward failed:")

    def look_up(self, path: Sequence[str], call: bytes | None) -> tuple[str, Any]:
        """Get an attribute of the environment for a reward function, or call one. See remote.py."""

        def found() -> tuple[str, Any]:
            try:
                value = reduce(getattr, path, self._environment)
            except AttributeError as error:
                return "missing", str(error)
            if call is not None:
                arguments, keywords = pickle.loads(call)
                value = self._awaited(value(*arguments, **keywords))
            elif callable(value) and not isinstance(value, type):
                return "async" if inspect.iscoroutinefunction(value) else "remote", None
            try:
                return "value", (cloudpickle.dumps(value), imported_files())
            except Exception:  # Such as a client with an open connection.
                if call is not None:
                    raise
                return "remote", None

        return self._run(found, f"its {'.'.join(path)} failed:")

    def close(self) -> None:
        environment, self._environment = self._environment, None
        if _has_close(environment):
            self._run(environment.close, "its close failed:")

    def _load(self, entry: str | bytes, option: str) -> Any:
        if isinstance(entry, bytes):
            return call_user_code(lambda: pickle.loads(entry), f"{option}: a tool process cannot load it:")
        place = f"{option}: {entry}"
        reference, brackets = split_call(entry)
        source, name = split_reference(reference, place)
        if source in self._imported:
            found = attribute(loaded_module(reference), name, place)
        else:
            found = load_reference(reference, place)
            self._imported[source] = reference
        return with_arguments(found, brackets, place) if brackets else found

    def _make(self, name: str) -> None:
        heading = "environment: it could not be made. Name a class, or a function that returns an instance."
        self._environment = self._run(self._factories[name], heading)
        if not callable(getattr(self._environment, "reset", None)):
            kind = type(self._environment).__name__
            raise UserError(f"environment: {kind} has no method reset. Add reset(self, **row).")

    def _reset(self, row: Mapping[str, Any], seed: int) -> str:
        self._seed(seed)
        return self._run(lambda: self._text(self._environment.reset(**row)), "its reset failed:")

    def _seed(self, seed: int) -> None:
        """The user's own generators too. Each fork starts from one state, and would repeat their draws."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        environment = self._environment
        holders = (*self._own_modules, *type(environment).__mro__, environment)
        functions = (*self._tools, getattr(environment, "reset", None))  # A pickled one has no module here.
        namespaces = [getattr(each, "__dict__", {}) for each in holders]
        namespaces += [getattr(each, "__globals__", {}) for each in functions]
        for namespace in namespaces:
            for name, value in list(namespace.items()):
                if is_generator(value):
                    _seed_generator(value, random.Random(f"{seed} {name}").getrandbits(64))

    def _callables(self) -> list[Callable[..., Any]]:
        """The tools, and then the environment's public methods, in TRL's order."""
        environment = self._environment
        reserved = ("reset", "get_reward", "close") if _has_close(environment) else ("reset", "get_reward")
        members = inspect.getmembers(type(environment), inspect.isfunction)
        public = [name for name, _ in members if name not in reserved and not name.startswith("_")]
        return [*self._tools, *(getattr(environment, name) for name in public)]

    def _text(self, observation: Any) -> str:
        observation = self._awaited(observation)
        return "" if observation is None else _as_text(observation)

    def _run(self, function: Callable[[], Any], heading: str) -> Any:
        return call_user_code(lambda: self._awaited(function()), heading)

    def _awaited(self, result: Any) -> Any:
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all calls, as an async client is tied to its loop."""
        return asyncio.new_event_loop()


def error_text(message: str) -> str:
    """Return what the model sees of a failed call, in TRL's form."""
    return str({"error": message})


def too_slow(seconds: float) -> str:
    return f"it did not return within {seconds:g} s (--tool-timeout)"


def _result(result: Any, most_chars: int) -> tuple[str, bool]:
    text = _as_text(result)
    if len(text) > most_chars:
        return error_text(f"The result has {len(text):,} characters, and the limit is {most_chars:,}."), True
    return text, False


def _failure(error: BaseException) -> tuple[str, bool]:
    if isinstance(error, Unwinding):
        raise error
    return error_text(str(error)[:_LONGEST_ERROR] or type(error).__name__), True


def _as_text(result: Any) -> str:
    """As in TRL, a list may hold the parts of a message."""
    kinds = [isinstance(each, dict) and each.get("type") for each in result] if type(result) is list else []
    if "image" in kinds:
        raise ValueError("It returned an image, and only text is supported.")
    is_text_parts = bool(kinds) and all(kind == "text" for kind in kinds)
    text = "".join(each["text"] for each in result) if is_text_parts else str(result)
    return text.encode(errors="replace").decode()  # A tokenizer takes no lone surrogate.


def _has_close(environment: Any) -> bool:
    """A `close` that takes arguments is a tool like any other."""
    close = getattr(environment, "close", None)
    return inspect.ismethod(close) and not inspect.signature(close).parameters


def _seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        bits = generator._bit_generator
        bits.state = type(bits)(seed).state


def _schemas(tools: Sequence[Any]) -> list[dict[str, Any]]:
    # This process ends next. Unless it is hidden, transformers spends seconds importing PyTorch.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    from transformers.utils.chat_template_utils import get_json_schema

    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        if not (inspect.isfunction(inspect.unwrap(tool)) or inspect.ismethod(tool)):
            raise UserError(f"tools: {tool!r:.80} is no function. A class goes in --environment.")
        if tool.__name__ in schemas:
            raise UserError(f"tools: two are named {tool.__name__}. Rename one.")
        try:
            schemas[tool.__name__] = get_json_schema(tool)
        except Exception as error:
            raise UserError(
                f"tools: {tool.__qualname__} cannot be described to the model: {error!s:.300}\n"
                "Give it type hints, and a docstring that lists each argument under `Args:`. A method of an "
                "environment is no tool if its name starts with _."
            ) from None
    if not schemas:
        raise UserError("environment: it has no public method for the model to call. Add one, or --tools.")
    return list(schemas.values())
