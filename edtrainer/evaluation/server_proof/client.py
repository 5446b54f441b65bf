"""Ask an OpenAI-style server for greedy answers."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import httpx2
from pydantic import BaseModel, ValidationError

from edtrainer.data.conversations.messages import read_messages
from edtrainer.data.records import BadRow, Message
from edtrainer.data.text.requests import Request
from edtrainer.io.api_key import KEY_VARIABLE, read_api_key
from edtrainer.io.errors import UserError
from edtrainer.io.redaction import HIDDEN
from edtrainer.sharding.hosts import Hosts

# OpenAI's limit for /completions.
TOP_LOG_PROBS = 5
_OWN_FIELDS = ("excluded_by", "result_object", "thinking")
_TIMEOUT = httpx2.Timeout(600, connect=10)


class Reply(BaseModel):
    """A server's answer, as far as it tells."""

    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    stopped: bool
    prompt_tokens: int | None
    answer_tokens: int | None
    # Each token's text, with the log-probabilities of the likeliest texts at its place.
    log_probs: list[tuple[str, dict[str, float | None]]]

    def calls(self) -> list[dict[str, Any]]:
        """Return the calls in the normal form, or none if they cannot be read."""
        with contextlib.suppress(BadRow):
            turn = {"role": "assistant", "content": "", "tool_calls": self.tool_calls}
            return read_messages([turn], "message", to_train=False)[0].get("tool_calls", [])
        return []


class Refused(UserError):
    """The server is there, and does not take this request."""


class ServerClient:
    """Finds the served model when it is made, so that a wrong address is refused before any weights load."""

    def __init__(self, url: str, served_model: str | None, hosts: Hosts) -> None:
        try:
            self._url = httpx2.URL(url)
        except httpx2.InvalidURL:
            raise UserError("against: this is no valid URL. Give one like http://HOST:8000/v1.") from None
        self.address = str(self._url.copy_with(userinfo=b"", query=None, fragment=None))
        self._key = read_api_key()
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=_TIMEOUT,
            # The key and the prompts go to this host alone: no redirect, and no proxy that could read them.
            follow_redirects=False,
            trust_env=self._url.scheme == "https",
            limits=httpx2.Limits(max_keepalive_connections=0),
        )
        self._gives_log_probs = True
        self.model = hosts.from_leader(lambda: served_model or self._only_model())

    def chat(self, request: Request, settings: dict[str, Any]) -> Reply:
        """Have the server apply its own template."""
        body: dict[str, Any] = {"messages": [_as_sent(turn) for turn in request.turns]}
        if request.tools:
            body["tools"] = request.tools
        if request.variables:
            body["chat_template_kwargs"] = dict(request.variables)
        log_probs = {"logprobs": True, "top_logprobs": TOP_LOG_PROBS}
        return self._answer("chat/completions", body | settings, log_probs)

    def complete(self, prompt: str | Sequence[int], settings: dict[str, Any]) -> Reply:
        """Have the server continue a text or ids, with no template."""
        return self._answer("completions", {"prompt": prompt} | settings, {"logprobs": TOP_LOG_PROBS})

    def _answer(self, route: str, body: dict[str, Any], log_probs: dict[str, Any]) -> Reply:
        body = body | {"model": self.model, "temperature": 0}
        try:
            answer = self._call(route, body | log_probs if self._gives_log_probs else body)
        except Refused:
            answer = self._call(route, body)
            self._gives_log_probs = False
        try:
            return _read_reply(answer)
        except (LookupError, TypeError, AttributeError, ValidationError):
            raise self._not_openai(route) from None

    def _only_model(self) -> str:
        try:
            names = [str(each["id"]) for each in self._call("models")["data"]]
        except (LookupError, TypeError):
            raise self._not_openai("models") from None
        if len(names) != 1:
            raise UserError(
                f"against: {self.address} serves {len(names):,} models ({', '.join(names):.400}). "
                "Name yours with --served-model."
            )
        return names[0]

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        url = self._url.copy_with(path=f"{self._url.path.rstrip('/')}/{route}")
        try:
            response = self._http.request("POST" if body else "GET", url, json=body)
        except httpx2.HTTPError as error:
            raise UserError(
                f"against: {self.address} does not answer ({self._without_secrets(repr(error))}). "
                "Check the address, and that the server has started."
            ) from None
        if not response.is_success:
            raise self._refusal(route, response)
        try:
            return response.json()
        except (ValueError, RecursionError):
            raise self._not_openai(route) from None

    def _refusal(self, route: str, response: httpx2.Response) -> UserError:
        status = response.status_code
        said = f"against: {self.address} answers /{route} with status {status}"
        if status in (401, 403):  # Its text may quote a part of the key.
            return UserError(f"{said}. Put the server's key in the variable {KEY_VARIABLE}.")
        if response.is_redirect:
            return UserError(f"{said}, a redirect, which is not followed. Give the server's own address.")
        advice = " The address usually ends in /v1." if status == 404 else ""
        kind = UserError if status in (429, 502, 503, 504) else Refused
        return kind(f"{said}: {self._without_secrets(response.text)}.{advice}")

    def _not_openai(self, route: str) -> UserError:
        return UserError(
            f"against: the answer of {self.address} to /{route} is not in OpenAI's format. "
            "The address usually ends in /v1."
        )

    def _without_secrets(self, text: str) -> str:
        for secret in filter(None, (self._key, self._url.password, self._url.query.decode())):
            text = text.replace(secret, HIDDEN)
        return " ".join(text.split())[:300]


def _as_sent(turn: Message) -> Message:
    """Leave out the normal form's own fields. OpenAI's format has a call's arguments as JSON text."""
    turn = {name: value for name, value in turn.items() if name not in _OWN_FIELDS}
    if "tool_calls" not in turn:
        return turn
    calls = []
    for number, call in enumerate(turn["tool_calls"]):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(
            {"id": f"call{number:05}", **call, "function": call["function"] | {"arguments": arguments}}
        )
    return turn | {"tool_calls": calls}


def _read_reply(answer: Any) -> Reply:
    choice = answer["choices"][0]
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    usage = answer.get("usage") or {}
    return Reply(
        content=message.get("content") or "",
        reasoning=message.get("reasoning_content") or message.get("reasoning") or "",
        tool_calls=message.get("tool_calls") or [],
        stopped=choice.get("finish_reason") != "length",
        prompt_tokens=usage.get("prompt_tokens") or None,
        answer_tokens=usage.get("completion_tokens") or None,
        log_probs=_read_log_probs(choice.get("logprobs") or {}),
    )


def _read_log_probs(given: dict[str, Any]) -> list[tuple[str, dict[str, float | None]]]:
    """Read either of OpenAI's two forms. llama.cpp uses that of chats for /completions too."""
    if given.get("tokens"):
        return [(text, top or {}) for text, top in zip(given["tokens"], given["top_logprobs"], strict=False)]
    return [
        (place["token"], {each["token"]: each["logprob"] for each in place.get("top_logprobs") or []})
        for place in given.get("content") or []
    ]
