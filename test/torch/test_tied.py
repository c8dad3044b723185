"""Tied weights are stored once, and every name still restores and exports."""

import s3ckpt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launching import launch
from s3ckpt.torch import Checkpointer, Shard, StorageWriter
from safetensors.torch import load_file

WEIGHT = torch.rand(300, 100, generator=torch.Generator().manual_seed(0))


def network(tied):
    layers = torch.nn.ModuleDict(
        {"embedding": torch.nn.Embedding(300, 100), "head": torch.nn.Linear(100, 300, False)}
    )
    if tied:
        layers.head.weight = layers.embedding.weight
    return layers


def filled(tied):
    layers = network(tied)
    layers.load_state_dict({"embedding.weight": WEIGHT, "head.weight": WEIGHT})
    return layers


def copies_in(root):
    with s3ckpt.Root(root) as opened:
        return [round(item.stored_bytes / WEIGHT.nbytes) for item in opened.list()]


def save_in_every_way(rank, root):
    rows = WEIGHT[150 * rank :][:150]
    states = [
        filled(True),
        {name: Shard(rows, (300, 100), (150 * rank, 0)) for name in ("embedding.weight", "head.weight")},
        filled(rank == 0),
        filled(False),
    ]
    with Checkpointer(root, compression="off") as checkpoints:
        for step, state in enumerate(states):
            checkpoints.save(step, {"model": state}, blocking=step == 1)
        for step in range(len(states)):
            untied = network(False)
            checkpoints.restore({"model": untied}, step)
            assert all(torch.equal(value, WEIGHT) for value in untied.parameters())
    dist.barrier()


def test_replicas_and_shards_are_stored_once_where_all_ranks_tie_them(root, cli, tmp_path):
    launch(2, save_in_every_way, root)
    assert copies_in(root) == [1, 1, 2, 2]
    cli("verify", f"{root}/0steps")
    cli("restore", f"{root}/1steps", tmp_path, "--strip-prefix", "model/")
    exported = load_file(tmp_path / "model.safetensors")
    assert {name: value.tolist() for name, value in exported.items()} == dict.fromkeys(
        filled(True).state_dict(), WEIGHT.tolist()
    )


def test_dcp_stores_them_once_too(root):
    dcp.save(
        filled(True).state_dict(), storage_writer=StorageWriter(root, step=1, compression="off"), no_dist=True
    )
    assert copies_in(root) == [1]
    with Checkpointer(root) as checkpoints:
        assert [torch.equal(value, WEIGHT) for value in checkpoints.read().values()] == [True, True]
