"""The receipts in TRL at its fastest and smallest: bfloat16 weights, a frozen tower and no recomputation."""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser()
for name in "model", "data", "out":
    parser.add_argument(f"--{name}", required=True)
for name in "epochs", "side", "batch-size":
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--lora.rank", dest="rank", type=int, required=True)
arguments = parser.parse_args()

data = Path(arguments.data)
rows = [
    {
        "image": str(data.parent / row["image"]),
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "completion": [{"role": "assistant", "content": row["completion"]}],
    }
    for row in map(json.loads, data.read_text().splitlines())
]
trainer = SFTTrainer(
    AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.bfloat16),
    args=SFTConfig(
        arguments.out,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=arguments.batch_size,
        max_length=None,
        bf16=True,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to="none",
    ),
    train_dataset=Dataset.from_list(rows).cast_column("image", Image()),
    processing_class=AutoProcessor.from_pretrained(arguments.model, size={"longest_edge": arguments.side}),
    peft_config=LoraConfig(r=arguments.rank, target_modules=r".*text_model.*_proj"),
)
trainer.train()
trainer.save_model(f"{arguments.out}/model")
