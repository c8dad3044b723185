"""Each rank gets back what it saved, without being told that the ranks differ."""

import pytest
import s3ckpt
import torch
import torch.distributed as dist
from launching import launch
from s3ckpt.torch import Checkpointer, PerRank
from torch import nn
from torch.distributed._tensor import DeviceMesh, Shard, distribute_tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from training import Holder, assert_same, copied, logged_warnings


class Opaque:
    def __init__(self, data):
        self.data = data


def differing(rank):
    return {
        "position": rank,
        "best": [None, torch.ones(2), b"text"][rank],
        "batch": [torch.ones(1)] if rank == 0 else {0: torch.zeros(1)},
        "small": torch.full((3,), float(rank)),
        "losses": [torch.tensor(10.0 * rank + index) for index in range(2 * rank + 1)],
        "loader": Holder({"order": torch.arange(rank + 1), "best": {"w": torch.ones(1)} if rank else None}),
        "stats": {"shared": torch.ones(1), f"only on {rank}": torch.ones(1)},
    }


def opened(state):
    return {key: value.state if isinstance(value, Holder) else value for key, value in state.items()}


def fresh_state():
    loader = Holder({"order": torch.arange(7), "best": None})
    return {
        "position": 9,
        "best": None,
        "batch": None,
        "small": torch.zeros(3),
        "losses": [],
        "loader": loader,
        "stats": {"shared": torch.zeros(1)},
    }


def keep_what_differs(rank, root):
    data = bytearray(4 << 20)
    data[1_234_567] = rank
    with Checkpointer(root, allow_pickle=True) as checkpoints:
        checkpoints.save(
            1, differing(rank) | {"opaque": Opaque(data), "own": PerRank(differing(rank)["best"])}
        )
        state = fresh_state() | {"opaque": None, "own": PerRank(None)}
        checkpoints.restore(state)
    assert_same(state.pop("own").value, differing(rank)["best"])
    assert state.pop("opaque").data == data
    assert_same(opened(state), opened(differing(rank)))


def test_the_same_world_gets_its_own_and_another_the_lowest_ranks_with_a_warning(root, caplog):
    launch(3, keep_what_differs, root)
    state, expected = fresh_state(), opened(differing(0))
    Checkpointer(root).restore(state)
    expected["stats"] |= {f"only on {rank}": torch.ones(1) for rank in (1, 2)}
    assert_same(opened(state), expected)
    assert all(
        name in caplog.text
        for name in ("position", "best", "small", "losses/#4", "loader/order", "loader/best")
    )
    assert_same(
        Checkpointer(root).read(1, ["small", "losses"], rank=2),
        {k: differing(2)[k] for k in ("small", "losses")},
    )


def pipeline_schedules(rank, root):
    def make():
        model = nn.ModuleDict({f"stage{rank}": nn.Linear(2, 2)})
        optimizer = torch.optim.SGD(model.parameters(), lr=[0.1, 0.001][rank])
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": scheduler,
            "extra": {rank: nn.Linear(1, 1)},
        }

    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, make())
        checkpoints.restore(state := make())
    state["optimizer"].step()
    state["scheduler"].step()
    return state["optimizer"].param_groups[0]["lr"], list(state["extra"])


def test_pipeline_stages_keep_their_own_schedules(root):
    assert launch(2, pipeline_schedules, root) == [(0.1, [0]), (0.001, [1])]


class Owned(torch.optim.SGD):
    """Like distributed Muon: one rank steps each parameter, and sends it to the others."""

    def step(self):
        parameters = self.param_groups[0]["params"]
        for index, parameter in enumerate(parameters):
            if index % dist.get_world_size() != dist.get_rank():
                parameter.grad = None
        super().step()
        for index, parameter in enumerate(parameters):
            dist.broadcast(parameter.data, index % dist.get_world_size())


def owning_state(kind):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(150, 150) for _ in range(3)))
    if kind == "zero":
        return {
            "model": model,
            "optimizer": ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01, momentum=0.9),
        }
    optimizer = (Owned if kind == "owned" else torch.optim.SGD)(model.parameters(), lr=0.01, momentum=0.9)
    return {"model": model, "optimizer": optimizer}


def train_from_the_latest(rank, root, kind):
    state = owning_state(kind)
    with Checkpointer(root) as checkpoints:
        start = checkpoints.resume(state) or 0
        for step in (start + 1, start + 2):
            state["model"].zero_grad()
            state["model"](torch.ones(150)).square().sum().backward()
            state["optimizer"].step()
            checkpoints.save(step, state)
    return copied(state["model"].state_dict())


@pytest.mark.parametrize("kind", ["owned", pytest.param("zero", marks=pytest.mark.full)])
def test_state_that_one_rank_owns_goes_on_through_any_world_size(root, kind):
    for world, optimizer in ((2, kind), (2, kind), (3, kind), (3, "plain")):
        weights = launch(world, train_from_the_latest, f"{root}/moved", optimizer)
        expected = train_from_the_latest(0, f"{root}/alone", "plain")
        assert_same(weights, [expected] * world)


def spread_where_there_was_none(rank, root):
    mesh = DeviceMesh("cpu", [0, 1])

    def spread(value):
        return distribute_tensor(torch.arange(6.0).view(2, 3) * value, mesh, [Shard(1)])

    with Checkpointer(root) as checkpoints, logged_warnings() as warnings:
        checkpoints.save(1, {"w": spread(1), "average": Holder({"w": spread(2)})})
        state = {"w": spread(0), "average": Holder({})}
        checkpoints.restore(state)
        average = state["average"].state["w"]
        assert average.placements == (Shard(1),) and not warnings
        assert_same(average.to_local(), spread(2).to_local())

        checkpoints.restore({"average": (alone := Holder({}))})
        assert_same(alone.state["w"], spread(2).full_tensor())
        assert "average/w" in warnings[0]


def test_a_dtensor_that_is_created_is_spread_as_it_was(root):
    launch(2, spread_where_there_was_none, root)


class FailsOnRankOne(Holder):
    def load_state_dict(self, state):
        assert dist.get_rank() == 0, "no such file"


def one_load_fails(rank, root):
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"loader": FailsOnRankOne({"a": 1})})
        with pytest.raises(s3ckpt.MismatchError, match="(?s)rank 1: loading loader failed.*partly written"):
            checkpoints.restore({"loader": FailsOnRankOne({"a": 1})})
        with pytest.raises(s3ckpt.MismatchError) as caught:
            checkpoints.restore({"loader": Holder({"b" if rank else "a": 1})})
        assert not caught.value.partly_written


def test_a_load_that_fails_on_one_rank_fails_on_all(root):
    launch(2, one_load_fails, root)


def drifted_embedding(rank, root):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50_000, 16), nn.LayerNorm(16))
    with torch.no_grad():
        model[1].weight[3] += rank * 2.0**-23
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"model": model}).wait()
        checkpoints.restore({"model": (fresh := nn.Sequential(nn.Embedding(50_000, 16), nn.LayerNorm(16)))})
        assert_same(fresh.state_dict(), model.state_dict())
        with torch.no_grad():
            model[0].weight[[12_345, 40_000][rank]] += 1
        with pytest.raises(s3ckpt.MismatchError, match="(?s)model/0.weight.*differing_replicas"):
            checkpoints.save(2, {"model": model}).wait()
    with Checkpointer(root, differing_replicas="first") as checkpoints:
        assert "model/0.weight" in " ".join(checkpoints.save(2, {"model": model}).wait().warnings) or rank
    return model[0].weight.detach()


def test_drift_in_a_norm_is_kept_and_a_large_tensor_is_never_spliced(root):
    first, _ = launch(2, drifted_embedding, root)
    assert_same(Checkpointer(root).read(2)["model"]["0.weight"], first)


def drop_what_one_rank_held(rank, root):
    def make(*more):
        return {"items": [torch.ones(1), *more] if rank else [1.5]}

    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, make(nn.Linear(1, 1)))
        with pytest.raises(s3ckpt.MismatchError, match="no place in the state: items/#1/bias"):
            checkpoints.restore(make())
        assert checkpoints.restore(make(nn.Linear(1, 1))).unused == ()


def test_a_rank_that_never_held_something_does_not_excuse_its_loss(root):
    launch(2, drop_what_one_rank_held, root)
