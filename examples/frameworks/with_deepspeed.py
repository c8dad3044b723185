"""Trains under ZeRO-3. Run it again, on any number of ranks, and it resumes.

torchrun --nproc-per-node 2 with_deepspeed.py s3://bucket/run
"""

import deepspeed
import torch
import toy
from s3ckpt.torch import Checkpointer

options, model = toy.options(__doc__), toy.model()
zero = {"stage": 3, "reduce_bucket_size": 100_000}
config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

with Checkpointer(options.root, keep=3) as checkpoints:
    start = checkpoints.resume({"model": engine}) or 0
    for step in range(start + 1, options.steps + 1):
        batch = toy.tokens(step * engine.world_size + engine.global_rank).to(engine.device)
        engine.backward(engine(batch, labels=batch).loss)
        engine.step()
        if step % options.every == 0:
            checkpoints.save(step, {"model": engine})
