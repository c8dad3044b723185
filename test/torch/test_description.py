"""A save that follows another stores what a first save would, whatever has changed in between."""

import collections
import gc
import weakref
from pathlib import Path

import pytest
import s3ckpt
import torch
import torch.distributed as dist
from launching import launch
from s3ckpt.torch import Checkpointer, PerRank, Scoped, Shard, saving
from torch import nn
from torch.distributed._tensor import DTensor, Replicate, init_device_mesh
from torch.distributed._tensor import Shard as Cut
from torch.testing._internal.two_tensor import TwoTensor
from training import HAS_CPU_FSDP, Holder, new_state, train


def stored(folder, step):
    """The entries, and the bytes of all of them, which include the outline."""
    with s3ckpt.Root(folder) as root, root.open(step) as checkpoint:
        entries = list(checkpoint.entries())
    return entries, [path.read_bytes() for path in sorted(Path(folder).glob(f"{step}steps/*/data/*"))]


def is_described_anew(folder, state, change, **options):
    """It saves before and after the change, and compares the second with a new Checkpointer's save."""
    made, original = [], saving.Description
    with Checkpointer(f"{folder}/warm", compression="off", **options) as warm:
        warm.save(1, state)
        arguments = change(state)
        arguments = arguments if type(arguments) is dict else {}
        saving.Description = lambda *given: made.append(given) or original(*given)
        try:
            warm.save(2, state, **arguments)
        finally:
            saving.Description = original
    with Checkpointer(f"{folder}/cold", compression="off", **options) as cold:
        cold.save(2, state, **arguments)
    assert stored(f"{folder}/warm", 2) == stored(f"{folder}/cold", 2)
    return bool(made)


class Fresh(Holder):
    def state_dict(self):
        self.earlier = getattr(self, "made", None)  # so that the address changes
        self.made = self.state.clone()
        return {"made": self.made, "part": self.made[1:]}


def rich_state():
    state = new_state()
    train(state, 1)
    flat = torch.rand(24)
    return state | {
        "a": torch.rand(3, 3),
        "b": torch.rand(3, 3),
        "complex": torch.rand(2, dtype=torch.complex64),
        "flat": flat[:8],
        "view": flat[4:12],
        "empty": torch.zeros(0),
        "tree": {"x": torch.rand(2), "y": torch.rand(2)},
        "list": [torch.rand(2)],
        "shard": Shard(torch.rand(2), (2,), (0,)),
        "two": TwoTensor(torch.rand(2), torch.rand(2)),
        "fresh": Fresh(torch.rand(5)),
        "random": PerRank(torch.Generator()),
        "scoped": Scoped("one", torch.rand(2)),
    }


def put(key, make):
    return lambda state: state.__setitem__(key, make(state[key], state))


def moments(state):
    return state["optimizer"].state[state["model"].blocks[0].up.weight]


def transposed(tensor):
    return tensor.t().contiguous().t()


def set_data(tensor, make):
    tensor.data = make(tensor.data)


KEPT = {
    "nothing": lambda state: None,
    "training": lambda state: train(state, 3),
    "a tensor moves": put("a", lambda a, _: a + 1),
    "two change places": lambda state: state.update(a=state["b"], b=state["a"]),
    "a parameter gets other memory": lambda state: set_data(state["model"].gain, torch.rand_like),
    "a shard moves": put("shard", lambda *_: Shard(torch.rand(2), (2,), (0,))),
    "a subclass moves": put("two", lambda two, _: two + 1),
    "a list becomes a tuple": put("list", lambda items, _: tuple(items)),
    "plain data changes its type": put("step", lambda *_: {"long": "x" * 100_000, (1, 2): None}),
}
ANEW = {
    "shape": lambda state: state["a"].resize_(9),
    "strides": lambda state: state["a"].t_(),
    "dtype": put("a", lambda a, _: a.view(torch.int32)),
    "requires_grad": lambda state: state["a"].requires_grad_(),
    "class": put("a", lambda a, _: nn.Parameter(a, requires_grad=False)),
    "conjugate": put("complex", lambda value, _: value.conj()),
    "negative": put("a", lambda a, _: a._neg_view()),
    "tied": put("a", lambda _, state: state["b"]),
    "untied": lambda state: setattr(state["model"].head, "weight", nn.Parameter(torch.rand(11, 7))),
    "a view slides": put("view", lambda view, _: view._base[5:13]),
    "a view leaves": put("view", lambda view, _: view._base[8:16]),
    "no longer empty": put("empty", lambda *_: torch.rand(1)),
    "a key comes": lambda state: state["tree"].update(z=1),
    "a key goes": lambda state: state.pop("b"),
    "the order of keys": put("tree", lambda tree, _: dict(reversed(tree.items()))),
    "the type of a dict": put("tree", lambda tree, _: collections.OrderedDict(tree)),
    "data becomes bytes": put("step", lambda *_: b"1"),
    "data becomes a tensor": put("step", lambda *_: torch.tensor(1)),
    "per rank": put("a", lambda a, _: PerRank(a)),
    "scope": put("scoped", lambda scoped, _: Scoped("two", scoped.value)),
    "a shard's whole": put("shard", lambda *_: Shard(torch.rand(1, 2), (1, 2), (0, 0))),
    "inside a subclass": put("two", lambda two, _: TwoTensor(two.a, two.a)),
    "a buffer comes": lambda state: state["model"].register_buffer("more", torch.rand(1)),
    "a hook comes": lambda state: state["model"]._register_state_dict_hook(lambda _, d, *__: d.update(x=1)),
    "a group comes": lambda state: state["optimizer"].add_param_group({"params": [nn.Parameter(state["a"])]}),
    "a moment's strides": lambda state: moments(state).update(exp_avg=transposed(moments(state)["exp_avg"])),
    "a parameter's strides": lambda state: set_data(state["model"].blocks[0].up.weight, transposed),
    "state goes": lambda state: moments(state).clear(),
    "mode": lambda state: {"mode": "local"},
    "files": lambda state: {"files": {"a.txt": "text"}},
}


@pytest.mark.parametrize("name", [*KEPT, *ANEW])
def test_a_later_save_stores_what_a_first_one_would(tmp_path, name):
    assert is_described_anew(tmp_path, rich_state(), (KEPT | ANEW)[name]) == (name in ANEW)


def test_a_copy_that_the_save_made_is_made_again(tmp_path):
    state = {"conjugate": torch.rand(2, dtype=torch.complex64).conj()}
    assert is_described_anew(tmp_path, state, lambda state: state["conjugate"].add_(1))


def test_a_module_is_stored_alike_whether_or_not_its_parameters_are_detached_first(tmp_path):
    state = rich_state()
    state["model"].two = nn.Parameter(state["two"])

    def add_idle_hook(state):
        state["model"]._register_state_dict_hook(lambda *_: None)

    is_described_anew(tmp_path, state, add_idle_hook)
    (entries, data), (later_entries, later_data) = (stored(tmp_path / "warm", step) for step in (1, 2))
    assert (entries, data) == (later_entries, later_data)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda tensor: tensor.untyped_storage().resize_(0) and tensor, "storage freed"),
        (lambda tensor: tensor.to("meta"), "meta device"),
        (torch.Tensor.to_sparse, "sparse"),
    ],
)
def test_what_a_first_save_refuses_a_later_one_does(tmp_path, spoil, words):
    state = {"a": torch.rand(3)}
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        spoiled = spoil(state["a"])
        with pytest.raises(s3ckpt.UnsupportedError, match=words):
            checkpoints.save(2, {"a": spoiled if torch.is_tensor(spoiled) else state["a"]})
        checkpoints.save(3, {"a": torch.ones(3)})
        assert checkpoints.read()["a"].tolist() == [1, 1, 1]


def test_the_description_keeps_nothing_alive_and_the_collector_is_left_as_it_was(tmp_path):
    state = rich_state()
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        assert gc.isenabled()
        gc.disable()
        try:
            checkpoints.save(2, state).wait()
            assert not gc.isenabled()
            storages = [weakref.ref(state.pop(key).untyped_storage()) for key in ("a", "view", "flat")]
            assert [storage() for storage in storages] == [None] * 3
        finally:
            gc.enable()


def change_on_some_ranks(rank, folder):
    mesh = init_device_mesh("cpu", (2,))

    def spread(placement, shape):
        return DTensor.from_local(torch.ones(2, 2), mesh, [placement], shape=shape, stride=(shape[1], 1))

    changes = {
        "training": (False, lambda state: train(state, 1)),
        "one rank drops a replica": (True, lambda state: rank and state.pop("large")),
        "one rank's shape": (True, lambda state: rank and state.update(small=torch.ones(3))),
        "one rank unties": (True, lambda state: rank and state.update(tied=state["large"].clone())),
        "placement": (True, lambda state: state.update(spread=spread(Cut(1), (2, 4)))),
        "replicated": (True, lambda state: state.update(spread=spread(Replicate(), (2, 2)))),
    }
    for name, (expected, change) in changes.items():
        state = new_state("fsdp2" if HAS_CPU_FSDP else "ddp")
        train(state, 1)
        large = torch.arange(40_000.0)
        state |= {"large": large, "tied": large, "small": torch.ones(2), "spread": spread(Cut(0), (4, 2))}
        assert is_described_anew(f"{folder}/{name}", state, change) == expected, name
        dist.barrier()


def test_a_change_on_one_rank_is_described_anew_on_all(tmp_path):
    launch(2, change_on_some_ranks, str(tmp_path))
