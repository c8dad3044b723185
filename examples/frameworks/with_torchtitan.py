"""A recipe for torchtitan that keeps its checkpoints in a bucket. Run it again, and it resumes.

Copy it into a checkout of torchtitan, which has the tokenizer and the data of this model, and run there:
export CHECKPOINTS=s3://bucket/run
torchrun --nproc-per-node 2 -m torchtitan.train --module with_torchtitan --config llama
"""

import os

from s3ckpt.frameworks.torchtitan import CheckpointManager
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def llama() -> Trainer.Config:
    config = llama3_debugmodel()
    config.checkpointer = CheckpointManager.Config(
        folder=os.environ["CHECKPOINTS"], interval=5, keep_latest_k=3, last_save_model_only=False
    )
    return config
