"""State that is spread over ranks, groups of ranks, and the three modes."""

import pytest
import s3ckpt
import torch
import torch.distributed as dist
from launching import launch
from s3ckpt.torch import Checkpointer, PerRank, Scoped, Shard
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._tensor import DeviceMesh, DTensor, Partial, Replicate, distribute_tensor
from torch.distributed._tensor import Shard as Along
from training import (
    HAS_CPU_FSDP,
    Net,
    assert_same,
    copied,
    full_view,
    grid,
    local_view,
    logged_warnings,
    new_state,
    train,
)

KINDS = ["ddp", "fsdp1", "fsdp1-orig", "fsdp2"] if HAS_CPU_FSDP else ["ddp"]
GRID = torch.arange(35.0).view(7, 5)


def committed(checkpoints):
    return [item.step for item in checkpoints.list() if item.state == "committed"]


def tensor_parallel_by_hand(rank, root):
    with Checkpointer(root) as checkpoints:
        layer = nn.Linear(200, 200, bias=False)
        nn.init.constant_(layer.weight, rank % 2)
        large = torch.full((300, 300), rank % 2.0)
        for state, name in (({"model": layer}, "model/weight"), ({"w": large}, "w")):
            with pytest.raises(s3ckpt.MismatchError, match=f"(?s){name}.*Shard.*Scoped"):
                checkpoints.save(1, state).wait()
        assert committed(checkpoints) == []

        state = {
            "model": Scoped(f"tp2-{rank % 2}", layer),
            "w": Shard(large, (600, 300), (rank % 2 * 300, 0)),
        }
        report = checkpoints.save(1, state).wait()
        nn.init.constant_(layer.weight, 7)
        large.fill_(7)
        assert checkpoints.restore(state).unused == ()
        assert layer.weight.unique().tolist() == large.unique().tolist() == [rank % 2]
        return report.bytes


def test_different_tensors_under_one_name_need_shard_or_scoped(root):
    written = launch(4, tensor_parallel_by_hand, root)
    assert sum(written) == (600 * 300 + 2 * 200 * 200) * 4
    scopes = {f"tp2-{part}": {"weight": torch.full((200, 200), float(part))} for part in (0, 1)}
    assert_same(
        Checkpointer(root).read(), {"model": scopes, "w": (torch.arange(600.0) // 300).repeat(300, 1).T}
    )


def stage(layers, seed, key="model"):
    torch.manual_seed(seed + layers[0])
    model = nn.ModuleDict({str(layer): nn.Linear(200, 200) for layer in layers})
    groups = [
        {"params": layer.parameters(), "lr": (seed + 1) / (int(name) + 1)} for name, layer in model.items()
    ]
    return {key: model, "optimizer": torch.optim.Adam(groups)}


def step_once(state, key="model"):
    sum(parameter.square().sum() for parameter in state[key].parameters()).backward()
    state["optimizer"].step()


def pipeline(rank, root):
    # Three ranks hold the first stage, and one the second.
    layers = [0, 1] if rank < 3 else [2]
    state, fresh = stage(layers, 0) | {f"only on {layers}": 1}, stage(layers, 5) | {f"only on {layers}": 0}
    step_once(state)
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, state)
        assert checkpoints.restore(fresh).unused == ()
        assert_same(local_view(fresh), local_view(state))

        key = f"stage{rank // 2}"
        named, again = stage([0], rank // 2, key), stage([0], 7, key)
        step_once(named, key)
        checkpoints.save(2, named)
        checkpoints.restore(again)
        assert_same(*(copied([part.state_dict() for part in each.values()]) for each in (again, named)))
    return local_view(state)


def test_pipeline_stages_make_one_checkpoint_that_one_process_can_take(root):
    first, _, _, second = launch(4, pipeline, root)
    joined = stage([0, 1, 2], 9)
    Checkpointer(root).restore(joined, 1)
    tensors, others = local_view(joined)
    assert_same(tensors, first[0] + second[0])
    moments = [*first[1]["optimizer"]["state"].values(), *second[1]["optimizer"]["state"].values()]
    assert_same(list(others["optimizer"]["state"].values()), moments)
    assert [group["lr"] for group in joined["optimizer"].param_groups] == [1, 1 / 2, 1 / 3]


def spread(rank, scale):
    six, line, square = torch.arange(6.0) * scale, DeviceMesh("cpu", [0, 1, 2, 3]), grid("a", "b")
    whole = GRID * scale
    columns = [(0, 1), (3, 5)] if rank == 0 else [(1, 3)] if rank == 2 else []
    shards = [
        sharded_tensor.Shard.from_tensor_and_offsets(whole[:, a:b].clone(), [0, a], rank) for a, b in columns
    ]
    state = {
        "six": distribute_tensor(six, line, [Along(0)]),
        "six by hand": Shard(six[2 * rank : 2 * rank + 2].clone(), [6], [2 * rank % 6]),
        "rows and columns": distribute_tensor(whole, square, [Along(0), Along(1)]),
        "half replicated": distribute_tensor(whole, square, [Replicate(), Along(1)]),
        "on two ranks": distribute_tensor(whole, DeviceMesh("cpu", [1, 3]), [Along(0)]),
        "sharded tensor": sharded_tensor.init_from_local_shards(shards, 7, 5),
    }
    if torch.__version__ >= "2.5":
        state["rows twice"] = distribute_tensor(whole, square, [Along(0), Along(0)])
    return state


def held(state):
    def local(value):
        if isinstance(value, sharded_tensor.ShardedTensor):
            return [shard.tensor for shard in value.local_shards()]
        return value.tensor if isinstance(value, Shard) else value

    return copied({key: local(value) for key, value in state.items()})


def round_trip_shards(rank, root):
    with Checkpointer(root) as checkpoints:
        for step, mode in enumerate(("sharded", "local")):
            state, fresh = spread(rank, 1), spread(rank, -1)
            checkpoints.save(step, state, mode=mode)
            checkpoints.restore(fresh, step, mode=mode)
            assert_same(held(fresh), held(state))

        partial = DTensor.from_local(torch.full((2,), rank), DeviceMesh("cpu", [0, 1, 2, 3]), [Partial()])
        with pytest.raises(s3ckpt.UnsupportedError, match="sum is placed as Partial"):
            checkpoints.save(2, {"sum": partial})
        checkpoints.save(2, {"sum": PerRank(partial)})
        assert checkpoints.read(2, rank=3)["sum"].tolist() == [3, 3]

        with pytest.raises(s3ckpt.MismatchError, match="gap"):
            checkpoints.save(3, {"gap": Shard(torch.ones(1), [5], [rank])}).wait()
        assert committed(checkpoints) == [0, 1, 2]
    return list(state)


def test_uneven_empty_and_scattered_shards(root):
    keys = launch(4, round_trip_shards, root)[0]
    expected = {key: torch.arange(6.0) if key.startswith("six") else GRID for key in keys}
    assert_same(Checkpointer(root).read(0), expected)


def per_rank_state(rank):
    generator = torch.Generator().manual_seed(rank)
    return {"rng": generator.get_state(), "loader": {"order": torch.arange(rank + 1), f"file{rank}": rank}}


def save_per_rank(rank, root):
    with Checkpointer(root) as checkpoints, logged_warnings() as warnings:
        checkpoints.save(1, {"own": PerRank(per_rank_state(rank)), "epoch": 4}).wait()
        fresh = {"own": PerRank(None)}
        checkpoints.restore(fresh)
        assert_same(fresh["own"].value, per_rank_state(rank))
        assert warnings == []

        unmarked = {"rng": per_rank_state(rank)["rng"], "position": rank, "norm": nn.BatchNorm1d(20_000)}
        unmarked["norm"].running_mean.fill_(rank)
        checkpoints.save(2, unmarked).wait()
    return " ".join(warnings)


def test_state_that_differs_by_rank_is_kept_when_marked_and_named_when_not(root):
    warned = launch(3, save_per_rank, root)[0]
    assert all(name in warned for name in ("rng", "position", "norm/running_mean", "per rank"))
    assert "running_var" not in warned

    with Checkpointer(root) as alone:
        assert_same(alone.read(2, ["rng", "position"]), {"rng": per_rank_state(0)["rng"], "position": 0})
        assert_same(alone.read(1, rank=2), {"own": per_rank_state(2), "epoch": 4})
        with pytest.raises(s3ckpt.MismatchError, match="own for each of 3 ranks.*rank=N"):
            alone.read(1)
        with pytest.raises(s3ckpt.MismatchError, match="each of 3 ranks: own"):
            alone.restore({"own": PerRank(0), "epoch": 0}, 1)
        for own, strict in ((PerRank(0), False), (PerRank(0, optional=True), True)):
            state = {"own": own, "epoch": 0}
            assert alone.restore(state, 1, strict=strict).missing == ("own",)
            assert (own.value, state["epoch"]) == (0, 4)


class Talkative:
    """Its methods would hang, or mix up their sums, if ranks called them in different orders."""

    def __init__(self, size):
        self.total = torch.zeros(size)

    def state_dict(self):
        dist.all_reduce(total := torch.ones_like(self.total))
        return {"total": total}

    def load_state_dict(self, state):
        self.total = state["total"]
        dist.all_reduce(self.total)


def keys_in_different_orders(rank, root):
    pairs = [("a", Talkative(1)), ("b", Talkative(2)), (3, Talkative(3))]
    state = {"nested": dict(pairs[:: -1 if rank else 1])} | ({"first": Talkative(4)} if rank else {})
    state = state if rank else {"first": Talkative(4)} | state
    with Checkpointer(root, timeout=30) as checkpoints:
        checkpoints.save(1, state)
        checkpoints.restore(state)
    return [item.total.tolist() for _, item in pairs]


def test_ranks_may_list_their_keys_in_different_orders(root):
    assert launch(2, keys_in_different_orders, root) == [[[4], [4, 4], [4, 4, 4]]] * 2


def in_groups(rank, root):
    group = dist.new_group([1, 2, 3])
    state = {"shared": torch.full((100_000,), 5.0 * bool(rank)), "own": PerRank(rank)}
    with Checkpointer(f"{root}/group", group=group, coordinator=3, keep=1) as checkpoints:
        checkpoints.save(1, state)
        save = checkpoints.save(2, state)
        report = save.wait()
        state = {"shared": torch.zeros(100_000), "own": PerRank(None)}
        outcome = save.done(), checkpoints.resume(state), state["own"].value, state["shared"].sum().item()
        assert checkpoints.preempted(rank == 2) == bool(rank)
        if rank == 0:
            assert (report, checkpoints.list(), checkpoints.read(), checkpoints.restore(state)) == (
                None,
                [],
                {},
                None,
            )
    if rank:
        with pytest.raises(s3ckpt.InvalidError, match="global rank 0"):
            Checkpointer(root, group=group, coordinator=0)
    if rank == 2:
        with Checkpointer(f"{root}/alone", distributed=False) as checkpoints:
            checkpoints.save(7, {"rank": rank})
    return outcome


def test_a_group_a_coordinator_and_a_rank_alone(root):
    assert launch(4, in_groups, root) == [(True, None, None, 0)] + [
        (True, 2, rank, 500_000) for rank in (1, 2, 3)
    ]
    assert [(item.step, item.world_size) for item in Checkpointer(f"{root}/group").list()] == [(2, 3)]
    assert Checkpointer(f"{root}/alone").read(7) == {"rank": 2}


def without_a_cpu_backend(rank, root):
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    for step in (1, 2):
        with Checkpointer(root) as checkpoints:
            checkpoints.save(step, {"shared": torch.arange(300_000), "own": PerRank(rank)})
            state = {"shared": torch.zeros(300_000, dtype=torch.int64), "own": PerRank(None)}
            assert checkpoints.resume(state) == step
            assert_same([state["shared"], state["own"].value], [torch.arange(300_000), rank])


def test_a_group_that_carries_only_gpu_tensors_will_do(root):
    """Like an NCCL-only group, which a CPU build cannot make, this one has no backend for host memory."""
    launch(2, without_a_cpu_backend, root, backend="cuda:gloo")


def local_mode(rank, root):
    for step, kind in enumerate(KINDS):
        state, fresh = new_state(kind), new_state(kind, seed=1)
        train(state, 2)
        for each in (state, fresh):
            each["drift"] = torch.full((2,), rank * each["step"])
        with Checkpointer(root) as checkpoints:
            checkpoints.save(step, state, mode="local")
            checkpoints.restore(fresh, mode="local")
            assert_same(local_view(fresh), local_view(state), kind)
            assert train(fresh, 2) == train(state, 2)
            if kind != "ddp":
                with pytest.raises(s3ckpt.MismatchError, match="sharded differently"):
                    checkpoints.restore(new_state("ddp"), mode="local")


def test_local_mode_restores_each_rank_as_it_was_and_only_so(root, tmp_path):
    launch(3, local_mode, root)
    with Checkpointer(root) as alone:
        with pytest.raises(s3ckpt.MismatchError, match='mode="local" by 3 ranks'):
            alone.resume(new_state(), strict=False)
        with pytest.raises(s3ckpt.InvalidError, match="per rank"):
            alone.export(tmp_path / "model")


def full_mode(rank, root):
    state = new_state(KINDS[-1])
    train(state, 2)
    expected = full_view(state)
    with Checkpointer(root) as checkpoints:
        checkpoints.save(2, state, mode="full")
        for rank0_only in (False, True):
            whole = {"model": None, "optimizer": None}
            checkpoints.restore(whole, mode="full", rank0_only=rank0_only, device="cpu")
            if whole["optimizer"]:
                whole["optimizer"]["param_groups"][0]["params"].sort()
            assert_same(whole, dict.fromkeys(whole) if rank and rank0_only else expected)

        plain, untouched = new_state(seed=1), new_state(seed=1)
        checkpoints.restore(plain, mode="full", rank0_only=True)
        assert_same(*((local_view(plain), local_view(untouched)) if rank else (full_view(plain), expected)))
        if HAS_CPU_FSDP:
            with pytest.raises(s3ckpt.InvalidError, match="model/.* is sharded"):
                checkpoints.restore(state, mode="full")


def test_full_mode_gives_whole_tensors_to_every_rank_or_one(root):
    launch(3, full_mode, root)


class Factored(torch.optim.Optimizer):
    """It keeps a number for each row, as Adafactor does, which itself cannot step on DTensors."""

    def step(self):
        with torch.no_grad():
            for matrix in (parameter for parameter in self.param_groups[0]["params"] if parameter.ndim == 2):
                rows = matrix.grad.square().mean(dim=1, keepdim=True)
                state = self.state[matrix]
                state["rows"] = state["rows"] + rows if state else rows + 1
                matrix -= matrix.grad / state["rows"]


def factored(rank, root):
    def make(seed):
        state = new_state("fsdp2", seed)
        state["optimizer"] = Factored(state["model"].parameters(), {"lr": 1})
        return state | {"scheduler": torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)}

    state, fresh = make(0), make(1)
    train(state, 2)
    with Checkpointer(root) as checkpoints:
        checkpoints.save(2, state)
        checkpoints.restore(fresh)
    assert train(fresh, 2) == train(state, 2)


@pytest.mark.skipif(not HAS_CPU_FSDP, reason="this PyTorch runs FSDP only on a GPU")
def test_sharded_optimizer_state_with_shapes_of_its_own(root):
    launch(2, factored, root)


def one_rank_cannot(rank, root):
    with Checkpointer(root) as checkpoints:
        with pytest.raises(s3ckpt.Error, match="hook is a builtins.object") as caught:
            checkpoints.save(1, {"model": Net() if rank else None, "hook": object() if rank else 0}).wait()
        assert isinstance(caught.value, TypeError) if rank else caught.value.rank == 1
        checkpoints.save(2, {"w": torch.ones(3)})

        state = {"w": torch.zeros(3)} | ({"absent": 0} if rank else {})
        with pytest.raises(s3ckpt.MismatchError, match="absent"):
            checkpoints.restore(state)
        assert state["w"].sum() == 0
        with pytest.raises(s3ckpt.Error, match="meta device"):
            checkpoints.restore({"w": torch.zeros(3, device="meta" if rank else "cpu")})
        assert checkpoints.resume({"w": torch.zeros(3)}) == 2


def test_a_rank_that_fails_in_python_fails_the_others_at_once(root):
    launch(2, one_rank_cannot, root)


def one_rank_stays_away(rank, root):
    with Checkpointer(root, timeout=2) as checkpoints:
        if rank == 0:
            with pytest.raises(TimeoutError, match="waited 2 s for the other ranks"):
                checkpoints.save(1, {"a": 1})
            assert committed(checkpoints) == []


def test_a_rank_that_never_saves_is_not_waited_for_forever(root):
    launch(2, one_rank_stays_away, root)
