# GRPO for Llama 3.1 8B on 8 H100s. It has been compiled for them, and has never run on them.
# Add --data, --rewards and --out. The model is gated; examples/models has its config.json, for `plan`.
model: meta-llama/Llama-3.1-8B-Instruct
objective: grpo
seq_len: 2048
rl:
  prompts: 64
  group_size: 8
  max_new_tokens: 1024
