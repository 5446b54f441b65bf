"""What a model in training makes of a few prompts, as records for the run's log."""

import datetime

from edtrainer.config.commands.generate import DecodingOptions
from edtrainer.config.samples import SampleOptions
from edtrainer.data.text.prompts import PromptEncoder
from edtrainer.data.text.requests import given_prompts
from edtrainer.data.text.tokenizer import Tokenizer
from edtrainer.engine.reporter import Record
from edtrainer.evaluation.live_model import LiveModel
from edtrainer.hf.source import ModelSource
from edtrainer.inference.answering import Answering
from edtrainer.inference.decoding import choose_decoding
from edtrainer.runtime.placement import Placement


class Samples:
    """Those that `generate` would give from the same weights, with its defaults."""

    def __init__(
        self,
        options: SampleOptions,
        placement: Placement,
        tokenizer: Tokenizer,
        source: ModelSource,
        chat: bool,
        date: datetime.date,
    ) -> None:
        """Checks the prompts. `chat` says whether the run trains on turns."""
        chat = chat and "default" in tokenizer.templates
        records = given_prompts(options.prompts or [], "samples.prompts, number")
        prompts = PromptEncoder(tokenizer, date, chat=chat).encode_rows(records)
        decoding = choose_decoding(
            DecodingOptions(max_new_tokens=options.max_new_tokens), source, tokenizer, chat
        )
        self._batch_size = placement.batch_size // placement.micro_batches
        self._answering = Answering(placement.decoder.config, tokenizer, prompts, decoding)

    def describe(self) -> list[str]:
        warnings = (f"warning: for samples, {text}" for text in self._answering.warnings)
        return [f"samples' {self._answering.decoding.description}", *warnings]

    def records(self, live_model: LiveModel) -> list[Record]:
        """Return the fields of a `sample` record for each prompt."""
        answers = live_model.answer(self._answering, self._batch_size)
        return [
            {"prompt": prompt.text, "text": answer.text, "finish": answer.finish}
            for prompt, answer in zip(self._answering.prompts, answers, strict=True)
        ]
