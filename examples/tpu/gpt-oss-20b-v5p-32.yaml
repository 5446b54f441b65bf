# GPT-OSS 20B on a v5p-32, as `edtrainer plan` lays it out. It has never run on one, nor been compiled for one.
# Add --data and --out. examples/models has the model's config.json, for `plan` and `--init random`.
model: openai/gpt-oss-20b
seq_len: 4096
batch_size: 64
micro_batch_size: 4
remat: none
mesh: {dp: 1, fsdp: 16, ep: 1, sp: 1, tp: 1}
optimizer:
  name: adamw
