"""Tagged JSON, and the names of entries."""

import collections
import json
import math
import pickle

import numpy
import pytest
import s3ckpt.torch
import torch
from s3ckpt import paths, values
from training import assert_same

VALUES = [
    None,
    True,
    -(2**63),
    2**63,
    -(10**5000),
    1.0,
    1e300,
    5e-324,
    math.nan,
    -math.inf,
    "",
    "naïve 🙂",
    "nul\0",
    "\ud83d\ude00",
    b"\0\xff",
    bytearray(b"ab"),
    1 - 2j,
    [],
    (),
    {},
    [(1, [2]), {}],
    {1: "int", "1": "string", (1, 2): None, None: 0, 1.5: 1},
    {"$float": "nan"},
    {"$dict": [], "other": 1},
    {1, "a"},
    frozenset({(1, 2)}),
    collections.OrderedDict(b=1, a=2),
    collections.Counter({3: 1, 0: -2}),
    torch.Size([2, 3]),
    torch.bfloat16,
    torch.device("cuda", 3),
    numpy.float64(0.1),
    numpy.bool_(True),
]


class Odd:
    def __eq__(self, other):
        return type(other) is Odd


@pytest.mark.parametrize("index", range(len(VALUES)))
def test_a_value_comes_back_as_it_was(index):
    encoded = values.encode(VALUES[index])
    json.loads(encoded, parse_constant=pytest.fail)
    assert_same(values.decode(encoded), VALUES[index])


def test_signs_order_and_arrays_survive():
    array = numpy.arange(6, dtype=">u2").reshape(2, 3).T
    zero, ordered, decoded = values.decode(values.encode([-0.0, {"b": 1, "a": 2}, array]))
    assert (math.copysign(1, zero), list(ordered)) == (-1, ["b", "a"])
    assert (decoded.dtype, decoded.tolist(), decoded.flags.writeable) == (array.dtype, array.tolist(), True)


def test_the_stored_form_is_fixed():
    value = {"a": [1, 2.0, None], "b": (math.inf, 2**64, b"hi"), "c": {1: "x"}}
    stored = (
        b'{"a":[1,2.0,null],"b":{"$tuple":[{"$float":"inf"},{"$int":"10000000000000000"},{"$bytes":"aGk="}]},'
    )
    assert values.encode(value) == stored + b'"c":{"$dict":[[1,"x"]]}}'


@pytest.mark.parametrize("odd", [Odd(), numpy.array([Odd()]), collections.namedtuple("Pair", "a")(1), print])
def test_anything_else_is_an_error_that_names_its_path(odd):
    with pytest.raises(TypeError, match=r"config\['hooks'\]\[1\] is a .*allow_pickle"):
        values.encode({"hooks": [0, odd]}, "config")


def test_a_value_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(s3ckpt.UnsupportedError, match="loop contains itself"):
        values.encode(loop, "loop")


def test_a_pickle_is_not_touched_without_leave(monkeypatch):
    encoded = values.encode([Odd()], allow_pickle=True)
    assert values.decode(encoded, allow_pickle=True) == [Odd()]
    monkeypatch.setattr(pickle, "loads", pytest.fail)
    with pytest.raises(s3ckpt.UnsupportedError, match="hook was pickled"):
        values.decode(encoded, "hook")


@pytest.mark.parametrize(
    "stored",
    [
        b"",
        b"\xff",
        b"[" * 100_000,
        b'{"$float":"big"}',
        b'{"$int":[]}',
        b'{"$bytes":"!"}',
        b'{"$dict":[[[],1]]}',
        b'{"$numpy":["O",[1],"AAAAAAAAAAA="]}',
        b'{"$numpy":["<f4",[9],""]}',
        b'{"$torch.dtype":"load"}',
        b'{"$torch.device":"nowhere"}',
    ],
    ids=lambda stored: repr(stored[:30]),
)
def test_malformed_values_are_damage(stored):
    with pytest.raises(s3ckpt.DamagedError, match="epoch"):
        values.decode(stored, "epoch")


def test_an_unknown_tag_asks_for_an_upgrade():
    with pytest.raises(s3ckpt.TooNewError, match=r"\$decimal.*Upgrade"):
        values.decode(b'{"$decimal":"1.5"}')


def test_names_tell_every_key_apart():
    path = ("a/b", 1, "1", "#1", -2, "%2F", "x#", "nul\0", "a.b")
    assert paths.join(path) == "a%2Fb/#1/1/%231/#-2/%252F/x#/nul%00/a.b"
    assert paths.split(paths.join(path)) == path
