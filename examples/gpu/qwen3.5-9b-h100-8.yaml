# Qwen3.5 9B on 8 H100s, as `edtrainer plan` lays it out. It has been compiled for them, but never run.
# Add --data and --out. examples/models has its language model's config.json, for `plan` and `--init random`.
model: Qwen/Qwen3.5-9B
seq_len: 8192
batch_size: 16
micro_batch_size: 1
remat: none
mesh: {dp: 1, fsdp: 8, sp: 1, tp: 1}
optimizer:
  name: adamw
