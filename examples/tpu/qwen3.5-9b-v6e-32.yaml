# Qwen3.5 9B on a v6e-32, as `edtrainer plan` lays it out. It has been lowered for one, but never compiled or run.
# Add --data and --out. examples/models has its language model's config.json, for `plan` and `--init random`.
model: Qwen/Qwen3.5-9B
seq_len: 8192
batch_size: 32
micro_batch_size: 1
remat: full
mesh: {dp: 1, fsdp: 32, sp: 1, tp: 1}
optimizer:
  name: adamw
