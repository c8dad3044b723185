"""Trains with Accelerate, under whatever its config chooses. Run it again, and it resumes.

accelerate launch with_accelerate.py s3://bucket/run
"""

import torch
import toy
from accelerate import Accelerator
from s3ckpt.frameworks.accelerate import state_of
from s3ckpt.torch import Checkpointer

options, accelerator, model = toy.options(__doc__), Accelerator(), toy.model()
optimizer, loader = (
    torch.optim.AdamW(model.parameters()),
    torch.utils.data.DataLoader(toy.tokens(0, 10_000), 4),
)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

with Checkpointer(options.root, keep=3) as checkpoints:
    start = checkpoints.resume(state_of(accelerator)) or 0
    batches = accelerator.skip_first_batches(loader, start)
    for step, batch in zip(range(start + 1, options.steps + 1), batches, strict=False):
        accelerator.backward(model(batch, labels=batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % options.every == 0:
            checkpoints.save(step, state_of(accelerator))
