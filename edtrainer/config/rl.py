"""Options for training on the model's own answers."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, model_validator

from edtrainer.config.base import Options, option
from edtrainer.config.evaluation import IN_MEMORY, Scores, as_list
from edtrainer.config.named_files import Named

MAX_ANSWERS = 2**20
# Each has a process until its step's rewards are in.
MAX_ENVIRONMENTS = 2**12
# The default of `max_turns` under a chat template that rewrites earlier turns.
REWRITTEN_TURNS = 8
# With it, the squares of weighted scores are still finite.
_MAX_WEIGHT = 1e30

Correction = Literal["none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


class TurnOptions(Options):
    max_turns: int | None = option(
        None,
        "The most turns of tool calls in an episode. Default: as many as its tokens allow, or "
        f"{REWRITTEN_TURNS} under a chat template that rewrites earlier turns.",
        ge=1,
        le=2**12,
    )


class RLOptions(TurnOptions):
    prompts: int | None = option(
        None, "Prompts per step, over all devices. Default: 8.", ge=1, le=MAX_ANSWERS
    )
    group_size: int | None = option(None, "Answers to each prompt. Default: 8 for GRPO.", ge=1, le=2**12)
    max_new_tokens: int | None = option(
        None, "The most tokens in an answer, or in all turns of an episode. Default: 512.", ge=1, lt=2**24
    )
    temperature: float | None = option(None, "Of sampling. Default: 1.", ge=0.01, le=100)
    iterations: int | None = option(None, "Steps on each set of answers. Default: 1.", ge=1)
    batch_size: int | None = option(
        None, "The most answers that are generated at a time. Default: planned.", ge=1, may_change=True
    )
    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "rloo", "cispo"] | None = option(
        None, "How tokens and answers are weighted, and which ratio is clipped. Default: dapo."
    )
    beta: float | None = option(None, "The weight of the KL from the starting model. Default: 0.", ge=0)
    epsilon: float | None = option(None, "The ratio is clipped at 1 less this. Default: 0.2.", gt=0, le=1)
    epsilon_high: float | None = option(
        None,
        "And at 1 plus this. Default: `epsilon`. For cispo, the largest weight itself. Default: 5.",
        gt=0,
    )
    sampler_correction: Correction | None = option(
        None,
        "Importance sampling for the gap between the sampler's and the trainer's probabilities. Default: "
        "token_truncate in a 16-bit type, and otherwise none.",
    )
    scale_rewards: Literal["group", "batch", "none"] | None = option(
        None,
        "Whose standard deviation divides the advantages. Default: group, but none for dr_grpo and rloo.",
    )
    mask_truncated: bool | None = option(None, "Do not train on answers that were cut off. Default: false.")
    resample: int | None = option(
        None,
        "Times to draw new prompts in place of groups whose rewards are equal. Default: 0.",
        ge=0,
        le=100,
    )


def names_model(entry: Any) -> bool:
    """Whether one of `rewards` is a reward model's folder or Hub id."""
    is_path = isinstance(entry, str) and "/" in entry and ":" not in entry.replace("://", "")
    return is_path and not entry.endswith(".py")


def _read_tools(value: Any) -> list[Any] | None:
    tools = as_list(value)
    if not all(isinstance(tool, str) or callable(tool) for tool in tools or ()):
        raise ValueError("Give `file.py:function`, or a function")
    return tools


def _read_environment(value: Any) -> Any:
    factories = list(value.values()) if isinstance(value, Mapping) else [value]
    if not (value is None or isinstance(value, str) or (factories and all(map(callable, factories)))):
        raise ValueError("Give `file.py:Class`, a class, or a dict of classes")
    return value or None


def _written(code: Any) -> Any:
    if isinstance(code, list):
        return list(map(_written, code))
    return code if code is None or isinstance(code, str) else IN_MEMORY


Tools = Annotated[list[Any] | None, PlainValidator(_read_tools), PlainSerializer(_written), Named.CODE]
Environment = Annotated[Any, PlainValidator(_read_environment), PlainSerializer(_written), Named.CODE]


class ToolOptions(Options):
    tools: Tools = option(
        None, "Functions that the model may call, as `file.py:function`, with type hints and docstrings."
    )
    environment: Environment = option(
        None,
        "A class as `file.py:Class`, of which each episode gets an instance. It has `reset(**row)`, and its "
        "public methods are tools.",
    )
    tool_timeout: float = option(
        60.0, "Seconds that one turn's tool calls may take.", gt=0, le=10**6, may_change=True
    )
    wait_for_tools: bool = option(
        False,
        "Let the devices wait for slow tools, so that their timing changes no bit of a run.",
        may_change=True,
    )
    rl: TurnOptions = TurnOptions()

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @model_validator(mode="after")
    def _turns_need_tools(self) -> Self:
        if (self.rl.max_turns or self.wait_for_tools) and not self.has_tools:
            name = "rl.max_turns" if self.rl.max_turns else "wait_for_tools"
            raise ValueError(f"{name} has no effect with no tools. Pass --tools or --environment.")
        return self


class ScoredOptions(ToolOptions):
    rewards: Scores = option(
        None,
        "Reward functions as `file.py:function`, built-in scores, or reward models' folders or Hub ids. "
        "A factory takes its arguments as `file.py:make(n=3)`.",
    )
    reward_weights: Annotated[list[float] | None, BeforeValidator(as_list)] = option(
        None, "One for each of `rewards`, which are added up. Default: 1."
    )
    reward_timeout: float = option(
        600.0, "Seconds that one call of a reward function may take.", gt=0, le=10**6, may_change=True
    )

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.rewards or ()):
            raise ValueError(
                f"reward_weights has {len(self.reward_weights)} values, and rewards "
                f"{len(self.rewards or ())}. Give one weight for each reward."
            )
        if (largest := max(map(abs, self.reward_weights or [0.0]))) > _MAX_WEIGHT:
            raise ValueError(
                f"reward_weights has a weight of size {largest:g}, and the limit is {_MAX_WEIGHT:g}. "
                "Divide them all by one number."
            )
        return self


class RewardOptions(ScoredOptions):
    rl: RLOptions = RLOptions()

    @model_validator(mode="before")
    @classmethod
    def _rewards_ask_for_grpo(cls, values: Any) -> Any:
        asks = isinstance(values, Mapping) and any(map(values.get, ("rewards", "tools", "environment")))
        if asks and "objective" in cls.model_fields and values.get("objective", "auto") == "auto":
            return {**values, "objective": "grpo"}
        return values
