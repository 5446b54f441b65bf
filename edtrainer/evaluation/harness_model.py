"""Our model as lm-evaluation-harness sees one. It tokenises and cuts texts as the harness's `hf` does."""

import json
import math
from collections import defaultdict
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from edtrainer.config.commands.generate import DEFAULT_NEW_TOKENS, DecodingOptions
from edtrainer.data.text.prompts import Prompt, PromptEncoder, with_bos
from edtrainer.data.text.requests import text_request
from edtrainer.data.text.tokenizer import Tokenizer
from edtrainer.evaluation.live_model import LiveModel
from edtrainer.hf.source import ModelSource
from edtrainer.inference.answering import Answering
from edtrainer.inference.decoding import choose_decoding
from edtrainer.inference.forward import token_scores
from edtrainer.io import checksums
from edtrainer.io.errors import UserError
from edtrainer.io.terminal import say

_DECODING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class HarnessModel(TemplateLM):
    """Every host runs the whole harness, and so makes the same calls."""

    def __init__(
        self,
        live_model: LiveModel,
        source: ModelSource,
        tokenizer: Tokenizer,
        batch_size: int,
        chat: PromptEncoder | None = None,
        may_cut: bool = False,
    ) -> None:
        super().__init__()
        self._live_model = live_model
        self._source = source
        self._tokenizer = tokenizer
        self._batch_size = batch_size
        self._chat = chat
        self._may_cut = may_cut
        self.max_length = live_model.decoder.config.most_positions

    @property
    def eot_token_id(self) -> Any:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> Any:
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._tokenizer.encode(string)
        self._tokenizer.check_ids(ids, "tasks")
        return ids if add_special_tokens is False else with_bos(self._tokenizer, ids)

    def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> str:
        assert self._chat
        text = self._chat.apply_template(chat_history, add_generation_prompt)
        if add_generation_prompt:
            return text
        begun = chat_history[-1]["content"].strip()  # The answer goes on from these words.
        return text[: text.rindex(begun) + len(begun)]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        windows = [
            (number, *make_disjoint_window(window))
            for number, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        totals = [0.0] * len(requests)
        for (number, *_), (log_prob, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += log_prob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        by_settings = defaultdict(list)
        for number, request in enumerate(requests):
            by_settings[json.dumps(request.args[1], sort_keys=True)].append(number)
        texts: dict[int, str] = {}
        for settings, members in by_settings.items():
            texts |= self._generate({at: requests[at].args[0] for at in members}, json.loads(settings))
        return [texts[number] for number in range(len(requests))]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        live_model = self._live_model
        targets = [rest for *_, rest in requests]
        # The last token is only predicted, so it takes no position.
        contexts = self._cut([(context, self.max_length + 1 - len(rest)) for _, context, rest in requests])
        live_model.hosts.require_same({"the tasks' tokens": checksums.digest(contexts, targets)})
        tick = live_model.counting_tick("tasks' batches")
        scores = token_scores(
            live_model.decoder, live_model.params, contexts, targets, self._batch_size, tick
        )
        if not all(np.isfinite(log_probs).all() for log_probs, _ in scores):
            raise live_model.not_finite("tasks")
        return [(math.fsum(log_probs), bool(greedy.all())) for log_probs, greedy in scores]

    def _generate(self, contexts: dict[int, str], given: dict[str, Any]) -> dict[int, str]:
        live_model = self._live_model
        tokenizer = self._tokenizer
        settings = dict(normalize_gen_kwargs(given, DEFAULT_NEW_TOKENS))
        until = [text for text in settings.pop("until") if text]
        most = settings.pop("max_gen_toks")
        if tokenizer.eos_id is not None:
            until.append(tokenizer.decode([tokenizer.eos_id]))
        draws = settings.pop("do_sample")
        chosen = {name: settings.pop(name) for name in _DECODING if name in settings}
        chosen = {"temperature": 1.0} | chosen if draws else chosen | {"temperature": 0}
        if unknown := sorted(name for name in settings if (name, settings[name]) != ("num_beams", 1)):
            raise UserError(
                f"tasks: generation_kwargs has {', '.join(unknown)}, which edtrainer cannot apply. "
                "Take that out of a copy of the task's file."
            )
        options = DecodingOptions(max_new_tokens=most, stop=until, **chosen)
        decoding = choose_decoding(options, self._source, tokenizer, chat=bool(self._chat))
        encoded = (self.tok_encode(text) or [self.prefix_token_id] for text in contexts.values())
        tokens = dict(
            zip(contexts, self._cut([(ids, self.max_length - most) for ids in encoded]), strict=True)
        )
        order = sorted(tokens, key=lambda at: -len(tokens[at]))
        prompts = [Prompt("tasks", text_request(contexts[at]), tokens[at]) for at in order]
        answering = Answering(live_model.decoder.config, tokenizer, prompts, decoding)
        live_model.hosts.require_same(answering.facts())
        answers = live_model.answer(answering, self._batch_size)
        if any(answer.finish == "not_finite" for answer in answers):
            raise live_model.not_finite("tasks")
        texts = (tokenizer.backend.decode(answer.tokens, skip_special_tokens=True) for answer in answers)
        return {
            at: postprocess_generated_text(text, until, None) for at, text in zip(order, texts, strict=True)
        }

    def _cut(self, contexts: list[tuple[list[int], int]]) -> list[list[int]]:
        """Keep the end of each context, as much as its room holds."""
        if any(room < 1 for _, room in contexts):
            raise UserError(
                f"tasks: an answer leaves no room for its prompt in the model's {self.max_length:,} tokens. "
                "Lower the task's max_gen_toks, or leave the task out."
            )
        if cut := sum(len(ids) > room for ids, room in contexts):
            problem = (
                f"tasks: {cut:,} prompts do not fit the model's {self.max_length:,} tokens with an answer"
            )
            if not self._may_cut:
                raise UserError(
                    f"{problem}. Lower --harness.fewshot, or pass --on-long truncate to cut their start, as "
                    "lm-eval's own command does."
                )
            say(f"{problem}, and lose their start")
        return [ids[-room:] for ids, room in contexts]
