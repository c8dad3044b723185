"""Incremental saves of models that really train."""

import torch
from launching import launch
from s3ckpt.torch import Checkpointer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from training import assert_same, local_view


def frozen_with_a_head(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)), torch.nn.Linear(512, 64))
    model[:-1].requires_grad_(False)
    return {"model": model, "optimizer": torch.optim.AdamW(model[-1].parameters())}


def train(state):
    state["model"](torch.randn(4, 512)).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def test_a_save_costs_the_trainable_state_also_after_a_resume(tmp_path):
    for launch_number, steps in enumerate([(1, 2, 3), (4, 5)]):
        state = frozen_with_a_head(launch_number)
        trainable = 3 * sum(each.nbytes for each in state["model"][-1].parameters())
        with Checkpointer(tmp_path, incremental=True, keep=1) as checkpoints:
            checkpoints.resume(state)
            for step in steps:
                train(state)
                checkpoints.save(step, state).wait()
                stored = sum(
                    path.stat().st_size for path in tmp_path.glob(f"{step}steps/**/*") if path.is_file()
                )
                assert step == 1 or stored <= 1.05 * trainable
    assert sorted(path.name for path in tmp_path.glob("*steps")) == ["1steps", "5steps"]
    fresh = frozen_with_a_head(9)
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(fresh)
    assert_same(local_view(fresh), local_view(state))


def published(step):
    """These are bf16 weights, of whose fp32 masters a few have crossed to the next value at each step."""
    generator = torch.Generator().manual_seed(0)
    masters = 0.02 * torch.randn(1200, 2048, generator=generator)
    for _ in range(step):
        masters += 1e-7 * torch.randn(masters.shape, generator=generator)
    return masters.bfloat16()


def publish_and_reshard(rank, root):
    mesh = init_device_mesh("cpu", (2,))
    with Checkpointer(root, incremental=True) as checkpoints:
        sizes = []
        for step in range(3):
            state = {"rows": distribute_tensor(published(step), mesh, [Shard(0)]), "copies": -published(step)}
            sizes.append(checkpoints.save(step, state).wait().stored_bytes)
        assert 0 < max(sizes[1:]) < sizes[0] / 50
        for placement in (Shard(1), Replicate()):
            empty = torch.zeros_like(published(0))
            state = {"rows": distribute_tensor(empty.clone(), mesh, [placement]), "copies": empty}
            checkpoints.restore(state)
            assert torch.equal(state["rows"].full_tensor(), published(2))
            assert torch.equal(state["copies"], -published(2))


def test_ranks_store_differences_and_share_them_in_a_restore(root):
    launch(2, publish_and_reshard, root)
