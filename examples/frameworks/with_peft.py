"""Trains a LoRA adapter, stores it without its base, and loads its export. Run it again, and it resumes.

python with_peft.py s3://bucket/run
"""

import torch
import toy
from peft import LoraConfig, PeftModel, get_peft_model
from s3ckpt.frameworks.peft import adapter_of
from s3ckpt.torch import Checkpointer

options = toy.options(__doc__)
model = get_peft_model(toy.model(), LoraConfig(target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": adapter_of(model), "optimizer": optimizer}

with Checkpointer(options.root, keep=3) as checkpoints:
    for step in range((checkpoints.resume(state) or 0) + 1, options.steps + 1):
        batch = toy.tokens(step)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % options.every == 0:
            checkpoints.save(step, state)
    checkpoints.export("adapter", overwrite=True)

PeftModel.from_pretrained(toy.model(), "adapter").print_trainable_parameters()
