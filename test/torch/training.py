"""A small model, the ways to run it in parallel, and views of its state that owe nothing to s3ckpt."""

import collections
import contextlib
import logging
import math
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._tensor import DTensor, init_device_mesh
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

#: Before 2.5, neither FSDP runs without a GPU.
HAS_CPU_FSDP = torch.__version__ >= "2.5"
WORDS, WIDTH, HIDDEN = 11, 7, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.register_buffer("scale", torch.rand(WIDTH))

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) * self.scale


class Net(nn.Module):
    """Its sizes divide unevenly, two weights are tied, and one leaves some ranks with nothing."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.gain = nn.Parameter(torch.rand(1))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, words):
        return self.head(self.blocks(self.embed(words))) * self.gain


class Holder:
    """The least that an object with a state can be."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def fsdp1(model, units=(Block,), **options):
    policy = ModuleWrapPolicy(set(units))
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options)


def fsdp2(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def grid(*names):
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=names)


def split_tensors(model, mesh):
    for block in model.modules():
        if type(block) is Block:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def parallelize(model, kind, *, recompute=False, compiled=False):
    if kind == "fsdp2+tp":
        mesh = grid("dp", "tp")
        split_tensors(model, mesh["tp"])
    if recompute:
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    if kind == "ddp":
        # Otherwise DDP rebuilds its buckets after the first step, and sums in another order.
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    elif kind in ("fsdp1", "fsdp1-orig"):
        model = fsdp1(model, use_orig_params=kind == "fsdp1-orig" or compiled)
    elif kind == "fsdp1-hybrid":
        model = fsdp1(
            model, sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=grid("copies", "dp")
        )
    elif kind == "fsdp2":
        model = fsdp2(model, init_device_mesh("cpu", (dist.get_world_size(),)))
    elif kind == "hsdp":
        model = fsdp2(model, grid("copies", "dp"))
    elif kind == "fsdp2+tp":
        model = fsdp2(model, mesh["dp"])
    else:
        assert kind == "none"
    if kind == "ddp" and recompute and torch.__version__ < "2.5":
        torch._dynamo.config.optimize_ddp = False  # or PyTorch refuses to compile it
    return torch.compile(model, backend="aot_eager") if compiled else model


def new_state(kind="none", seed=0, **options):
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = parallelize(Net(), kind, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, foreach=False)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def loss_at(model, step):
    # Neighbours get the same batch, as tensor parallelism needs.
    pair = dist.get_rank() // 2 if dist.is_initialized() else 0
    words = torch.randint(WORDS, (6,), generator=torch.Generator().manual_seed(100 * step + pair))
    return nn.functional.cross_entropy(model(words), words.roll(1))


def train(state, steps):
    losses = []
    for _ in range(steps):
        loss = loss_at(state["model"], state["step"])
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["step"] += 1
        losses.append(loss.item())
    return losses


def copied(value):
    """A deep copy, with this rank's part in the place of each DTensor."""
    if isinstance(value, torch.Tensor):
        return (value.to_local() if isinstance(value, DTensor) else value).detach().clone()
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return type(value)(map(copied, value)) if type(value) in (list, tuple) else value


def local_view(state):
    """What this rank holds, read straight from the objects."""
    tensors = [*state["model"].parameters(), *state["model"].buffers()]
    others = {key: value for key, value in state.items() if key != "model"}
    return copied(
        [tensors, {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in others.items()}]
    )


def full_view(state):
    """The whole model and optimizer state, as PyTorch itself gathers them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = StateDictOptions(full_state_dict=True)
        model, optimizer = get_state_dict(state["model"], state["optimizer"], options=options)
    for group in optimizer["param_groups"]:
        group["params"] = sorted(group["params"])
    return copied({"model": model, "optimizer": optimizer})


def assert_same(actual, expected, where="state"):
    """Equal in type, structure and every bit."""
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
            f"{where}: {actual} {expected}"
        )
        bits = [
            t.detach().resolve_conj().reshape(-1).contiguous().view(torch.uint8) for t in (actual, expected)
        ]
        assert torch.equal(*bits), f"{where}: {actual} is not {expected}"
    elif isinstance(expected, dict):
        keys = list if isinstance(expected, collections.OrderedDict) else set
        assert keys(actual) == keys(expected), f"{where}: {list(actual)} is not {list(expected)}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple | collections.deque):
        assert len(actual) == len(expected), f"{where}: {actual} is not {expected}"
        for index, item in enumerate(expected):
            assert_same(actual[index], item, f"{where}[{index}]")
    elif isinstance(expected, float) and math.isnan(expected):
        assert math.isnan(actual), f"{where}: {actual} is not NaN"
    else:
        assert actual == expected, f"{where}: {actual!r} is not {expected!r}"


@contextlib.contextmanager
def logged_warnings():
    """Collects s3ckpt's warnings, in a process that pytest does not see."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("s3ckpt").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("s3ckpt").removeHandler(handler)
