"""Lightning lets only its model-parallel strategy run on the CPU. The other two have that check lifted."""

import os
import tempfile
from pathlib import Path

import deepspeed
import lightning
import pytest
import s3ckpt
import torch
import torch.distributed as dist
from courses import (
    EVERY,
    LAST,
    assert_equal,
    fully_sharded,
    llama,
    steps_in,
    tokens,
    whole_state,
    without_masters,
    writers_of,
    zero_config,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from s3ckpt.lightning import CheckpointIO
from s3ckpt.torch import convert_dcp
from torch.distributed.fsdp import FullyShardedDataParallel


class Launched(LightningEnvironment):
    creates_processes_externally = True


class DeepSpeedOnCpu(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()
        deepspeed.init_distributed("gloo")


class FsdpOnCpu(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def strategy_of(kind):
    if kind == "fsdp":
        _AcceleratorConnector._check_strategy_and_fallback = lambda _: None
        return FsdpOnCpu()
    if kind == "deepspeed":
        return DeepSpeedOnCpu(config=zero_config(3) | {"zero_allow_untested_optimizer": True})
    return ModelParallelStrategy(data_parallel_size=dist.get_world_size(), tensor_parallel_size=1)


class Tuned(lightning.LightningModule):
    def __init__(self, seed, watch=None):
        super().__init__()
        self.network, self.watch, self.total = llama(seed), watch, 0

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy) and not hasattr(self.network, "unshard"):
            fully_sharded(self.network)

    def training_step(self, _batch):
        batch = tokens(10 * self.global_step + self.global_rank)
        loss = self.network(batch, labels=batch).loss
        self.total += self.global_step
        if self.watch:
            self.watch(self.global_step + 1, loss.item())
        return loss

    def validation_step(self, _batch):
        self.log("loss", self.network(tokens(0), labels=tokens(0)).loss, batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}
        ]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["total"] = self.total

    def on_load_checkpoint(self, checkpoint):
        self.total = checkpoint["total"]

    def on_fit_start(self):
        self.final = None

    def teardown(self, stage):
        if stage == "fit":
            self.final = state_of(self.trainer)


def state_of(trainer):
    state = without_masters(whole_state(trainer.strategy.model, trainer.optimizers[0]))
    rest = (
        trainer.global_step,
        trainer.lightning_module.total,
        trainer.lr_scheduler_configs[0].scheduler.get_last_lr(),
    )
    return {key: value for key, value in state.items() if "lm_head" not in key[0]} | {("rest", "rest"): rest}


def new_trainer(kind, plugins, steps=LAST, keep=-1):
    saver = ModelCheckpoint("notes", every_n_train_steps=EVERY, save_top_k=keep)
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "limit_val_batches": 1,
    }
    where = {"accelerator": "cpu", "devices": dist.get_world_size(), "strategy": strategy_of(kind)}
    return lightning.Trainer(
        max_steps=steps, plugins=[*plugins, Launched()], callbacks=[saver], **where, **quiet
    )


def run(root, watch, kind):
    io = CheckpointIO(root)
    model = Tuned(len(steps_in(root)), watch)
    new_trainer(kind, [io]).fit(model, range(100), ckpt_path=io.latest())
    assert all(path.stat().st_size < 200 for path in Path().rglob("*") if path.is_file())
    return model.final


@pytest.mark.parametrize(
    ("kind", "other"), [("parallel", "deepspeed"), ("fsdp", "parallel"), ("deepspeed", "deepspeed")]
)
def test_a_sharded_strategy_resumes_exactly_and_on_another_world_size(course, kind, other):
    final = course.killed_and_resumed(2, run, kind)
    assert writers_of(course.root, *(f"model/{name}" for name, kind in final if kind == "weight")) == {0, 1}
    course.resized(3, final, run, other)


def only_the_last(root):
    io = CheckpointIO(root)
    model, trainer = Tuned(0), new_trainer("parallel", [io], keep=1)
    trainer.fit(model, range(100))
    dist.barrier()
    assert steps_in(root) == [LAST]
    trainer.save_checkpoint("notes/weights.ckpt", weights_only=True)
    assert io.latest().endswith(f"step={LAST}.ckpt")
    expected = trainer.validate(model, range(1), verbose=False)
    assert (
        new_trainer("parallel", [io]).validate(Tuned(1), range(1), ckpt_path="weights.ckpt", verbose=False)
        == expected
    )
    plain = Tuned(2)
    plain.load_state_dict(CheckpointIO(root).load_checkpoint("weights.ckpt")["state_dict"])
    assert all(torch.equal(value, model.final[name, "weight"]) for name, value in plain.named_parameters())
    os.chdir(tempfile.mkdtemp(dir="."))
    with pytest.raises(s3ckpt.ExistsError, match="Resume with ckpt_path"):
        new_trainer("parallel", [CheckpointIO(root)], keep=1).fit(Tuned(0), range(100))


def test_lightning_removes_what_it_no_longer_wants_and_weights_load_anywhere(course):
    course.on(2, only_the_last, course.root)


def from_its_own_files(root, folder):
    """Without the plug-in, the strategy works as it always did."""
    os.chdir(folder)
    unbroken = Tuned(0)
    new_trainer("parallel", []).fit(unbroken, range(100))
    own = f"notes/epoch=0-step={EVERY}.ckpt"
    if dist.get_rank() == 0:
        Path(own, "notes.txt").write_text("kept")
        convert_dcp(own, root, EVERY)
        with s3ckpt.Root(root) as opened, opened.open() as checkpoint:
            assert checkpoint.find("notes.txt").kind == "file"
    dist.barrier()
    for io, path in ((CheckpointIO(root), None), (CheckpointIO(f"{root}-other"), own)):
        steps = []
        resumed = Tuned(1, lambda step, _, steps=steps: steps.append(step))
        new_trainer("parallel", [io]).fit(resumed, range(100), ckpt_path=path or io.latest())
        assert steps == list(range(EVERY + 1, LAST + 1))
        assert_equal(resumed.final, unbroken.final)


def test_a_run_moves_over_from_lightnings_own_folder_or_its_conversion(course, tmp_path):
    course.on(2, from_its_own_files, course.root, tmp_path)


class Averaging(Tuned):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {"other": torch.ones(1)}


def refusals(root):
    model = Tuned(0)
    with pytest.raises(s3ckpt.InvalidError, match="would ignore AsyncCheckpointIO"):
        new_trainer("parallel", [AsyncCheckpointIO(CheckpointIO(root))]).fit(model, range(100))
    assert model.global_step == 0
    with pytest.raises(s3ckpt.UnsupportedError, match="a hook has changed the checkpoint's state_dict"):
        new_trainer("parallel", [CheckpointIO(root)]).fit(Averaging(0), range(100))
    with pytest.raises(s3ckpt.InvalidError, match="Fabric's DeepSpeedStrategy would ignore"):
        lightning.Fabric(accelerator="cpu", strategy="deepspeed", plugins=[CheckpointIO(root)]).launch()


def test_what_would_not_be_stored_is_an_error(course):
    course.on(1, refusals, course.root)
