"""Under torchrun: `resume_frameworks.py ROOT KIND` checks that a resumed run repeats the losses."""

import os
import sys

import torch
import toy

STEPS, RESUMED = 6, 4
ZERO = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}
DATA = toy.tokens(0, 100)


def with_lightning(kind, root, step):
    import lightning
    from lightning.pytorch import strategies
    from lightning.pytorch.callbacks import ModelCheckpoint
    from s3ckpt.lightning import CheckpointIO

    world, losses = int(os.environ["WORLD_SIZE"]), []

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.network = toy.model()
            if kind == "parallel":
                torch.distributed.fsdp.fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def training_step(self, _batch):
            batch = toy.tokens(self.global_step * world + self.global_rank).to(self.device)
            loss = self.network(batch, labels=batch).loss
            losses.append(loss.item())
            return loss

    strategy = {
        "parallel": lambda: strategies.ModelParallelStrategy(world, 1),
        "fsdp": strategies.FSDPStrategy,
        "deepspeed": lambda: strategies.DeepSpeedStrategy(config=dict(ZERO)),
    }[kind]()
    saver = ModelCheckpoint(every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)
    parts = {"plugins": [CheckpointIO(root, rewind=True)], "callbacks": [saver], "logger": False}
    trainer = lightning.Trainer(devices=world, strategy=strategy, max_steps=STEPS, **parts)
    trainer.fit(Module(), range(100), ckpt_path=step and f"step={step}.ckpt")
    return losses


def with_trainer(kind, root, step):
    from s3ckpt.transformers import TrainerCheckpoints
    from transformers import Trainer, TrainingArguments

    sharding = {"fsdp": True, "fsdp_config": {"version": 2}}
    if kind == "deepspeed":
        sharding = {"deepspeed": ZERO | {"gradient_clipping": "auto"}}
    steps = {"max_steps": STEPS, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 4}
    arguments = TrainingArguments("out", use_cpu=not torch.cuda.is_available(), **steps, **sharding)
    trainer = Trainer(toy.model(), arguments, train_dataset=[{"input_ids": r, "labels": r} for r in DATA])
    checkpoints = TrainerCheckpoints(trainer, root)
    trainer.train(resume_from_checkpoint=step and checkpoints.fetch(step, rewind=True))
    return [each["loss"] for each in trainer.state.log_history if "loss" in each][step:]


def main(root, name):
    framework, kind = name.split("-")
    run = {"lightning": with_lightning, "trainer": with_trainer}[framework]
    unbroken, resumed = run(kind, root, None), run(kind, root, RESUMED)
    assert len(unbroken) == STEPS
    # GPU kernels need not add in one order.
    torch.testing.assert_close(resumed, unbroken[RESUMED:], rtol=1e-5, atol=0)
    print(f"{name}: resumed to the same losses")


if __name__ == "__main__":
    main(*sys.argv[1:])
