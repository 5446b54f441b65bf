"""The model under evaluation: its weights as they lie on the devices, in training or in `eval`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from edtrainer.inference.answer import Answer
from edtrainer.inference.answering import Answering
from edtrainer.io.errors import RunFailed
from edtrainer.models.decoder import Decoder
from edtrainer.models.weights import Params
from edtrainer.sharding.hosts import Hosts


@dataclass(frozen=True)
class Subject:
    decoder: Decoder
    params: Params
    hosts: Hosts
    # Every host calls it after each batch or token. It may raise, to cut the evaluation short.
    tick: Callable[[], None]

    @classmethod
    def of(
        cls, decoder: Decoder, arrays: Params, hosts: Hosts, tick: Callable[[], None] | None = None
    ) -> "Subject":
        """`arrays` may hold more than the model's own."""
        params = {name: arrays[name] for name in decoder.trained | decoder.frozen}
        return cls(replace(decoder, remat="none"), params, hosts, tick or hosts.count_dispatch)

    def answer(self, answering: Answering, batch_size: int) -> list[Answer]:
        for answers in answering.run(self.decoder, self.params, batch_size):  # noqa: B007
            self.tick()
        return answers

    def not_finite(self, place: str) -> Exception:
        return self.hosts.shared(
            RunFailed(f"{place}: the logits are not finite. The weights may be damaged.")
        )
