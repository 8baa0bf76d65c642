"""Fine-tunes a Hugging Face language model on the lines of a text file, averaging over tokens.

convoy run --replicas 2 -- python train_language_model.py FILE
"""

import argparse
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import convoy.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--save", type=Path, help="a folder for the final model")
arguments = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("convoy").setLevel(logging.INFO)

tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model: Any = AutoModelForCausalLM.from_pretrained(arguments.model)
optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
lines = [line for line in arguments.file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def tokenize(texts: list[str]) -> Any:
    ended = [text + tokenizer.eos_token for text in texts]
    return tokenizer(ended, padding=True, truncation=True, max_length=128, return_tensors="pt")


with convoy.torch.join(model=model, optimizer=optimizer) as job:
    loader = job.loader(lines, batch_size=4, collate_fn=tokenize)
    for step in job.steps(arguments.steps):
        total = 0.0
        for batch in step.batches:
            inputs = loader[batch]
            labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
            loss = model(**inputs, labels=labels).loss
            step.backward(loss, weight=(labels[:, 1:] != -100).sum())
            total += loss.item()
        mean_loss = step.mean(total)
        if step.commit():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if step.is_leader:
                print(f"step {step.index}: loss {mean_loss:.3f}")
                if arguments.save and step.index == arguments.steps - 1:
                    model.save_pretrained(arguments.save)
                    tokenizer.save_pretrained(arguments.save)
