"""Trees of tensors and data come back as saved, whatever the fresh state looks like, or are refused."""

import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import fractions
import json
import pathlib
import random
import types

import numpy
import pytest
import s3ckpt
import torch
from s3ckpt.torch import Checkpointer, Shard
from torch import nn
from training import Holder, assert_same

Pair = collections.namedtuple("Pair", "left right")


class Stage(enum.Enum):
    WARMUP = 1


class Batch(dict):
    pass


@dataclasses.dataclass(frozen=True)
class Run:
    model: object
    best: object = None


def filled(value, *shape):
    return torch.full(shape or (2,), float(value))


def linear(value):
    model = nn.Linear(2, 1, bias=False)
    nn.init.constant_(model.weight, value)
    return model


@pytest.mark.parametrize("key", ["best", "worst"])
@pytest.mark.parametrize("best", [1.0, 2.0])
def test_a_copy_of_the_weights_gets_memory_of_its_own(checkpoints, key, best):
    checkpoints.save(1, {"model": linear(2), key: linear(best).state_dict()})
    model = linear(0)
    weight, state = model.weight, {"model": model, key: model.state_dict()}
    checkpoints.restore(state)
    assert model.weight is weight
    assert_same(weight.detach(), filled(2, 1, 2))
    nn.init.zeros_(weight)
    assert_same(state[key]["weight"], filled(best, 1, 2))


def test_what_shared_memory_at_the_save_goes_on_sharing_it(checkpoints):
    def make(value):
        flat = torch.arange(6.0) * value
        return {"flat": flat, "head": flat[:4].view(2, 2).T, "tail": [flat[3:]], "again": flat}

    checkpoints.save(1, make(1))
    state = make(0)
    checkpoints.restore(state)
    assert_same(state, make(1))
    state["flat"].mul_(2)
    assert_same(state, make(2))


def test_overlapping_views_part_and_interleaved_ones_stay(checkpoints):
    saved = {
        "a": filled(1, 3),
        "b": filled(2, 3),
        "left": filled(3),
        "right": filled(4),
        "wide": torch.arange(3.0),
    }
    checkpoints.save(1, saved)
    line, square = torch.zeros(5), torch.zeros(2, 2)
    state = {"a": line[:3], "b": line[2:], "left": square[:, 0], "right": square[:, 1]}
    state["wide"] = torch.zeros(1).expand(3)
    checkpoints.restore(state)
    assert_same(state, saved)
    assert square.tolist() == [[3, 4], [3, 4]]


def test_weights_that_are_tied_now_must_have_been_equal(checkpoints, caplog):
    def tied():
        model = nn.Sequential(linear(0), linear(0))
        model[1].weight = model[0].weight
        return model

    checkpoints.save(1, {"model": nn.Sequential(linear(1), linear(2))})
    checkpoints.save(2, {"model": nn.Sequential(linear(3), linear(3))})
    model = tied()
    with pytest.raises(s3ckpt.MismatchError, match="model/1.weight shares memory with model/0.weight.*Untie"):
        checkpoints.restore({"model": model}, 1)
    assert model[0].weight.tolist() == [[0, 0]]
    checkpoints.restore({"model": model}, 1, strict=False)
    assert model[1].weight.tolist() == [[1, 1]] and "model/1.weight" in caplog.text
    checkpoints.restore({"model": model}, 2)
    assert model[1].weight.tolist() == [[3, 3]]


def test_shards_of_one_buffer_that_overlap_must_agree(checkpoints):
    checkpoints.save(1, {"a": torch.tensor([1.0, 2.0]), "b": torch.tensor([2.0, 3.0]), "c": filled(9)})
    line = torch.zeros(3)
    with pytest.raises(s3ckpt.MismatchError, match="c shares memory with a"):
        checkpoints.restore({"a": Shard(line[:2], [2], [0]), "c": Shard(line[1:], [2], [0])})
    checkpoints.restore({"a": Shard(line[:2], [2], [0]), "b": Shard(line[1:], [2], [0])})
    assert line.tolist() == [1, 2, 3]


@pytest.mark.parametrize("make", [linear, lambda value: Holder({"count": value})])
def test_one_object_under_two_keys_cannot_take_two_states(checkpoints, make):
    checkpoints.save(1, {"student": make(1), "teacher": make(2)})
    checkpoints.save(2, {"student": make(1), "teacher": make(1)})
    one = make(0)
    with pytest.raises(s3ckpt.MismatchError, match="teacher is the same object as student"):
        checkpoints.restore({"student": one, "teacher": one}, 1)
    assert_same(one.state_dict(), make(0).state_dict())
    checkpoints.restore({"student": one, "teacher": one}, 2)
    assert_same(one.state_dict(), make(1).state_dict())


@pytest.mark.parametrize("item", [int, filled])
def test_one_dict_under_two_keys_becomes_two_if_it_must(checkpoints, item):
    saved = {"train": {"loss": item(1)}, "valid": {"loss": item(2)}}
    checkpoints.save(1, saved)
    state = dict.fromkeys(saved, {"loss": item(0)})
    checkpoints.restore(state)
    assert_same(state, saved)


class Average(Holder):
    def load_state_dict(self, state):
        self.state["weight"].copy_(state["weight"])


def test_an_object_that_overwrites_the_model_through_shared_memory_is_caught(checkpoints):
    checkpoints.save(1, {"model": linear(2), "average": Average(dict(linear(1).state_dict()))})
    model = linear(0)
    with pytest.raises(s3ckpt.MismatchError, match="model/weight.*average/weight.*partly written"):
        checkpoints.restore({"model": model, "average": Average(dict(model.state_dict()))})


def test_containers_grow_to_what_was_saved_and_stay_the_same_objects(checkpoints):
    saved = {
        "losses": [filled(i) for i in range(12)],
        "stats": {"z": filled(1), "a": {"deep": [filled(2), "text"], "count": 3}, "none": {}},
        "recent": collections.deque([filled(4), filled(5)], maxlen=3),
        "pair": (filled(6), filled(7)),
        "plain then": {"loss": 1.5, "more": 2},
    }
    checkpoints.save(1, saved)
    state = {
        "losses": [first := filled(9)],
        "stats": {"a": {"deep": [filled(9)]}},
        "recent": collections.deque([filled(9)], maxlen=3),
        "pair": (filled(9),),
    }
    before = dict(state)
    checkpoints.restore(state)
    assert_same(state, {key: saved[key] for key in state})
    assert list(state["stats"]) == ["z", "a", "none"]
    assert state["losses"][0] is first
    assert all(state[key] is before[key] for key in ("losses", "stats", "recent"))


@pytest.mark.parametrize("nest", [list, lambda models: dict(enumerate(models))])
def test_a_saved_module_with_no_live_one_is_refused(checkpoints, nest, caplog):
    checkpoints.save(1, {"members": nest([linear(1), linear(2)])})
    state = {"members": nest([linear(0)])}
    with pytest.raises(s3ckpt.MismatchError, match="no place in the state: members/#1/weight") as caught:
        checkpoints.restore(state)
    assert state["members"][0].weight.tolist() == [[0, 0]] and not caught.value.partly_written
    checkpoints.restore(state, strict=False)
    assert len(state["members"]) == 1 and "members/#1/weight" in caplog.text
    with pytest.raises(s3ckpt.MismatchError, match="members held modules"):
        checkpoints.restore({"members": nest([])})


def containers():
    return {
        "keys": {
            (0, 1): filled(1),
            0.5: filled(2),
            None: filled(3),
            "": filled(4),
            True: [filled(5)],
            "/": 6,
        },
        "ordered": collections.OrderedDict(b=filled(1), a=filled(2)),
        "default": collections.defaultdict(list, a=[filled(1)]),
        "named": Pair(filled(1), 2),
        "queue": collections.deque([filled(1)], maxlen=4),
        "columns": torch.arange(6.0).view(2, 3).T,
        (1, "top"): filled(8),
    }


@pytest.mark.parametrize("inside", [lambda state: state, lambda state: {"object": Holder(state)}])
def test_keys_types_and_strides_come_back_where_the_fresh_state_has_nothing(checkpoints, inside):
    checkpoints.save(1, inside(containers()))
    state = inside(dict.fromkeys(containers()))
    checkpoints.restore(state)
    read = checkpoints.read()
    for tree in (state["object"].state, read["object"]) if "object" in state else (state, read):
        assert_same(tree, containers())
        assert list(tree["keys"]) == list(containers()["keys"])
        assert (tree["default"].default_factory, tree["queue"].maxlen) == (list, 4)
        assert tree["columns"].stride() == (1, 3)


def test_a_container_of_a_class_of_its_own_is_rebuilt_only_with_leave(checkpoints, caplog):
    checkpoints.save(1, {"batch": Batch(a=filled(1))})
    assert_same(checkpoints.read(allow_pickle=True), {"batch": Batch(a=filled(1))})
    assert not caplog.text
    assert_same(checkpoints.read(), {"batch": {"a": filled(1)}})
    assert "Batch" in caplog.text


def test_a_parameter_that_is_created_is_still_one(checkpoints):
    checkpoints.save(1, {"prompts": [nn.Parameter(filled(1)), filled(2).requires_grad_()]})
    state = {"prompts": []}
    checkpoints.restore(state)
    assert [(type(each), each.requires_grad) for each in state["prompts"]] == [
        (nn.Parameter, True),
        (torch.Tensor, True),
    ]


def test_everyday_data_needs_no_pickle(checkpoints):
    data = {
        "arguments": argparse.Namespace(out=pathlib.Path("/data/run"), rates=(0.1,), stage=Stage.WARMUP),
        "simple": types.SimpleNamespace(pair=Pair(1, range(3))),
        "window": collections.deque([1.5], maxlen=2),
        "counts": collections.defaultdict(int, a=1),
        "times": [
            datetime.datetime.now(datetime.timezone.utc),
            datetime.date(2020, 1, 2),
            datetime.timedelta(1, 2),
        ],
    }
    checkpoints.save(1, data)
    read = checkpoints.read()
    assert_same(read, data)
    assert (read["window"].maxlen, read["counts"]["new"]) == (2, 0)
    arguments = argparse.Namespace(out=None)
    window = collections.deque(maxlen=2)
    checkpoints.restore({"arguments": arguments, "window": window, "times": (times := [])})
    assert [arguments, window, times] == [data[key] for key in ("arguments", "window", "times")]


GENERATORS = {
    "python": (random.Random, lambda generator: generator.gauss(0, 1)),
    "numpy": (numpy.random.default_rng, lambda generator: generator.integers(1 << 30, dtype="u4")),
    "philox": (lambda seed: numpy.random.Generator(numpy.random.Philox(seed)), lambda each: each.random()),
    "legacy": (numpy.random.RandomState, lambda generator: generator.standard_normal()),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_random_generators_go_on_for_whoever_holds_them(checkpoints, kind):
    make, draw = GENERATORS[kind]
    generator, held = make(1), make(2)
    draw(generator)
    checkpoints.save(1, {"rng": generator, "nested": {"rng": generator}})
    nested = make(3)
    checkpoints.restore({"rng": held, "nested": {"rng": nested}})
    draws = [[draw(each) for _ in range(3)] for each in (generator, held, nested, checkpoints.read()["rng"])]
    assert draws == [draws[0]] * 4


def test_anything_picklable_is_taken_with_leave(checkpoints):
    loop = [1]
    loop.append(loop)
    saved = {
        "sparse": torch.eye(2).to_sparse(),
        "deep": torch.ones([1] * 9),
        "keys": {fractions.Fraction(1, 3): filled(1)},
        "loop": loop,
    }
    checkpoints.save(1, saved, allow_pickle=True)
    state = {"sparse": torch.zeros(2, 2).to_sparse(), "deep": None, "keys": {}, "loop": None}
    checkpoints.restore(state, allow_pickle=True)
    assert_same(
        [state["sparse"].to_dense(), state["deep"], state["keys"]],
        [torch.eye(2), saved["deep"], saved["keys"]],
    )
    assert state["loop"][1] is state["loop"]


@pytest.mark.parametrize(
    ("state", "required"),
    [
        ({"model": linear(1), "order": collections.OrderedDict(b=filled(1), a='{"$path":')}, []),
        ({"a": {(1, 2): filled(1)}}, ["python-trees"]),
        ({"a": [pathlib.Path("b")]}, ["python-trees"]),
    ],
)
def test_only_what_the_first_release_cannot_read_is_required(tmp_path, state, required):
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, copy.deepcopy(state))
    (manifest,) = tmp_path.glob("1steps/manifest-*")
    assert json.loads(manifest.read_text())["requires"] == required


def test_damage_found_while_reading_says_that_the_state_is_partly_written(tmp_path):
    with Checkpointer(tmp_path, compression="off") as checkpoints:
        checkpoints.save(1, {"a": torch.rand(1 << 20)}).wait()
        (data,) = tmp_path.glob("1steps/*/data/*")
        data.write_bytes(data.read_bytes()[:-4] + b"oops")
        with pytest.raises(s3ckpt.DamagedError, match="partly written") as caught:
            checkpoints.restore({"a": torch.zeros(1 << 20)})
    assert caught.value.partly_written


def test_what_is_held_inside_plain_lists_and_tuples_stays_the_same_object(checkpoints):
    def make(value):
        return [random.Random(value), ({"best": value}, {value}), [value] * value]

    checkpoints.save(1, {"held": make(2), "version": torch.__version__})
    generator, (best, seen), history = held = make(1)
    best["later"] = 0
    state = {"held": held, "version": None}
    checkpoints.restore(state)
    assert (generator.random(), best, seen, history) == (random.Random(2).random(), {"best": 2}, {2}, [2, 2])
    assert_same(state["version"], torch.__version__)


@pytest.mark.parametrize("beside", [1, filled(1)], ids=["plain", "tensor"])
@pytest.mark.parametrize("items", [([1], []), (fractions.Fraction(1), fractions.Fraction(2))])
def test_a_shared_dict_parts_where_only_its_data_differs(checkpoints, beside, items):
    saved = {key: {"item": item, "beside": beside} for key, item in zip("ab", items, strict=True)}
    checkpoints.save(1, saved, allow_pickle=True)
    state = dict.fromkeys(saved, {"item": [], "beside": beside * 0})
    checkpoints.restore(state, allow_pickle=True)
    assert_same(state, saved)


def test_a_tensor_that_takes_gradients_keeps_its_memory(checkpoints):
    checkpoints.save(1, {"best": filled(1), "prompt": filled(2)})
    prompt = filled(0).requires_grad_()
    state = {"best": prompt.detach(), "prompt": prompt}
    checkpoints.restore(state)
    assert state["prompt"] is prompt
    assert_same(state, {"best": filled(1), "prompt": filled(2)})


@pytest.mark.parametrize("kind", [Run, argparse.Namespace, types.SimpleNamespace])
def test_a_record_is_restored_through_its_attributes(checkpoints, kind):
    inner = Holder({"kept": kind(model=filled(3), best=4)})
    checkpoints.save(1, {"run": kind(model=linear(2), best=filled(1)), "inner": inner, "plain": Run(5)})
    run, inner = kind(model=(model := linear(0)), best=None), Holder({"kept": kind(model=filled(0), best=0)})
    checkpoints.restore(state := {"run": run, "inner": inner, "plain": None})
    assert state["run"] is run and run.model is model and state["plain"] == Run(5)
    assert_same([model.weight.detach(), run.best], [filled(2, 1, 2), filled(1)])
    for made in (inner.state["kept"], checkpoints.read()["inner"]["kept"]):
        assert type(made) is kind
        assert_same(vars(made), {"model": filled(3), "best": 4})
    with pytest.raises(s3ckpt.MismatchError, match="run held modules"):
        checkpoints.restore({"run": kind(model=None, best=None)})


def test_a_subclass_of_dict_keeps_its_type_and_its_attributes(checkpoints, caplog):
    def make(value):
        batch = Batch({"\ud800": filled(value)})
        batch.count, batch.mask = value, filled(value)
        return batch

    checkpoints.save(1, {"batch": make(1), "inner": Holder({"batch": make(2)})})
    assert "the attribute mask of batch is not plain data" in caplog.text
    checkpoints.restore({"batch": (batch := make(0)), "inner": (inner := Holder({"batch": make(0)}))})
    for value, restored in enumerate((batch, inner.state["batch"]), 1):
        assert restored.count == value
        assert_same(restored, make(value))


@dataclasses.dataclass
class Progress:
    step: int
    losses: list


@dataclasses.dataclass(frozen=True)
class Frozen:
    step: int
    losses: list


def test_a_dataclass_of_plain_data_stays_the_same_object(checkpoints):
    checkpoints.save(1, {"run": [Progress(7, [0.5])], "frozen": Frozen(7, [0.5]), "pair": Pair(7, [0.5])})
    progress, frozen, pair = Progress(0, []), Frozen(0, []), Pair(0, [])
    checkpoints.restore(state := {"run": [progress], "frozen": frozen, "pair": pair})
    assert state["run"][0] is progress and progress == Progress(7, [0.5])
    assert (state["frozen"], frozen) == (Frozen(7, [0.5]), Frozen(0, [0.5]))
    assert type(state["pair"]) is Pair and state["pair"] == (7, [0.5]) and state["pair"][1] is pair[1]


def test_an_array_is_filled_in_place_where_it_can_be(checkpoints):
    values = numpy.arange(1.0, 7).reshape(2, 3)
    held = {
        "plain": numpy.zeros((2, 3)),
        "columns": numpy.zeros((3, 2)).T,
        "backwards": numpy.zeros((2, 6))[::-1, ::-2],
    }
    replaced = {
        "shape": numpy.zeros(2),
        "dtype": numpy.zeros((2, 3), int),
        "read-only": numpy.broadcast_to(0.0, (2, 3)),
        "repeating": numpy.lib.stride_tricks.as_strided(numpy.zeros(3), (2, 3), (0, 8)),
    }
    saved = dict.fromkeys(held | replaced, values) | {"scalar": numpy.array(3), "none": numpy.zeros((0, 2))}
    checkpoints.save(1, {"arrays": saved})
    held |= {"scalar": numpy.array(0), "none": numpy.zeros((0, 2))}
    checkpoints.restore(state := {"arrays": held | replaced})
    assert all(state["arrays"][key] is array for key, array in held.items())
    assert all(numpy.array_equal(state["arrays"][key], array) for key, array in saved.items())


def test_an_array_gives_way_to_whatever_shares_its_memory(checkpoints):
    def state(start, shared):
        model, buffer = nn.Linear(2, 1, bias=False), numpy.zeros(3)
        nn.init.constant_(model.weight, start)
        if shared:
            best = model.weight.detach().numpy()
            return {"model": model, "best": best, "copy": best, "a": buffer[:2], "b": buffer[1:]}
        ones = numpy.ones((1, 2), "f")
        return {"model": model, "best": ones, "copy": ones, "a": numpy.full(2, 3.0), "b": numpy.full(2, 4.0)}

    checkpoints.save(1, state(2, shared=False))
    checkpoints.restore(fresh := state(0, shared=True))
    assert fresh.pop("model").weight.tolist() == [[2, 2]]
    assert [array.tolist() for array in fresh.values()] == [[[1, 1]], [[1, 1]], [3, 3], [4, 4]]


@pytest.mark.parametrize("repeat", [lambda t: t[:2].expand(2, 2), lambda t: t.unfold(0, 2, 1)])
def test_a_buffer_that_repeats_its_elements_takes_only_what_it_can_hold(checkpoints, repeat):
    def module(buffer):
        made = nn.Module()
        made.register_buffer("table", buffer)
        return made

    checkpoints.save(1, {"model": module(repeat(torch.arange(3.0)))})
    checkpoints.save(2, {"model": module(torch.arange(4.0).view(2, 2))})
    fresh = module(repeat(torch.zeros(3)))
    with pytest.raises(s3ckpt.MismatchError, match="model/table") as refusal:
        checkpoints.restore({"model": fresh}, 2)
    assert not refusal.value.partly_written and not fresh.table.any()
    checkpoints.restore({"model": fresh}, 1)
    assert_same(fresh.table, repeat(torch.arange(3.0)))
