"""What the golden checkpoint of Python trees holds. Nothing that `specimen` gives for 1 may ever change.

It was saved by: PYTHONPATH=python:test/torch python -c 'import trees; trees.write("test/golden/trees-1")'
"""

import argparse
import collections
import dataclasses
import enum
import pathlib
import random
import types

import numpy
import torch
from launching import launch
from s3ckpt.torch import Checkpointer
from training import Holder

RANKS = 2
Pair = collections.namedtuple("Pair", "left right")
Phase = enum.Enum("Phase", "WARM STEADY")


@dataclasses.dataclass
class Best:
    loss: object


class Scaled(torch.Tensor):
    """A tensor subclass that keeps codes and a scale."""

    def __new__(cls, codes, scale, bits):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        made.codes, made.scale, made.bits = codes, scale, bits
        return made

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.bits

    @staticmethod
    def __tensor_unflatten__(inner, bits, _shape, _strides):
        return Scaled(inner["codes"], inner["scale"], bits)

    @classmethod
    def __torch_dispatch__(cls, operation, _types, arguments=(), keywords=None):
        raise NotImplementedError(operation)


def specimen(value, rank):
    """Each top-level key uses one thing that the first release lacks. With 0 it is a fresh state."""

    def tensor(offset=0):
        return torch.full((2,), float(value + offset))

    python, bits = random.Random(), numpy.random.PCG64(0)
    python.setstate((3, (*range(value, value + 624), 624), None))
    bits.state = bits.state | {"state": {"state": value, "inc": 3}}
    shared = tensor()
    return {
        "path": [pathlib.Path("data"), pathlib.PurePosixPath("/a")] * value,
        "namespace": [argparse.Namespace(lr=value / 8), types.SimpleNamespace(depth=value)],
        "sequences": [collections.deque([value], 3), range(value, 9, 2)],
        "defaultdict": collections.defaultdict(list, a=[value]),
        "classes": [Pair(1, "b"), Phase.STEADY] * value,
        "dataclass": Best(value),
        "record": Best(tensor()),
        "generators": [python, numpy.random.Generator(bits)],
        "keys": {(0, "a"): tensor(), 0.5: tensor(1), None: tensor(2)},
        "subclass": Scaled(torch.full((2, 2), value, dtype=torch.int8), tensor(), 8),
        "differing": [rank * value, tensor(rank)],
        "forms": [tensor(), b"text"][rank] if value else None,
        "outline": Holder(
            {
                "ordered": collections.OrderedDict(z=shared, a=shared),
                "pair": Pair(tensor(), 2),
                "window": collections.deque([tensor()] * (rank + 1), 4),
                "columns": torch.arange(6.0).view(2, 3).t(),
            }
            if value
            else {}
        ),
    }


def view(state):
    """The state in a form that `assert_same` can compare."""
    python, generator = state["generators"]
    scaled, outline = state["subclass"], state["outline"].state
    facts = [outline["columns"].stride(), outline["window"].maxlen, state["sequences"][0].maxlen]
    facts += [state["defaultdict"].default_factory, outline["ordered"]["z"] is outline["ordered"]["a"]]
    return state | {
        "generators": [python.getstate(), generator.bit_generator.state],
        "subclass": [type(scaled), scaled.codes, scaled.scale, scaled.bits],
        "record": [type(state["record"]), state["record"].loss],
        "outline": [outline, facts],
    }


def save(rank, root):
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, specimen(1, rank))


def write(root):
    launch(RANKS, save, root)
