"""What spares a GPU trainer its waits, on the simulator: the snapshot, early pinning, DCP's staging."""

import pickle
import threading
import time

import pytest
import s3ckpt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launching import launch
from on_gpu import cases_as_a_test, counts, simulated_gpu
from s3ckpt.torch import Checkpointer, PerRank, StorageWriter, relay
from s3ckpt.torch.dcp import staging
from s3ckpt.torch.ranks import Ranks
from torch import nn
from torch.distributed._tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor
from training import assert_same, copied, grid, logged_warnings

MIB = 1 << 20


def snapshot_of(gpu, root, size, **options):
    """Saves twice and overwrites at once. Returns the report, and whether the copy went on afterwards."""
    state = {"weights": torch.rand(size // 4)}
    with Checkpointer(root, compression="off", **options) as checkpoints:
        checkpoints.reserve(state)
        for step in (1, 2):
            expected, before = copied(state), counts(gpu).bytes_to_host
            with gpu.busy():
                job = checkpoints.save(step, state)
                state["weights"].add_(1)
                drains_later = not job.captured()
            report = job.wait()
            assert counts(gpu).bytes_to_host - before == size
            assert_same(checkpoints.read(), expected)
    return report, drains_later


def case_a_snapshot_needs_no_fence_and_drains_later(gpu, root):
    report, drains_later = snapshot_of(gpu, root, 9 * MIB, gpu_snapshot=True)
    assert (report.spare_bytes, report.overlapped_bytes, drains_later) == (9 * MIB, 0, True)


def case_a_snapshot_keeps_to_its_limit(gpu, root):
    with logged_warnings() as messages:
        report, _ = snapshot_of(gpu, root, 9 * MIB, gpu_snapshot=6 * MIB, overlap=True)
    assert 0 < report.spare_bytes <= 6 * MIB and not messages


def case_a_snapshot_without_room_warns_once_and_saves_all_the_same(gpu, root):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "free_bytes", MIB)
        for limit in (True, 2 * MIB):
            with logged_warnings() as messages:
                assert snapshot_of(gpu, f"{root}/{limit}", 2 * MIB, gpu_snapshot=limit)[0].spare_bytes == 0
            assert len(messages) == 1 and "has room for 0.0 of the snapshot's 2.1 MB" in messages[0]


def case_a_snapshot_that_cannot_grow_keeps_its_memory(gpu, root):
    state = {"weights": torch.rand(MIB)}
    with Checkpointer(root, gpu_snapshot=True) as checkpoints, pytest.MonkeyPatch.context() as patch:
        assert checkpoints.save(1, state).wait().spare_bytes == 4 * MIB
        patch.setattr(gpu, "free_bytes", MIB)
        state["more"] = torch.rand(MIB)
        assert checkpoints.save(2, state).wait().spare_bytes == 4 * MIB
        assert_same(checkpoints.read(), state)


def fresh_adam():
    model = nn.Linear(1024, 2048, bias=False)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), fused=True)}


def pins_of_a_first_save(gpu, checkpoints, state):
    state["model"].weight.grad = torch.ones_like(state["model"].weight)
    state["optimizer"].step()
    before = counts(gpu).pinned_bytes
    checkpoints.save(1, state).wait()
    return counts(gpu).pinned_bytes - before


def case_resume_pins_in_the_background_for_moments_that_do_not_exist_yet(gpu, root):
    state, before = fresh_adam(), counts(gpu).pinned_bytes
    with Checkpointer(root) as checkpoints:
        gpu.driver.sim_hold_pinning(True)
        try:
            assert checkpoints.resume(state) is None
        finally:
            gpu.driver.sim_hold_pinning(False)
        checkpoints._root.reserve(s3ckpt.State())  # This asks for nothing, and waits for the rest.
        assert 24 * MIB <= counts(gpu).pinned_bytes - before <= 36 * MIB
        assert pins_of_a_first_save(gpu, checkpoints, state) == 0
    state, before = fresh_adam(), counts(gpu).pinned_bytes
    with Checkpointer(root) as checkpoints:
        assert checkpoints.resume(state) == 1
        checkpoints._root.reserve(s3ckpt.State())
        checkpoints.remove(1)
        assert pins_of_a_first_save(gpu, checkpoints, state) == 0


def case_reserve_allows_for_those_moments_too(gpu, root):
    state = fresh_adam()
    with Checkpointer(root) as checkpoints:
        checkpoints.reserve(state)
        assert pins_of_a_first_save(gpu, checkpoints, state) == 0


def case_async_save_stages_in_pinned_memory_that_it_keeps(gpu, root):
    weight, pins = torch.rand(100, 10), []
    state = {
        "a": weight,
        "tied": weight,
        "deep": [{"t": torch.rand(3, 2).t()}],
        "count": torch.tensor(1),
        "log": [1],
    }
    for step in range(3):
        expected = copied(state)
        future = dcp.async_save(state, storage_writer=StorageWriter(root, step), no_dist=True)
        weight.add_(1), state["count"].add_(1), state["log"].append(step)
        future.result()
        pins.append(counts(gpu).registrations)
        with Checkpointer(root) as checkpoints:
            assert_same(checkpoints.read(), expected)
        while any(slab.lent for slab in staging._slabs):
            time.sleep(0.001)  # DCP's thread lets go of the state after it has set the result.
    StorageWriter().close()
    assert pins == [counts(gpu).registrations + 1] * 3


def case_what_is_staged_is_not_read_before_the_gpu_has_written_it(gpu, root):
    events = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "synchronize", lambda _stream: events.append(threading.current_thread().name))
        staged = StorageWriter().stage({"a": torch.ones(2)})
        events.clear()
        assert type(pickle.loads(pickle.dumps(staged))) is dict and events

        class Planner(dcp.DefaultSavePlanner):
            def set_up_planner(self, *arguments, **options):
                assert threading.current_thread().name in events
                super().set_up_planner(*arguments, **options)

        dcp.async_save(
            {"a": torch.ones(2)}, storage_writer=StorageWriter(root, 1), planner=Planner(), no_dist=True
        ).result()


test_on_the_simulator = cases_as_a_test(__name__)


@pytest.mark.parametrize("limit", [-1, 1.5, "1GiB"])
def test_a_snapshot_of_no_size_is_refused(tmp_path, limit):
    with pytest.raises(s3ckpt.InvalidError, match="gpu_snapshot is"):
        Checkpointer(tmp_path, gpu_snapshot=limit)


def test_staging_copies_whatever_a_state_holds():
    state = {
        "two": TwoTensor(torch.ones(2), torch.zeros(2)),
        "sparse": torch.ones(2).to_sparse(),
        "empty": torch.zeros(0, 3),
        "pair": (nn.Parameter(torch.ones(2, dtype=torch.bfloat16)), {1, 2}),
    }
    staged = StorageWriter().stage(state)
    with torch.no_grad():
        state["two"].a.add_(1), state["sparse"].values().add_(1), state["pair"][0].add_(1)
    state["pair"][1].clear()
    assert [staged["two"].a.tolist(), staged["sparse"].values().tolist(), staged["pair"][0].tolist()] == [
        [1, 1]
    ] * 3
    assert (staged["empty"].shape, staged["pair"][1]) == ((0, 3), {1, 2})


def restore_replicas(rank, build, root):
    simulated_gpu(build)
    relay._SHARE_BYTES = 100_000
    mesh = grid("copies", "shards")

    def make(seed):
        torch.manual_seed(seed)
        state = {
            "everywhere": torch.rand(400, 250),
            "hybrid": distribute_tensor(torch.rand(400, 250), mesh, [Replicate(), Shard(0)]),
            "strided": torch.rand(200, 200).t(),
            "small": torch.rand(10) + rank,
            "own": PerRank(torch.rand(50_000) + rank),
        }
        return state | ({"three": torch.rand(50_000)} if rank else {})

    def view(state):
        return copied(state | {"own": state["own"].value})

    relayed, broadcast = [], Ranks.broadcast_tensors

    def noting(ranks, group, tensors):
        mine = sum(len(tensor) for tensor, reader in tensors if reader == group.rank())
        relayed.append((dist.get_process_group_ranks(group), sum(len(tensor) for tensor, _ in tensors), mine))
        broadcast(ranks, group, tensors)

    Ranks.broadcast_tensors = noting
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, make(1))
        state = make(2)
        checkpoints.restore(state)
        assert_same(view(state), view(make(1)))
        assert sorted(relayed, key=lambda each: each[1]) == [
            ([rank % 2, rank % 2 + 2], 200_000, 100_000),
            ([0, 1, 2, 3], 400_000, 100_000),
        ]

        state = make(2) | ({"everywhere": torch.zeros(3)} if rank == 1 else {})
        with pytest.raises(s3ckpt.MismatchError, match="everywhere"):
            checkpoints.restore(state)
        assert len(relayed) == 2


def test_each_replica_reads_a_share_and_the_trainers_groups_broadcast_it(build, tmp_path):
    launch(4, restore_replicas, build, tmp_path)
