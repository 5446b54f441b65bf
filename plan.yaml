# Written by `edtrainer plan` for h100-8. While this line stays, the next plan may replace the file.
version: 1
model: /work/main/examples/models/llama-3.1-8b
seq_len: 8192
batch_size: 16
dtype: bfloat16
attention: auto
optimizer:
  name: adamw
micro_batch_size: 1
remat: none
mesh:
  dp: 1
  fsdp: 8
  ep: 1
  sp: 1
  tp: 1
