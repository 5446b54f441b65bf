# Qwen3.5 35B-A3B on a v5p-64, as `edtrainer plan` lays it out. It has been lowered for one, but never compiled or run.
# Add --data and --out. examples/models has its language model's config.json, for `plan` and `--init random`.
model: Qwen/Qwen3.5-35B-A3B
seq_len: 4096
batch_size: 64
micro_batch_size: 2
remat: none
mesh: {dp: 1, fsdp: 32, ep: 1, sp: 1, tp: 1}
optimizer:
  name: adamw
