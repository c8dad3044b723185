"""Trains with Hugging Face's Trainer, as Accelerate's config says. Run it again, and it resumes.

accelerate launch with_trainer.py s3://bucket/run
"""

import toy
from s3ckpt.transformers import TrainerCheckpoints
from transformers import Trainer, TrainingArguments

options = toy.options(__doc__)
arguments = TrainingArguments("out", max_steps=options.steps, save_steps=options.every, save_total_limit=3)
trainer = Trainer(
    toy.model(), arguments, train_dataset=[{"input_ids": r, "labels": r} for r in toy.tokens(0, 1000)]
)

checkpoints = TrainerCheckpoints(trainer, options.root)
trainer.train(resume_from_checkpoint=checkpoints.fetch())
