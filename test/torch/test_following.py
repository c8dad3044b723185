"""Followers against trainers, on MinIO."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import s3ckpt
import torch
import torch.distributed as dist
from fault_proxy import FaultProxy, error
from launching import launch
from outside import blocks
from s3ckpt.torch import Checkpointer
from training import HAS_CPU_FSDP, assert_same, full_view, logged_warnings, new_state, train


def nudge(tensor):
    tensor.data.view(-1).view(torch.int16)[::100] += 1


@pytest.fixture
def trainer(root):
    with Checkpointer(root, incremental=True, keep=1) as opened:
        yield opened


def test_a_whole_training_state_follows_exactly(trainer, checkpoints):
    ours, theirs = new_state(seed=1), new_state()
    follower = checkpoints.follow(ours, timeout=0)
    assert list(follower) == []
    for step in (1, 2, 3):
        train(theirs, 1)
        trainer.save(step, theirs).wait()
        assert list(follower) == [step]
        assert_same(full_view(ours), full_view(theirs))
        assert follower.restored.step == follower.info.step == step


def test_a_server_fetches_on_a_thread_and_applies_without_the_store(root, trainer, minio, monkeypatch):
    theirs, ours = torch.nn.Linear(1024, 1024).bfloat16(), torch.nn.Linear(1024, 1024)
    with FaultProxy(minio.endpoint) as proxy, ThreadPoolExecutor(1) as pool:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with Checkpointer(root) as checkpoints:
            follower = checkpoints.follow({"model": ours}, cast=True, poll=0.01)
            for step in (1, 2):
                before = ours.weight.clone()
                fetching = pool.submit(follower.fetch)
                nudge(theirs.weight)
                trainer.save(step, {"model": theirs})
                assert fetching.result(60) == step
                assert torch.equal(ours.weight, before)
                requests = proxy.count("GetObject") + proxy.count("ListObjectsV2")
                follower.apply()
                assert torch.equal(ours.weight, theirs.weight.float())
                assert proxy.count("GetObject") + proxy.count("ListObjectsV2") == requests
            assert 0 < follower.report.stored_bytes < theirs.weight.nbytes / 50
            waiting = pool.submit(follower.fetch)
            follower.close()
            assert waiting.result(60) is None
            with pytest.raises(s3ckpt.InvalidError, match="fetch one first"):
                follower.apply()


def test_changed_tensors_bring_a_hugging_face_model_up_to_date(trainer, checkpoints):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    theirs, engine = (transformers.LlamaForCausalLM(config).bfloat16() for _ in range(2))
    follower = checkpoints.follow()

    def publish(step, *names):
        for name in names:
            nudge(theirs.get_parameter(name))
        trainer.save(step, {"model": theirs, "other": torch.rand(3)}).wait()
        assert follower.fetch(0) == step

    def load():
        weights = dict(follower.changed())
        assert not engine.load_state_dict(weights, strict=False).unexpected_keys
        assert_same(engine.state_dict(), theirs.state_dict())
        return set(weights)

    publish(1)
    assert load() == set(theirs.state_dict())
    publish(2, "model.layers.1.mlp.up_proj.weight")
    publish(3, "lm_head.weight")
    assert load() == {"model.layers.1.mlp.up_proj.weight", "lm_head.weight"}
    publish(4)
    assert load() == set()
    publish(5, "model.norm.weight", "lm_head.weight")
    next(follower.changed())  # The engine fails on the first tensor, and tries again.
    assert load() == {"model.norm.weight", "lm_head.weight"}


def test_it_outlasts_an_outage_but_does_not_call_one_silence(root, trainer, minio, monkeypatch):
    state = {"x": torch.zeros(3)}
    with FaultProxy(minio.endpoint) as proxy, logged_warnings() as warnings:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with Checkpointer(root, s3=s3ckpt.S3Options(retry_seconds=0.1)) as checkpoints:
            follower = checkpoints.follow(state, poll=0.01)
            assert follower.fetch(0) is None
            trainer.save(1, {"x": torch.ones(3)}).wait()
            for operation in ("GetObject", "*"):
                proxy.on(operation, error(503), times=None)
                with pytest.raises(s3ckpt.StoreError, match="503"):
                    follower.fetch(0.05)
            threading.Timer(0.5, proxy.clear).start()
            assert next(iter(follower)) == 1
    assert state["x"].tolist() == [1, 1, 1]
    assert len(warnings) == 1


def test_what_cannot_work_is_refused(root, trainer, checkpoints):
    trainer.save(1, {"x": torch.ones(3)}).wait()
    with pytest.raises(s3ckpt.MismatchError, match=r"x has the shape \(4,\)"):
        checkpoints.follow({"x": torch.ones(4)}).fetch()
    with pytest.raises(s3ckpt.MismatchError, match='starts with "model/"'):
        checkpoints.follow().fetch()
    with pytest.raises(s3ckpt.InvalidError, match="poll"):
        checkpoints.follow(poll=0)
    with pytest.raises(s3ckpt.InvalidError, match="needs a key"):
        checkpoints.follow({}).changed()
    with Checkpointer("s3://no-such-bucket/run") as wrong, pytest.raises(s3ckpt.StoreError, match="bucket"):
        wrong.follow().fetch()


def train_or_follow(rank, root):
    """One rank trains a whole model, and then both follow it with tensor parallelism."""
    ours, theirs = {"model": new_state("fsdp2+tp", seed=1)["model"]}, new_state()
    with (
        Checkpointer(root, distributed=False, incremental=True) as trainer,
        Checkpointer(root) as checkpoints,
    ):
        # Ranks whose clocks disagree must still leave the loop together.
        follower = checkpoints.follow(ours, timeout=0.05 + rank, poll=0.01)
        for step in (1, 2):
            train(theirs, 1)
            if rank == 1:
                trainer.save(step, theirs).wait()
            dist.barrier()
            assert list(follower) == [step]
            for name, tensor in ours["model"].state_dict().items():
                whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
                assert torch.equal(whole, trainer.read(step, f"model/{name}")[f"model/{name}"])


@pytest.mark.skipif(not HAS_CPU_FSDP, reason="this PyTorch runs FSDP only on a GPU")
def test_ranks_follow_together_on_another_sharding(root):
    launch(2, train_or_follow, root)


def test_the_readme_example(root, trainer):
    theirs, model, seen = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), []

    def evaluate(step):
        seen.append(step)
        assert torch.equal(model.weight, theirs.weight)
        if step == 2:
            raise KeyboardInterrupt
        nudge(theirs.weight)
        exec(saving, names | {"model": theirs, "step": 2})

    (source,) = (block for block in blocks("README.md", "python") if "follow" in block)
    assert len(source.splitlines()) == 5
    opening, saving, _, following = source.replace("s3://bucket/run", root).split("\n", 3)
    names = {"Checkpointer": Checkpointer, "evaluate": evaluate}
    exec(opening, names)
    exec(saving, names | {"model": theirs, "step": 1})
    with pytest.raises(KeyboardInterrupt):
        exec(following, names | {"model": model})
    names["trainer"].close()
    assert seen == [1, 2]


def test_the_example_runs_a_trainer_and_a_follower(root):
    script = Path(__file__).resolve().parents[2] / "examples/torch_follow.py"
    output = subprocess.check_output([sys.executable, script, root, "--steps=8"], text=True, timeout=280)
    trained = dict(re.findall(r"trainer: step (\d+), loss (\S+)", output))
    followed = re.findall(r"follower: step (\d+), loss (\S+), fetched (\d+) of (\d+)", output)
    assert followed[-1][0] == "8"
    assert all(trained[step] == loss for step, loss, _, _ in followed)
    assert len(followed) > 1
    assert all(int(fetched) < int(size) / 20 for _, _, fetched, size in followed[1:])
