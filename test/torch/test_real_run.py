"""distilgpt2 under FSDP2, with 8-bit AdamW, an EMA and a data loader, is killed in the middle of a save.

Run it with `-s` to see the losses, sizes and times.
"""

import json
import os
import signal
import time
import zlib
from pathlib import Path

import pytest
import s3_server
import s3ckpt
import torch
import torch.distributed as dist
from fault_proxy import FaultProxy, stall
from launching import launch
from outside import CHECKOUT
from s3ckpt.torch import Checkpointer, PerRank
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DistributedSampler

#: An epoch has 3 steps, so the run resumes in the middle of the first, and goes on into the second.
SAMPLES, TOKENS, BATCH = 12, 16, 2
SURVIVING, DOOMED, LAST = 2, 3, 5


def new_state(folder, seed):
    from tokenizers import Tokenizer
    from torch.distributed.fsdp import fully_shard
    from torchao.optim import AdamW8bit
    from torchdata.stateful_dataloader import StatefulDataLoader
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(folder).train()
    assert model.transformer.drop.p > 0
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval()
    mesh = init_device_mesh("cpu", (2,))
    for network in (model, ema.module):
        for unit in (*network.transformer.h, network):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    optimizer = AdamW8bit(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, LAST)

    text = " ".join((CHECKOUT / "LICENSE").read_text().split())
    tokens = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    dataset = torch.tensor(tokens[: SAMPLES * TOKENS]).view(SAMPLES, TOKENS)
    loader = StatefulDataLoader(
        dataset,
        BATCH,
        sampler=DistributedSampler(dataset),
        num_workers=1,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    torch.manual_seed(seed + dist.get_rank())
    state = {"model": model, "ema": ema, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0}
    return state | {"loader": PerRank(loader), "random": PerRank(torch.default_generator)}


def train(state, step):
    """Yields the number and the loss of each step after `step`, up to the last."""
    loader = state["loader"].value
    while True:
        loader.sampler.set_epoch(state["epoch"])
        for batch in loader:
            loss = state["model"](batch, labels=batch).loss
            loss.backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            state["scheduler"].step()
            state["ema"].update_parameters(state["model"])
            step += 1
            yield step, loss.item()
            if step == LAST:
                return
        state["epoch"] += 1


def checksums(state):
    """Covers this rank's weights, averaged weights and optimizer state, quantized or not."""

    def checksum(tensor):
        if hasattr(tensor, "__tensor_flatten__"):
            parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            return type(tensor).__name__, [checksum(part) for part in parts if torch.is_tensor(part)]
        return zlib.crc32(tensor.detach().contiguous().numpy())

    tensors = {(key, name): t for key in ("model", "ema") for name, t in state[key].state_dict().items()}
    for name, parameter in state["model"].named_parameters():
        tensors |= {(key, name): tensor for key, tensor in state["optimizer"].state[parameter].items()}
    return {name: checksum(tensor) for name, tensor in tensors.items()}


def run_unbroken(_rank, folder):
    state = new_state(folder, seed=0)
    return dict(train(state, 0)), checksums(state)


def run_until_killed(rank, folder, root, notes):
    state, losses = new_state(folder, seed=0), {}
    with Checkpointer(root, memory_budget=1 << 30) as checkpoints:
        for step, losses[step] in train(state, 0):
            if step in (SURVIVING, DOOMED):
                checkpoints.wait()
                save = checkpoints.save(step, state)
            if step == DOOMED:
                while not (notes / "stalled").exists():
                    assert not save.done()
                    time.sleep(0.05)
                assert not save.done()
                (notes / str(rank)).write_text(json.dumps(list(losses.items())))
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)


def run_resumed(_rank, folder, root):
    state, losses, figures = new_state(folder, seed=100), {}, {}
    with Checkpointer(root) as checkpoints:
        began = time.monotonic()
        start = checkpoints.resume(state)
        figures["seconds to resume"] = time.monotonic() - began
        for step, losses[step] in train(state, start):
            if step == DOOMED:
                began = time.monotonic()
                save = checkpoints.save(step, state)
                figures["seconds in save()"] = time.monotonic() - began
        figures["save"] = str(save.wait())
    return losses, checksums(state), figures


def states_in(root):
    with s3ckpt.Root(root) as opened:
        return {(item.step, item.state) for item in opened.list()}


@pytest.mark.full
def test_a_run_killed_in_a_save_resumes_to_the_losses_of_an_unbroken_one(root, minio, tmp_path, monkeypatch):
    folder = s3_server.setup("distilgpt2")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    unbroken = launch(2, run_unbroken, folder)

    with FaultProxy(minio.endpoint) as proxy, monkeypatch.context() as patch:

        def stall_and_tell(request):
            Path(tmp_path, "stalled").touch()
            stall(request)

        # MinIO gets the first four parts of the second save, and no other.
        proxy.on("UploadPart", stall_and_tell, key=f"/{DOOMED}steps/", skip=4, times=None)
        patch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with pytest.raises(AssertionError, match=r"^exit codes \[(-9, -9|-9, None|None, -9)\]"):
            launch(2, run_until_killed, folder, root, tmp_path)
        parts = [request.status for request in proxy.seen("UploadPart") if f"/{DOOMED}steps/" in request.key]
    assert 0 < parts.count(200) < len(parts)
    assert {step for step, found in states_in(root) if found == "committed"} == {SURVIVING}

    resumed = launch(2, run_resumed, folder, root)
    assert {(SURVIVING, "committed"), (DOOMED, "committed")} <= states_in(root)
    for rank, ((expected, final), (losses, reached, figures)) in enumerate(
        zip(unbroken, resumed, strict=True)
    ):
        print(f"rank {rank}: unbroken {expected}, resumed {losses}, {figures}")
        killed = dict(json.loads((tmp_path / str(rank)).read_text()))
        assert killed == {step: expected[step] for step in range(1, DOOMED + 1)}
        assert losses == {step: expected[step] for step in range(SURVIVING + 1, LAST + 1)}
        assert reached == final
        assert "OptimState8bit" in str(reached["exp_avg", "transformer.wte.weight"])
