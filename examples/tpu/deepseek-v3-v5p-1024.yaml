# DeepSeek V3 on a v5p-1024, as `edtrainer plan` lays it out. It has never run on one, nor been compiled for one.
# Add --data and --out. examples/models has the model's config.json, for `plan` and `--init random`.
model: deepseek-ai/DeepSeek-V3
seq_len: 4096
batch_size: 512
micro_batch_size: 1
remat: selective
mesh: {dp: 1, fsdp: 128, ep: 4, sp: 1, tp: 1}
optimizer:
  name: adamw
