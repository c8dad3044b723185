"""The callback under Hugging Face's real Trainer, and the folder functions."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import s3ckpt
import torch
from documented import die_after, killed_and_resumed, run_example, steps_in
from launching import launch
from s3ckpt.transformers import CheckpointCallback
from training import assert_same
from transformers import Trainer, TrainerCallback, TrainingArguments

DATA = [{"x": torch.full((4,), index / 100)} for index in range(128)]


class Model(torch.nn.Module):
    def __init__(self, root=None, die_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)
        self.root, self.die_at, self.calls = root, die_at, 0

    def forward(self, x, return_loss=True):
        self.calls += 1
        if self.calls == self.die_at:
            die_after(self.root, 400)
        return {"loss": self.layer(torch.nn.functional.dropout(x)).square().mean()}


def arguments(output_dir="output", **others):
    return TrainingArguments(str(output_dir), use_cpu=True, report_to=[], disable_tqdm=True, **others)


def train_as_documented(root, die_at):
    model, args = Model(root, die_at), arguments(max_steps=1000, save_steps=100, save_total_limit=1)
    trainer = run_example("CheckpointCallback", root, model=model, args=args, data=DATA)["trainer"]
    state = [dict(model.state_dict()), trainer.optimizer.state_dict(), trainer.state.global_step]
    return 1001 - model.calls, state


def test_the_example_is_killed_and_resumes(root, tmp_path):
    assert_same(*killed_and_resumed(train_as_documented, root, tmp_path))


class Deleting(TrainerCallback):
    def on_save(self, args, state, control, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        shutil.rmtree(folder)


def test_the_folder_may_go_while_it_is_uploaded(root, tmp_path):
    deleting = Deleting()
    uploads = CheckpointCallback(root, s3=s3ckpt.S3Options(max_bytes_per_second=20_000))
    args = arguments(tmp_path / "output", max_steps=1)
    Trainer(Model(), args, train_dataset=DATA, callbacks=[uploads, deleting]).train()
    (tmp_path / "output/checkpoint-1").mkdir()
    (tmp_path / "output/checkpoint-1/cut-short").touch()
    assert {file.name: file.read_bytes() for file in Path(uploads.fetch(args)).iterdir()} == deleting.files


def test_a_failed_upload_fails_the_training(root, tmp_path):
    uploads = CheckpointCallback(root.replace("s3://", "s3://absent-"))
    trainer = Trainer(Model(), arguments(tmp_path, max_steps=1), train_dataset=DATA, callbacks=[uploads])
    with pytest.raises(s3ckpt.Error, match="absent-"):
        trainer.train()


def test_the_best_checkpoint_is_kept_and_fetched(root, tmp_path):
    # The loss falls, so by this measure the first checkpoint is the best.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    best |= {"eval_strategy": "steps", "eval_steps": 20, "save_steps": 20, "learning_rate": 0.01}
    uploads = CheckpointCallback(root, keep=1)
    args = arguments(tmp_path / "first", max_steps=60, **best)
    Trainer(Model(), args, train_dataset=DATA, eval_dataset=DATA, callbacks=[uploads]).train()
    assert steps_in(root) == [20, 60]
    uploads.fetch(arguments(tmp_path / "second", **best))
    assert sorted(os.listdir(tmp_path / "second")) == ["checkpoint-20", "checkpoint-60"]


def test_the_best_checkpoint_is_kept_even_if_it_is_not_to_be_loaded(root, tmp_path):
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "learning_rate": 0.01}
    args = arguments(tmp_path, max_steps=40, eval_strategy="steps", eval_steps=20, save_steps=20, **best)
    uploads = CheckpointCallback(root, keep=1)
    Trainer(Model(), args, train_dataset=DATA, eval_dataset=DATA, callbacks=[uploads]).train()
    assert steps_in(root) == [20, 40]


def test_the_best_saved_is_fetched_when_a_better_one_was_only_evaluated(root, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}
    best |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2}

    class Scoring(Trainer):
        def evaluate(self, **_):
            return {"eval_score": {1: 5, 2: 1, 3: 0, 4: 9}[self.state.global_step]}

    uploads = CheckpointCallback(root, keep=1)
    args = arguments(tmp_path / "first", max_steps=4, **best)
    Scoring(Model(), args, train_dataset=DATA, eval_dataset=DATA, callbacks=[uploads]).train()
    uploads.fetch(arguments(tmp_path / "second", **best))
    assert sorted(os.listdir(tmp_path / "second")) == ["checkpoint-2", "checkpoint-4"]


def train_until_signalled(_rank, root, folder):
    args = arguments(folder, max_steps=10**6, save_steps=10**6, enable_jit_checkpoint=True)
    model = Model()
    model.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM) if model.calls == 3 else None)
    Trainer(model, args, train_dataset=DATA, callbacks=[CheckpointCallback(root)]).train()


def test_what_is_saved_on_sigterm_is_uploaded(root, tmp_path):
    launch(1, train_until_signalled, root, tmp_path / "output", backend=None)
    (saved,) = (tmp_path / "output").glob("checkpoint-*")
    assert [f"checkpoint-{step}" for step in steps_in(root)] == [saved.name]


def train_on_nodes(rank, root, folders, steps):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    # On CPUs the Trainer asks for the device "cpu:0", which torch.load does not know.
    torch.serialization.register_package(99, lambda _: None, lambda storage, _: storage)
    args = arguments(folders[rank], max_steps=steps, save_steps=2, ddp_backend="gloo")
    uploads = CheckpointCallback(root, timeout=1)
    model = Model()
    trainer = Trainer(model, args, train_dataset=DATA, callbacks=[uploads])
    try:
        trainer.train(resume_from_checkpoint=uploads.fetch(args))
    except s3ckpt.InvalidError as refusal:
        return str(refusal)
    return model.calls


def test_two_nodes_need_a_shared_disk(root, tmp_path):
    for refusal in launch(2, train_on_nodes, root, [tmp_path / "a", tmp_path / "b"], 2):
        assert "a disk that all nodes share" in refusal
    assert steps_in(root) == []
    assert launch(2, train_on_nodes, root, [tmp_path / "first"] * 2, 2) == [2, 2]
    assert launch(2, train_on_nodes, root, [tmp_path / "second"] * 2, 5) == [3, 3]
    s3ckpt.restore_folder(root, tmp_path / "back", 5)
    assert {"rng_state_0.pth", "rng_state_1.pth"} <= set(os.listdir(tmp_path / "back"))


def test_the_folder_example(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("output/checkpoint-500/sub").mkdir(parents=True)
    Path("output/checkpoint-500/sub/file").write_bytes(b"\0data")
    assert run_example("save_folder", root)["latest"].step == 500
    assert Path("restored/sub/file").read_bytes() == b"\0data"
    Path("restored/sub/file").write_bytes(b"changed")
    with pytest.raises(s3ckpt.ExistsError):
        s3ckpt.restore_folder(root, "restored")


def test_the_folder_functions_import_no_torch(root, tmp_path):
    script = (
        "import s3ckpt, sys; s3ckpt.save_folder(*sys.argv[1:], 'name'); assert 'torch' not in sys.modules"
    )
    (tmp_path / "file").write_text("data")
    subprocess.run([sys.executable, "-c", script, tmp_path, root], check=True)
