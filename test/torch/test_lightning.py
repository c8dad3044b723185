"""The CheckpointIO, under the real Lightning."""

import pickle

import lightning
import pytest
import s3ckpt
import torch
from documented import die_after, killed_and_resumed, listed, run_example, steps_in
from lightning.pytorch.callbacks import ModelCheckpoint
from s3ckpt.lightning import CheckpointIO
from training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self, root=None, die_at=None, rate=0.01):
        super().__init__()
        self.save_hyperparameters("rate")
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)
        self.root, self.die_at, self.steps = root, die_at, []

    def training_step(self, _batch):
        self.steps.append(self.global_step + 1)
        if self.steps[-1] == self.die_at:
            die_after(self.root, 400)
        self.log("distance", float(abs(self.steps[-1] - 4)))
        return self.layer(torch.full((4,), self.global_step / 1000)).square().sum()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [300, 600])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def batches():
    return torch.utils.data.DataLoader(range(10_000))


def train_as_documented(root, die_at):
    model = Model(root, die_at)
    run_example("CheckpointIO", root, model=model, data=batches())
    trainer = model.trainer
    return model.steps[0], [dict(model.state_dict()), trainer.optimizers[0].state_dict(), trainer.global_step]


def test_the_example_is_killed_and_resumes(root, tmp_path):
    assert_same(*killed_and_resumed(train_as_documented, root, tmp_path))


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(io, steps, *callbacks, ckpt_path=None):
        plugins = [pickle.loads(pickle.dumps(io))] if io else []
        trainer = lightning.Trainer(
            max_steps=steps, plugins=plugins, callbacks=list(callbacks), enable_progress_bar=False
        )
        trainer.fit(Model(), batches(), ckpt_path=ckpt_path)
        return trainer

    return run


def every(steps, **options):
    return ModelCheckpoint(every_n_train_steps=steps, **({"save_top_k": -1} | options))


def test_two_callbacks_remove_only_their_own_checkpoints(root, fit, cli):
    io = CheckpointIO(root)
    best, recent = every(2, monitor="distance", save_top_k=1), every(2, save_top_k=1, save_last=True)
    trainer = fit(io, 8, best, recent)
    assert sorted(listed(cli, root)) == ["4steps", "8steps", "last.ckpt"]
    assert io.load_checkpoint(best.best_model_path)["global_step"] == 4
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert io.latest() == f"{root}/last.ckpt"
    loaded = io.load_checkpoint(io.latest())
    assert loaded["hyper_parameters"] == {"rate": 0.01}
    assert_same(loaded["state_dict"], trainer.model.state_dict())
    with pytest.raises(s3ckpt.InvalidError, match="filename of its own"):
        trainer.save_checkpoint("elsewhere/weights.ckpt")


def test_a_fresh_run_is_refused_old_steps_and_a_rollback_rewinds(root, fit):
    io = CheckpointIO(root)
    assert io.latest() is None
    fit(io, 8, every(2))
    with pytest.raises(s3ckpt.ExistsError):
        fit(io, 2, every(2))
    with pytest.raises(s3ckpt.ExistsError, match="rewind=True"):
        fit(io, 4, every(2), ckpt_path="step=2.ckpt")
    fit(CheckpointIO(root, rewind=True), 4, every(2), ckpt_path="step=2.ckpt")
    assert io.latest() == f"{root}/step=4.ckpt"


@pytest.mark.parametrize("looked_at", ["step=2.ckpt", "step=6.ckpt", ".lr_find_1.ckpt"])
def test_a_load_alone_lets_no_fresh_run_replace_the_old(root, fit, looked_at):
    io = CheckpointIO(root)
    fit(io, 6, every(2))
    io.save_checkpoint({"global_step": 0, "optimizer_states": []}, ".lr_find_1.ckpt")
    io.load_checkpoint(looked_at)
    with pytest.raises(s3ckpt.ExistsError):
        fit(io, 4, every(4))
    assert io.latest() == f"{root}/step=6.ckpt"


def test_a_step_with_only_weights_is_passed_over_and_replaced(root, fit):
    io = CheckpointIO(root)
    fit(io, 6, every(4), every(3, save_weights_only=True))
    assert io.latest() == f"{root}/step=4.ckpt"
    fit(io, 6, every(6), ckpt_path=io.latest())
    assert io.latest() == f"{root}/step=6.ckpt"


def test_a_run_in_another_folder_does_not_replace_the_best(root, fit):
    io = CheckpointIO(root)
    fit(io, 4, every(2, monitor="distance", filename="best", save_top_k=1))
    with pytest.raises(s3ckpt.ExistsError, match="dirpath"):
        fit(io, 8, every(2, monitor="distance", filename="best", save_top_k=1), ckpt_path=io.latest())
    assert io.load_checkpoint("best.ckpt")["global_step"] == 4


def test_a_link_leads_to_its_checkpoint(root, fit):
    io, linking = CheckpointIO(root), every(2, save_last="link")
    fit(io, 4, linking)
    assert io.load_checkpoint(linking.last_model_path)["global_step"] == 4


def test_a_run_moves_over_from_lightnings_own_file(root, fit):
    plain = every(2)
    fit(None, 2, plain)
    trainer = fit(CheckpointIO(root), 4, every(2), ckpt_path=plain.best_model_path)
    assert trainer.model.steps == [3, 4]
    assert steps_in(root)[-1] == 4


def test_removing_spares_a_pinned_checkpoint_and_takes_an_absent_one(root):
    io = CheckpointIO(root)
    io.save_checkpoint({"global_step": 1}, f"{root}/step=1.ckpt")
    with s3ckpt.Root(root) as opened:
        opened.pin(1)
    io.remove_checkpoint("step=1.ckpt")
    io.remove_checkpoint("step=2.ckpt")
    assert steps_in(root) == [1]
