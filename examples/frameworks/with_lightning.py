"""Trains under Lightning's model-parallel strategy with FSDP2. Run it again, and it resumes.

python with_lightning.py s3://bucket/run
"""

import lightning
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from s3ckpt.lightning import CheckpointIO
from torch.distributed.fsdp import fully_shard


class Module(lightning.LightningModule):
    def configure_model(self) -> None:
        self.network = fully_shard(toy.model(), mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.network(batch, labels=batch).loss


options = toy.options(__doc__)
io = CheckpointIO(options.root, keep=3)
trainer = lightning.Trainer(
    devices=2,
    strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    plugins=[io],
    callbacks=[ModelCheckpoint(every_n_train_steps=options.every, save_top_k=-1)],
    max_steps=options.steps,
)
trainer.fit(Module(), torch.utils.data.DataLoader(toy.tokens(0, 10_000), 4), ckpt_path=io.latest())
