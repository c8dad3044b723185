"""Training resumes exactly under every kind of parallelism, and moves between them."""

import itertools

import pytest
import s3ckpt
import torch
import torch.distributed as dist
from launching import launch
from s3ckpt.torch import Checkpointer
from torch import nn
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from training import (
    HAS_CPU_FSDP,
    Net,
    assert_same,
    fsdp1,
    full_view,
    grid,
    local_view,
    loss_at,
    new_state,
    split_tensors,
    train,
)

WORLDS = {"none": 1, "ddp": 2, "fsdp1": 3, "fsdp2": 3, "hsdp": 4, "fsdp2+tp": 4}
needs_fsdp = pytest.mark.skipif(not HAS_CPU_FSDP, reason="this PyTorch runs FSDP only on a GPU")


def matrix():
    """Each kind gets two opposite rows of switches, which differ among kinds so as to cover every pair."""
    rows = itertools.cycle([(0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0)])
    for kind, row in zip(WORLDS, rows, strict=False):
        for switches in itertools.product((0, 1), repeat=3):
            marks = [] if switches in (row, tuple(1 - on for on in row)) else [pytest.mark.full]
            words = itertools.compress(("compiled", "recompute", "blocking"), switches)
            marks += [] if kind in ("none", "ddp") else [needs_fsdp]
            yield pytest.param(kind, *map(bool, switches), marks=marks, id="-".join([kind, *words]))


def first_life(rank, root, kind, options, blocking):
    state = new_state(kind, **options)
    with Checkpointer(root) as checkpoints:
        assert checkpoints.resume(state) is None
        train(state, 2)
        before = local_view(state)
        checkpoints.save(2, state, blocking=blocking)
        assert_same(local_view(state), before)
        return before, train(state, 3), local_view(state)


def second_life(rank, root, kind, options):
    state = new_state(kind, seed=1, **options)
    with Checkpointer(root) as checkpoints:
        assert checkpoints.resume(state) == 2
        assert (checkpoints.restored.missing, checkpoints.restored.unused) == ((), ())
    return local_view(state), train(state, 3), local_view(state)


@pytest.mark.parametrize(("kind", "compiled", "recompute", "blocking"), list(matrix()))
def test_training_goes_on_exactly_in_a_new_process(root, kind, compiled, recompute, blocking):
    options = {"compiled": compiled, "recompute": recompute}
    backend = None if kind == "none" else "gloo"
    first = launch(WORLDS[kind], first_life, root, kind, options, blocking, backend=backend)
    assert_same(launch(WORLDS[kind], second_life, root, kind, options, backend=backend), first)

    saved = Checkpointer(root).read()
    assert set(saved["model"]) == set(Net().state_dict())
    assert set(saved["optimizer"]["state"]) == set(dict(Net().named_parameters()))


SOURCES = ["ddp", "fsdp1", "fsdp1-orig", "fsdp1-hybrid", "fsdp2", "hsdp", "fsdp2+tp"]
ANY_WORLD = ["ddp", "fsdp1", "fsdp1-orig", "fsdp2"]
TARGETS = {1: ["none", *ANY_WORLD], 2: [*ANY_WORLD, "fsdp2+tp"], 3: ANY_WORLD, 4: SOURCES}


def save_each_kind(rank, root, kinds):
    views = {}
    for kind in kinds:
        state = new_state(kind)
        train(state, 2)
        with Checkpointer(f"{root}/{kind}") as checkpoints:
            checkpoints.save(2, state)
        views[kind] = full_view(state)
    return views


def restore_each_pair(rank, root, pairs):
    views = []
    for source, target in pairs:
        state = new_state(target, seed=1)
        with Checkpointer(f"{root}/{source}") as checkpoints:
            checkpoints.restore(state, 2)
            views.append(full_view(state))
            train(state, 1)
            checkpoints.save(f"{target}-on-{dist.get_world_size()}", state)
    return views


@pytest.mark.parametrize("every_pair", [False, pytest.param(True, marks=pytest.mark.full)])
def test_four_ranks_reshard_to_any_number_and_kind(root, every_pair):
    sources = SOURCES if HAS_CPU_FSDP else ["ddp"]
    saved = launch(4, save_each_kind, root, sources)[0]
    for world, targets in TARGETS.items():
        targets = [kind for kind in targets if kind == "none" or kind in sources]
        pairs = (
            itertools.product(sources, targets)
            if every_pair
            else zip(sources[::-1], itertools.cycle(targets))
        )
        pairs = list(pairs)
        for views in launch(world, restore_each_pair, root, pairs):
            for (source, target), view in zip(pairs, views, strict=True):
                assert_same(view, saved[source], f"{source} to {target} on {world}")


def roll_back_after_evaluating(rank, root):
    kinds = {kind: lambda kind=kind: new_state(kind) for kind in ("fsdp1", "fsdp1-orig", "fsdp2")}
    for orig, strategy in itertools.product((False, True), ("SHARD_GRAD_OP", "NO_SHARD")):
        options = {"use_orig_params": orig, "sharding_strategy": ShardingStrategy[strategy]}
        kinds[f"{strategy}-{orig}"] = lambda options=options: wrapped(options)
    halves = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
    kinds["mixed"] = lambda: wrapped({"mixed_precision": halves})
    for name, make in kinds.items():
        state = make()
        with Checkpointer(f"{root}/{name}") as checkpoints:
            train(state, 1)
            evaluate(state)
            checkpoints.save(1, state)
            expected = train(state, 2)
            evaluate(state)
            for target in (state, make()):
                checkpoints.restore(target, 1)
                assert train(target, 2) == expected, name


def wrapped(options):
    state = new_state()
    state["model"] = fsdp1(state["model"], **options)
    state["optimizer"] = torch.optim.AdamW(state["model"].parameters(), lr=0.05)
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
    return state


def evaluate(state):
    with torch.no_grad():
        loss_at(state["model"], 0)


@needs_fsdp
def test_weights_gathered_for_evaluation_neither_spoil_a_save_nor_outlive_a_restore(root):
    launch(2, roll_back_after_evaluating, root)


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 2, 2))


def save_channels_last(rank, root):
    torch.manual_seed(0)
    model = convolutions().to(memory_format=torch.channels_last)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with Checkpointer(root) as checkpoints:
        checkpoints.save(0, {"model": fsdp1(model)})
        other = fsdp1(convolutions())
        checkpoints.restore({"model": other})
        assert_same(dict(other.state_dict()), expected)


@needs_fsdp
def test_fsdp1_keeps_the_order_of_channels_last_weights(root):
    launch(3, save_channels_last, root)


def save_fsdp1_with_tensor_parallelism(rank, root):
    model, mesh = Net(), grid("dp", "tp")
    split_tensors(model, mesh["tp"])
    model = fsdp1(model, device_mesh=mesh["dp"], use_orig_params=True)
    with Checkpointer(root) as checkpoints:
        with pytest.raises(s3ckpt.UnsupportedError, match="tensor parallelism.*FSDP2"):
            checkpoints.save(0, {"model": model})
        assert not [item for item in checkpoints.list() if item.state == "committed"]


@needs_fsdp
def test_fsdp1_with_tensor_parallelism_is_refused(root):
    launch(4, save_fsdp1_with_tensor_parallelism, root)
