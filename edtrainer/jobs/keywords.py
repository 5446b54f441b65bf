"""The jobs' keyword arguments, for editors and type checkers.

docs/write_keywords.py writes this file from the options in config/.
"""

import datetime
import os
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

T = TypeVar("T")
Text = str | os.PathLike[str]
OneOrMore: TypeAlias = Sequence[T] | T


class TrainImageKeywords(TypedDict, total=False):
    max_pixels: int | None
    fetch: bool
    cache: bool | None


class TrainLoaderKeywords(TypedDict, total=False):
    workers: int
    cache_gb: float
    factory: Text | None
    lanes: int


class MeshKeywords(TypedDict, total=False):
    dp: int | None
    fsdp: int | None
    tp: int | None
    sp: int | None
    ep: int | None
    pp: int | None


class BatchRampKeywords(TypedDict, total=False):
    start: int | None
    steps: int | None


class MtpKeywords(TypedDict, total=False):
    weight: float | None
    joint: bool | None


class LoraKeywords(TypedDict, total=False):
    rank: int | None
    alpha: float | None
    targets: Sequence[Text] | None
    dropout: float
    rslora: bool
    dora: bool | None
    modules_to_save: Sequence[Text] | None
    keep: Literal["all", "adapter"] | None


class DistillKeywords(TypedDict, total=False):
    loss: Literal["forward_kl", "reverse_kl", "jsd"] | None
    beta: float | None
    temperature: float | None


class RLKeywords(TypedDict, total=False):
    max_turns: int | None
    prompts: int | None
    group_size: int | None
    max_new_tokens: int | None
    temperature: float | None
    iterations: int | None
    batch_size: int | None
    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "rloo", "cispo"] | None
    beta: float | None
    epsilon: float | None
    epsilon_high: float | None
    sampler_correction: (
        Literal["none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] | None
    )
    scale_rewards: Literal["group", "batch", "none"] | None
    mask_truncated: bool | None
    resample: int | None


class ScoringKeywords(TypedDict, total=False):
    limit: int | None
    max_new_tokens: int | None
    batch_size: int | None


class HarnessKeywords(TypedDict, total=False):
    limit: int | None
    fewshot: int | None
    chat: bool


class TrackingKeywords(TypedDict, total=False):
    tensorboard: bool
    wandb: Text | None
    sinks: Any
    sample_every_s: float


class ProfileKeywords(TypedDict, total=False):
    steps: Any


class TrainCheckpointKeywords(TypedDict, total=False):
    every: int
    minutes: float
    keep: int
    keep_every: int | None
    best: Any
    average: int | None


class EarlyStopKeywords(TypedDict, total=False):
    patience: int | None
    metric: Text | None
    min_delta: float


class TrainOptimizerKeywords(TypedDict, total=False):
    name: Literal["adamw", "lion", "adafactor", "rmsprop", "sgd", "muon"]
    lr: float | None
    b1: float | None
    b2: float | None
    eps: float | None
    min_scale: float | None
    weight_decay: float
    clip_norm: float
    schedule: Literal["constant", "linear", "cosine", "wsd"]
    warmup_steps: int | None
    warmup_ratio: float | None
    stable_steps: int | None
    decay_steps: int | None
    final_lr_ratio: float | None
    state_dtype: Literal["float32", "bfloat16", "int8"]
    offload: bool | None
    lr_by_name: Any
    decay_by_name: Any
    routing_bias_rate: float | None
    start_step: int | None


class PreferenceKeywords(TypedDict, total=False):
    beta: float | None
    loss: Literal["sigmoid", "ipo"] | None
    sft_weight: float | None
    desirable_weight: float | None
    undesirable_weight: float | None
    center_rewards: float | None


class SampleKeywords(TypedDict, total=False):
    prompts: Any
    max_new_tokens: int


class HostKeywords(TypedDict, total=False):
    coordinator: Text | None
    count: int | None
    index: int | None
    timeout: int
    stall_timeout: int


class TrainKeywords(TypedDict, total=False):
    revision: Text | None
    model: Text
    out: Text
    data: Any
    split: Text | None
    subset: Text | None
    data_revision: Text | None
    columns: Any
    prompt_template: Text | None
    answer_template: Text | None
    system: Text | None
    limit: int | None
    ignore_fields: Any
    tokenizer: Text | None
    chat_template: Text | None
    template_date: datetime.date | str | None
    objective: Text
    seq_len: int | None
    packing: bool
    on_long: Literal["truncate", "drop", "error"]
    on_bad_row: Literal["error", "skip"]
    cache_dir: Text | None
    store_dir: Text | None
    shard_tokens: int
    images: TrainImageKeywords
    eval_data: Any
    eval_split: Text | None
    eval_fraction: float | None
    row_fill: int | None
    seed: int
    shuffle: bool
    streaming: bool
    loader: TrainLoaderKeywords
    batch_size: int | None
    micro_batch_size: int | Literal["auto"]
    dtype: Literal["float32", "bfloat16", "float16"] | None
    attention: Literal["auto", "splash", "cudnn", "tokamax", "flash", "blockwise", "reference"]
    mesh: MeshKeywords
    batch_ramp: BatchRampKeywords
    stages: Any
    share_prefixes: bool
    mtp: MtpKeywords
    lora: LoraKeywords
    quantize: Literal["int8", "nf4", "none"] | None
    from_adapter: Literal["continue", "merge"] | None
    trainable: Text | None
    freeze: Sequence[Text] | None
    train_tower: bool | None
    long_rope: bool
    add_tokens: Any
    teacher: Text | None
    teacher_quantize: Literal["int8", "nf4"] | None
    distill: DistillKeywords
    tools: Any
    environment: Any
    tool_timeout: float
    wait_for_tools: bool
    rl: RLKeywords
    rewards: Any
    reward_weights: Any
    reward_timeout: float
    scores: Any
    tasks: Any
    scoring: ScoringKeywords
    harness: HarnessKeywords
    tracking: TrackingKeywords
    profile: ProfileKeywords
    fork: Text | None
    cooldown: int | None
    move_decay: bool
    skip_steps: Any
    callbacks: Any
    checkpoint: TrainCheckpointKeywords
    early_stop: EarlyStopKeywords
    init: Literal["pretrained", "random"]
    steps: int | None
    epochs: float | None
    eval_every: int | None
    remat: Literal["auto", "none", "selective", "full", "tiled", "offload", "tiled_offload"]
    matmul_dtype: Literal["fp8", "int8"] | None
    z_loss: float
    optimizer: TrainOptimizerKeywords
    preference: PreferenceKeywords
    samples: SampleKeywords
    hosts: HostKeywords


class SweptTrainImageKeywords(TypedDict, total=False):
    max_pixels: OneOrMore[int | None]
    fetch: OneOrMore[bool]
    cache: OneOrMore[bool | None]


class SweptTrainLoaderKeywords(TypedDict, total=False):
    workers: OneOrMore[int]
    cache_gb: OneOrMore[float]
    factory: OneOrMore[Text | None]
    lanes: OneOrMore[int]


class SweptMeshKeywords(TypedDict, total=False):
    dp: OneOrMore[int | None]
    fsdp: OneOrMore[int | None]
    tp: OneOrMore[int | None]
    sp: OneOrMore[int | None]
    ep: OneOrMore[int | None]
    pp: OneOrMore[int | None]


class SweptBatchRampKeywords(TypedDict, total=False):
    start: OneOrMore[int | None]
    steps: OneOrMore[int | None]


class SweptMtpKeywords(TypedDict, total=False):
    weight: OneOrMore[float | None]
    joint: OneOrMore[bool | None]


class SweptLoraKeywords(TypedDict, total=False):
    rank: OneOrMore[int | None]
    alpha: OneOrMore[float | None]
    targets: Sequence[Text] | None
    dropout: OneOrMore[float]
    rslora: OneOrMore[bool]
    dora: OneOrMore[bool | None]
    modules_to_save: Sequence[Text] | None
    keep: OneOrMore[Literal["all", "adapter"] | None]


class SweptDistillKeywords(TypedDict, total=False):
    loss: OneOrMore[Literal["forward_kl", "reverse_kl", "jsd"] | None]
    beta: OneOrMore[float | None]
    temperature: OneOrMore[float | None]


class SweptRLKeywords(TypedDict, total=False):
    max_turns: OneOrMore[int | None]
    prompts: OneOrMore[int | None]
    group_size: OneOrMore[int | None]
    max_new_tokens: OneOrMore[int | None]
    temperature: OneOrMore[float | None]
    iterations: OneOrMore[int | None]
    batch_size: OneOrMore[int | None]
    loss: OneOrMore[Literal["dapo", "grpo", "dr_grpo", "gspo", "rloo", "cispo"] | None]
    beta: OneOrMore[float | None]
    epsilon: OneOrMore[float | None]
    epsilon_high: OneOrMore[float | None]
    sampler_correction: OneOrMore[
        Literal["none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] | None
    ]
    scale_rewards: OneOrMore[Literal["group", "batch", "none"] | None]
    mask_truncated: OneOrMore[bool | None]
    resample: OneOrMore[int | None]


class SweptScoringKeywords(TypedDict, total=False):
    limit: OneOrMore[int | None]
    max_new_tokens: OneOrMore[int | None]
    batch_size: OneOrMore[int | None]


class SweptHarnessKeywords(TypedDict, total=False):
    limit: OneOrMore[int | None]
    fewshot: OneOrMore[int | None]
    chat: OneOrMore[bool]


class SweptTrackingKeywords(TypedDict, total=False):
    tensorboard: OneOrMore[bool]
    wandb: OneOrMore[Text | None]
    sinks: Any
    sample_every_s: OneOrMore[float]


class SweptProfileKeywords(TypedDict, total=False):
    steps: Any


class SweptTrainCheckpointKeywords(TypedDict, total=False):
    every: OneOrMore[int]
    minutes: OneOrMore[float]
    keep: OneOrMore[int]
    keep_every: OneOrMore[int | None]
    best: Any
    average: OneOrMore[int | None]


class SweptEarlyStopKeywords(TypedDict, total=False):
    patience: OneOrMore[int | None]
    metric: OneOrMore[Text | None]
    min_delta: OneOrMore[float]


class SweptTrainOptimizerKeywords(TypedDict, total=False):
    name: OneOrMore[Literal["adamw", "lion", "adafactor", "rmsprop", "sgd", "muon"]]
    lr: OneOrMore[float | None]
    b1: OneOrMore[float | None]
    b2: OneOrMore[float | None]
    eps: OneOrMore[float | None]
    min_scale: OneOrMore[float | None]
    weight_decay: OneOrMore[float]
    clip_norm: OneOrMore[float]
    schedule: OneOrMore[Literal["constant", "linear", "cosine", "wsd"]]
    warmup_steps: OneOrMore[int | None]
    warmup_ratio: OneOrMore[float | None]
    stable_steps: OneOrMore[int | None]
    decay_steps: OneOrMore[int | None]
    final_lr_ratio: OneOrMore[float | None]
    state_dtype: OneOrMore[Literal["float32", "bfloat16", "int8"]]
    offload: OneOrMore[bool | None]
    lr_by_name: Any
    decay_by_name: Any
    routing_bias_rate: OneOrMore[float | None]
    start_step: OneOrMore[int | None]


class SweptPreferenceKeywords(TypedDict, total=False):
    beta: OneOrMore[float | None]
    loss: OneOrMore[Literal["sigmoid", "ipo"] | None]
    sft_weight: OneOrMore[float | None]
    desirable_weight: OneOrMore[float | None]
    undesirable_weight: OneOrMore[float | None]
    center_rewards: OneOrMore[float | None]


class SweptSampleKeywords(TypedDict, total=False):
    prompts: Any
    max_new_tokens: OneOrMore[int]


class SweptHostKeywords(TypedDict, total=False):
    coordinator: OneOrMore[Text | None]
    count: OneOrMore[int | None]
    index: OneOrMore[int | None]
    timeout: OneOrMore[int]
    stall_timeout: OneOrMore[int]


class SweepKeywords(TypedDict, total=False):
    metric: OneOrMore[Text | None]
    finalists: OneOrMore[int]
    revision: OneOrMore[Text | None]
    model: OneOrMore[Text]
    out: OneOrMore[Text]
    data: Any
    split: OneOrMore[Text | None]
    subset: OneOrMore[Text | None]
    data_revision: OneOrMore[Text | None]
    columns: Any
    prompt_template: OneOrMore[Text | None]
    answer_template: OneOrMore[Text | None]
    system: OneOrMore[Text | None]
    limit: OneOrMore[int | None]
    ignore_fields: Any
    tokenizer: OneOrMore[Text | None]
    chat_template: OneOrMore[Text | None]
    template_date: OneOrMore[datetime.date | str | None]
    objective: OneOrMore[Text]
    seq_len: OneOrMore[int | None]
    packing: OneOrMore[bool]
    on_long: OneOrMore[Literal["truncate", "drop", "error"]]
    on_bad_row: OneOrMore[Literal["error", "skip"]]
    cache_dir: OneOrMore[Text | None]
    store_dir: OneOrMore[Text | None]
    shard_tokens: OneOrMore[int]
    images: SweptTrainImageKeywords
    eval_data: Any
    eval_split: OneOrMore[Text | None]
    eval_fraction: OneOrMore[float | None]
    row_fill: OneOrMore[int | None]
    seed: OneOrMore[int]
    shuffle: OneOrMore[bool]
    streaming: OneOrMore[bool]
    loader: SweptTrainLoaderKeywords
    batch_size: OneOrMore[int | None]
    micro_batch_size: OneOrMore[int | Literal["auto"]]
    dtype: OneOrMore[Literal["float32", "bfloat16", "float16"] | None]
    attention: OneOrMore[Literal["auto", "splash", "cudnn", "tokamax", "flash", "blockwise", "reference"]]
    mesh: SweptMeshKeywords
    batch_ramp: SweptBatchRampKeywords
    stages: Any
    share_prefixes: OneOrMore[bool]
    mtp: SweptMtpKeywords
    lora: SweptLoraKeywords
    quantize: OneOrMore[Literal["int8", "nf4", "none"] | None]
    from_adapter: OneOrMore[Literal["continue", "merge"] | None]
    trainable: OneOrMore[Text | None]
    freeze: Sequence[Text] | None
    train_tower: OneOrMore[bool | None]
    long_rope: OneOrMore[bool]
    add_tokens: Any
    teacher: OneOrMore[Text | None]
    teacher_quantize: OneOrMore[Literal["int8", "nf4"] | None]
    distill: SweptDistillKeywords
    tools: Any
    environment: Any
    tool_timeout: OneOrMore[float]
    wait_for_tools: OneOrMore[bool]
    rl: SweptRLKeywords
    rewards: Any
    reward_weights: Any
    reward_timeout: OneOrMore[float]
    scores: Any
    tasks: Any
    scoring: SweptScoringKeywords
    harness: SweptHarnessKeywords
    tracking: SweptTrackingKeywords
    profile: SweptProfileKeywords
    fork: OneOrMore[Text | None]
    cooldown: OneOrMore[int | None]
    move_decay: OneOrMore[bool]
    skip_steps: Any
    callbacks: Any
    checkpoint: SweptTrainCheckpointKeywords
    early_stop: SweptEarlyStopKeywords
    init: OneOrMore[Literal["pretrained", "random"]]
    steps: OneOrMore[int | None]
    epochs: OneOrMore[float | None]
    eval_every: OneOrMore[int | None]
    remat: OneOrMore[Literal["auto", "none", "selective", "full", "tiled", "offload", "tiled_offload"]]
    matmul_dtype: OneOrMore[Literal["fp8", "int8"] | None]
    z_loss: OneOrMore[float]
    optimizer: SweptTrainOptimizerKeywords
    preference: SweptPreferenceKeywords
    samples: SweptSampleKeywords
    hosts: SweptHostKeywords


class ImageKeywords(TypedDict, total=False):
    max_pixels: int | None
    fetch: bool


class TurnKeywords(TypedDict, total=False):
    max_turns: int | None


class LoaderKeywords(TypedDict, total=False):
    workers: int
    cache_gb: float


class EvaluateKeywords(TypedDict, total=False):
    revision: Text | None
    model: Text
    data: Any
    split: Text | None
    subset: Text | None
    data_revision: Text | None
    columns: Any
    prompt_template: Text | None
    answer_template: Text | None
    system: Text | None
    limit: int | None
    ignore_fields: Any
    tokenizer: Text | None
    chat_template: Text | None
    template_date: datetime.date | str | None
    objective: Text
    seq_len: int | None
    packing: bool
    on_long: Literal["truncate", "drop", "error"]
    on_bad_row: Literal["error", "skip"]
    cache_dir: Text | None
    store_dir: Text | None
    shard_tokens: int
    images: ImageKeywords
    batch_size: int | None
    micro_batch_size: int | Literal["auto"]
    dtype: Literal["float32", "bfloat16", "float16"] | None
    attention: Literal["auto", "splash", "cudnn", "tokamax", "flash", "blockwise", "reference"]
    mesh: MeshKeywords
    share_prefixes: bool
    scores: Any
    tasks: Any
    scoring: ScoringKeywords
    harness: HarnessKeywords
    teacher: Text | None
    teacher_quantize: Literal["int8", "nf4"] | None
    distill: DistillKeywords
    tools: Any
    environment: Any
    tool_timeout: float
    wait_for_tools: bool
    rl: TurnKeywords
    against: Text | None
    served_model: Text | None
    out: Text | None
    preference: PreferenceKeywords
    loader: LoaderKeywords
    hosts: HostKeywords


class DataHostKeywords(TypedDict, total=False):
    count: int | None
    index: int | None


class PrepareDataKeywords(TypedDict, total=False):
    revision: Text | None
    data: Any
    split: Text | None
    subset: Text | None
    data_revision: Text | None
    columns: Any
    prompt_template: Text | None
    answer_template: Text | None
    system: Text | None
    limit: int | None
    ignore_fields: Any
    tokenizer: Text | None
    chat_template: Text | None
    template_date: datetime.date | str | None
    objective: Text
    seq_len: int | None
    packing: bool
    on_long: Literal["truncate", "drop", "error"]
    on_bad_row: Literal["error", "skip"]
    cache_dir: Text | None
    store_dir: Text | None
    shard_tokens: int
    images: ImageKeywords
    model: Text | None
    add_tokens: Any
    row_fill: int | None
    samples: int
    run: Text | None
    step: int | None
    hosts: DataHostKeywords


class ExportKeywords(TypedDict, total=False):
    revision: Text | None
    model: Text
    out: Text | None
    dtype: Literal["float32", "bfloat16", "float16"] | None
    adapter: bool
    push: Text | None
    public: bool


class GenerateKeywords(TypedDict, total=False):
    revision: Text | None
    model: Text
    tokenizer: Text | None
    chat_template: Text | None
    template_date: datetime.date | str | None
    dtype: Literal["float32", "bfloat16", "float16"] | None
    cache_dir: Text | None
    images: ImageKeywords
    mesh: MeshKeywords
    hosts: HostKeywords
    batch_size: int
    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop: Any
    seed: int
    system: Text | None
    chat: bool
    choices: Any
    json_schema: Any
    tools: Any
    environment: Any
    tool_timeout: float
    wait_for_tools: bool
    rl: TurnKeywords
    rewards: Any
    reward_weights: Any
    reward_timeout: float
    prompt: Any
    image: Any
    prompt_file: Any
    prompt_split: Text | None
    prompt_subset: Text | None
    columns: Any
    prompt_template: Text | None
    ignore_fields: Any
    out: Text | None
    best_of: int | None
    min_reward: float | None


class PlannedOptimizerKeywords(TypedDict, total=False):
    state_dtype: Literal["float32", "bfloat16", "int8"]
    offload: bool | None
    name: Literal["adamw", "lion", "adafactor", "rmsprop", "sgd", "muon"]


class PlanKeywords(TypedDict, total=False):
    revision: Text | None
    data: Any
    split: Text | None
    subset: Text | None
    data_revision: Text | None
    columns: Any
    prompt_template: Text | None
    answer_template: Text | None
    system: Text | None
    limit: int | None
    ignore_fields: Any
    tokenizer: Text | None
    chat_template: Text | None
    template_date: datetime.date | str | None
    objective: Text
    seq_len: int | None
    packing: bool
    on_long: Literal["truncate", "drop", "error"]
    on_bad_row: Literal["error", "skip"]
    cache_dir: Text | None
    store_dir: Text | None
    shard_tokens: int
    images: TrainImageKeywords
    batch_size: int | None
    micro_batch_size: int | Literal["auto"]
    dtype: Literal["float32", "bfloat16", "float16"] | None
    attention: Literal["auto", "splash", "cudnn", "tokamax", "flash", "blockwise", "reference"]
    mesh: MeshKeywords
    share_prefixes: bool
    mtp: MtpKeywords
    lora: LoraKeywords
    quantize: Literal["int8", "nf4", "none"] | None
    from_adapter: Literal["continue", "merge"] | None
    trainable: Text | None
    freeze: Sequence[Text] | None
    train_tower: bool | None
    long_rope: bool
    add_tokens: Any
    teacher: Text | None
    teacher_quantize: Literal["int8", "nf4"] | None
    distill: DistillKeywords
    tools: Any
    environment: Any
    tool_timeout: float
    wait_for_tools: bool
    rl: RLKeywords
    rewards: Any
    reward_weights: Any
    reward_timeout: float
    scores: Any
    tasks: Any
    scoring: ScoringKeywords
    harness: HarnessKeywords
    model: Text
    topology: Text | None
    tokens: int | None
    steps: int | None
    epochs: float | None
    eval_fraction: float | None
    row_fill: int | None
    image_tokens: int | None
    remat: Literal["auto", "none", "selective", "full", "tiled", "offload", "tiled_offload"]
    matmul_dtype: Literal["fp8", "int8"] | None
    compile: bool
    out: Text
    optimizer: PlannedOptimizerKeywords
    checkpoint: TrainCheckpointKeywords
    samples: SampleKeywords


class RunKeywords(TypedDict, total=False):
    module_file: Text | None
    run_fn: Text | None
    examples: Text
    eval_examples: Text | None
    out: Text
    train_splits: Any
    eval_splits: Any
    train_steps: int | None
    eval_steps: int | None
    base_model: Text | None
    hyperparameters: Any
    custom_config: Any
    schema: Text | None
    transform_graph: Text | None
    explain: bool


class DemoKeywords(TypedDict, total=False):
    out: Text | None
    steps: int
