"""transformers' model in a bare PyTorch loop, with fused AdamW and clipping, and PEFT's LoRA if asked."""

import torch
from protocol import arguments, rows, step_ended
from transformers import AutoConfig, AutoModelForCausalLM

if arguments.init:
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(arguments.model), dtype=torch.float32)
else:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
model.train()
if arguments.rank:
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=arguments.rank, lora_alpha=2 * arguments.rank, target_modules="all-linear")
    model = get_peft_model(model, lora)
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=2e-5, fused=True)
for ids in torch.tensor([row["input_ids"] for row in rows]).split(arguments.batch_size):
    with torch.autocast("cpu", torch.bfloat16, enabled=arguments.dtype == "bfloat16"):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    step_ended(ids.numel())
