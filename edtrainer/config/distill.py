"""Options for learning from a teacher."""

from typing import Literal, Self

from pydantic import model_validator

from edtrainer.config.base import Options, option
from edtrainer.config.named_files import PathOrName


class DistillOptions(Options):
    loss: Literal["forward_kl", "reverse_kl", "jsd"] | None = option(
        None,
        "KL(teacher, student), KL(student, teacher), or Jensen-Shannon. "
        "Default: forward_kl; on policy, reverse_kl.",
    )
    beta: float | None = option(
        None, "For jsd, the teacher's share of the mixture. Default: 0.5.", gt=0, lt=1
    )
    temperature: float | None = option(None, "Divides both models' logits. Default: 1.", ge=0.01, le=100)

    @model_validator(mode="after")
    def _beta_is_for_jsd(self) -> Self:
        if self.beta and self.loss != "jsd":
            raise ValueError(
                "distill.beta has no effect without --distill.loss jsd. Add that, or leave it out."
            )
        return self


class TeacherOptions(Options):
    teacher: PathOrName | None = option(
        None,
        "For distillation, the model to learn from: a Hub id, a model or adapter folder, or a run folder.",
        min_length=1,
        may_change=True,
    )
    teacher_quantize: Literal["int8", "nf4"] | None = option(
        None, "Hold the matrices of the teacher's layers in 8 or 4 bits."
    )
    distill: DistillOptions = DistillOptions()

    @model_validator(mode="after")
    def _has_a_teacher(self) -> Self:
        if self.teacher_quantize and not self.teacher:
            raise ValueError("teacher_quantize has no effect without a teacher. Add --teacher MODEL.")
        return self
