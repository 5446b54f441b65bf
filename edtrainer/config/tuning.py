"""Options that say which weights train, and what they are trained toward."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from edtrainer.config.base import Options, leaf_options, option
from edtrainer.config.named_files import PathOrName
from edtrainer.config.searched import searched_options


def _read_tokens(value: Any) -> Any:
    """Accept `none`, and tags with commas between them, as well as a list."""
    texts = [] if value == "none" else [value] if isinstance(value, str) else value
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        return value
    tokens = [token for text in texts for token in re.split(r"(?<=[>\]])(?:,\s*|\s+)(?=[<\[])", text)]
    if not all(token and token == token.strip() for token in tokens):
        raise ValueError("A token may not be empty, nor start or end with a space")
    return list(dict.fromkeys(tokens))


AddedTokens = Annotated[list[str] | None, BeforeValidator(_read_tokens)]


class LoraOptions(Options):
    rank: int | None = option(None, "Train LoRA adapters of this rank, and freeze the model.", ge=1, le=2**16)
    alpha: float | None = option(
        None, "An adapter is scaled by alpha / rank. Default: twice the rank, or 8 with `rslora`.", gt=0
    )
    targets: list[str] | None = option(
        None,
        "The layers to adapt, by PEFT's names, such as q_proj, lm_head or experts. Default: all-linear.",
        min_length=1,
    )
    dropout: float = option(0.0, "The share of an adapter's inputs that each step drops.", ge=0, lt=1)
    rslora: bool = option(False, "Scale by alpha over the root of the rank (rank-stabilised LoRA).")
    dora: bool | None = option(None, "Also train the magnitude of each output's weights (DoRA).")
    modules_to_save: list[str] | None = option(
        None, "Modules that train in full beside the adapters, such as lm_head or norm.", min_length=1
    )
    keep: Literal["all", "adapter"] | None = option(
        None,
        "With `adapter`, the run writes no merged model and no copy of the base, which it reads again when "
        "it needs it. Default: all, if the disk has room.",
        may_change=True,
    )

    @field_validator("targets", "modules_to_save", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class PreferenceOptions(Options):
    beta: float | None = option(
        None,
        "For DPO and KTO, the pull toward the reference; for ORPO, the odds ratio's weight. Default: 0.1.",
        gt=0,
    )
    loss: Literal["sigmoid", "ipo"] | None = option(None, "DPO's loss. Default: sigmoid.")
    sft_weight: float | None = option(
        None,
        "For DPO and KTO, add this much of the SFT loss on the better answers. Default: 1 if the token that "
        "ends a turn is new to the model, and else 0.",
        ge=0,
    )
    desirable_weight: float | None = option(None, "For KTO, the weight of good answers. Default: 1.", gt=0)
    undesirable_weight: float | None = option(None, "For KTO, the weight of bad answers. Default: 1.", gt=0)
    center_rewards: float | None = option(
        None, "For `reward`, the weight of the square of a pair's summed scores. Default: 0.", ge=0
    )


class TuningOptions(Options):
    lora: LoraOptions = LoraOptions()
    quantize: Literal["int8", "nf4", "none"] | None = option(
        None,
        "With LoRA, hold the layers' frozen matrices in 8 or 4 bits (QLoRA). Default: none, or as the "
        "adapter that goes on had them.",
    )
    from_adapter: Literal["continue", "merge"] | None = option(
        None,
        "If `model` is an adapter or a LoRA run: train that adapter further, or merge it and train all "
        "weights (with `lora.rank`, a new adapter). Default: continue, but merge for a run with `lora.rank`.",
    )
    trainable: PathOrName | None = option(
        None,
        "A file from `edtrainer search`: train what it selects, with the options that it holds.",
        min_length=1,
        may_change=True,
    )
    freeze: list[str] | None = option(
        None, "Train all but these weights: globs over Hugging Face's names, as in `'*embed*'`.", min_length=1
    )
    train_tower: bool | None = option(
        None,
        "With images, train the vision tower too: in full, or with `lora.rank` by adapters. Default: it is "
        "frozen, unless `init` is random or the adapter that goes on has trained it.",
    )
    long_rope: bool = option(
        False,
        "For a model with LongRoPE, such as Phi-4-mini: use its long factors for every example, as vLLM does "
        "with a long context. Examples may then pass 4,096 tokens.",
    )
    add_tokens: AddedTokens = option(
        None,
        "Tokens to add, such as a chat template's markers. Their embeddings start from the mean, and train "
        "even under LoRA. Default: the template's untrained markers, which `none` leaves alone.",
    )

    @classmethod
    def inherited(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        known = dict(leaf_options(cls))
        return {name: value for name, value in searched_options(given).items() if name in known}

    @field_validator("quantize", mode="before")
    @classmethod
    def _by_bits(cls, value: Any) -> Any:
        return {"8": "int8", "4": "nf4"}.get(str(value).removesuffix("bit"), value)

    @field_validator("freeze", mode="before")
    @classmethod
    def _one_glob(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_way_to_tune(self) -> Self:
        has_lora = self.quantize or self.lora.model_dump(exclude_defaults=True)
        if self.freeze and (self.trainable or has_lora):
            other = "trainable" if self.trainable else "lora"
            raise ValueError(f"freeze and {other} each say which weights train. Keep one.")
        return self
