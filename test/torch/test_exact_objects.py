"""Modules, optimizers and schedulers end up with exactly what was saved, whatever their own loading does."""

import collections
import itertools
import warnings

import numpy
import pytest
import s3ckpt
import torch
from s3ckpt.torch import PerRank
from torch import nn
from torch.optim import lr_scheduler
from training import Holder, assert_same, copied

Pair = collections.namedtuple("Pair", "left right")
TICKS = itertools.count()


def two_layers():
    return nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 1, bias=False)})


def step(state):
    for group in state["optimizer"].param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    state["optimizer"].step()
    if "scheduler" in state:
        state["scheduler"].step()


def grouped(order, schedule=None):
    model, rates = two_layers(), {"body": 0.001, "head": 0.1}
    optimizer = torch.optim.SGD([{"params": model[key].parameters(), "lr": rates[key]} for key in order])
    return {"model": model, "optimizer": optimizer} | ({"scheduler": schedule(optimizer)} if schedule else {})


SCHEDULES = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (epoch + 1)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, [group["lr"] for group in optimizer.param_groups], 10
    ),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.LambdaLR(optimizer, lambda _: 2)], [2]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_scheduler_follows_groups_that_have_changed_places(checkpoints, schedule, caplog):
    old, new = (grouped(order, SCHEDULES[schedule]) for order in (["body", "head"], ["head", "body"]))
    step(old)
    checkpoints.save(1, old)
    checkpoints.restore(new)
    assert "other positions" in caplog.text
    for _ in range(4):
        step(old)
        step(new)
    assert_same(new["model"].state_dict(), old["model"].state_dict())


class OwnSchedule(Holder):
    def __init__(self, optimizer):
        super().__init__({"peaks": [group["lr"] for group in optimizer.param_groups]})
        self.optimizer = optimizer


def test_a_scheduler_that_cannot_follow_is_refused(checkpoints):
    checkpoints.save(1, grouped(["body", "head"], OwnSchedule))
    with pytest.raises(s3ckpt.MismatchError, match="scheduler goes by the positions.*List the groups"):
        checkpoints.restore(grouped(["head", "body"], OwnSchedule))


@pytest.mark.parametrize("in_new_group", [True, False])
def test_parameters_that_the_optimizer_gained_are_not_dropped(checkpoints, in_new_group):
    old, new = grouped(["head"]), grouped(["head"])
    if in_new_group:
        old["optimizer"].add_param_group({"params": old["model"]["body"].parameters()})
    else:
        old["optimizer"].param_groups[0]["params"] += old["model"]["body"].parameters()
    checkpoints.save(1, old)
    before = copied(new["model"].state_dict())
    message = "(?s)param_groups/#1.*add_param_group" if in_new_group else "lacks the parameters body.weight"
    with pytest.raises(s3ckpt.MismatchError, match=message):
        checkpoints.restore(new)
    assert_same(copied(new["model"].state_dict()), before)


def test_whoever_holds_a_part_of_the_optimizer_stays_connected(checkpoints):
    def make(rate):
        model, rate = two_layers(), torch.tensor(rate)
        return {
            "model": model,
            "optimizer": torch.optim.Adam(model.parameters(), lr=rate, foreach=False),
        }, rate

    old, _ = make(0.5)
    step(old)
    checkpoints.save(1, old)
    new, rate = make(0.125)
    step(new)
    optimizer = new["optimizer"]

    def parts():
        moments = optimizer.state[new["model"]["head"].weight]
        groups = optimizer.param_groups
        return [groups, groups[0], groups[0]["lr"], optimizer.state, moments["exp_avg"], moments["step"]]

    before = parts()
    checkpoints.restore(new)
    assert list(map(id, parts())) == list(map(id, before))
    assert optimizer.param_groups[0]["lr"] is rate and rate.item() == 0.5


def test_groups_that_share_a_rate_tensor_get_the_rates_that_were_saved(checkpoints):
    checkpoints.save(1, with_rates([torch.tensor(0.5), torch.tensor(0.25)]))
    new = with_rates([torch.tensor(1.0)] * 2)
    checkpoints.restore(new)
    assert [group["lr"].item() for group in new["optimizer"].param_groups] == [0.5, 0.25]


def with_rates(rates):
    model = two_layers()
    groups = [
        {"params": layer.parameters(), "lr": rate} for layer, rate in zip(model.values(), rates, strict=True)
    ]
    return {"model": model, "optimizer": torch.optim.SGD(groups)}


def odd_state():
    count = torch.tensor(3)
    return {
        "text": "left",
        "mask": torch.tensor([True, False]),
        "columns": torch.rand(2, 2).T,
        "sliced": torch.rand(2, 5)[:, :2],
        "nested": {"double": torch.rand(2, dtype=torch.float64), "names": ["a", "b"]},
        "window": collections.deque([torch.rand(1)], maxlen=3),
        "pair": Pair(1, torch.rand(1)),
        "array": numpy.float32(2),
        "span": range(3),
        "shape": torch.Size([2]),
        "count": count,
        "same count": count,
        (0, 1): torch.rand(1),
    }


class Wrapping:
    def __init__(self, optimizer):
        self.inner = [optimizer]

    def state_dict(self):
        return {"inner": self.inner[0].state_dict()}

    def load_state_dict(self, state):
        self.inner[0].load_state_dict(state["inner"])


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapping])
def test_the_loader_casts_and_stringifies_nothing(checkpoints, wrap):
    models = [nn.Linear(2, 2, bias=False).bfloat16() for _ in range(2)]
    old, new = (torch.optim.SGD(model.parameters()) for model in models)
    saved = old.state[models[0].weight] = odd_state()
    checkpoints.save(1, {"model": models[0], "optimizer": wrap(old)})
    checkpoints.restore({"model": models[1], "optimizer": wrap(new)})
    state = new.state[models[1].weight]
    assert_same(state, saved)
    assert [state[key].stride() for key in ("columns", "sliced")] == [(1, 2), (5, 1)]
    assert state["window"].maxlen == 3 and state["count"] is state["same count"]


def test_a_module_inside_another_object_is_cast_only_when_asked(checkpoints):
    old, new = nn.Linear(2, 2), nn.Linear(2, 2).bfloat16()
    checkpoints.save(1, {"app": Wrapping(old)})
    with pytest.raises(s3ckpt.MismatchError, match="app/inner/weight is bf16, but was saved as f32"):
        checkpoints.restore({"app": Wrapping(new)})
    checkpoints.restore({"app": Wrapping(new)}, cast=True)
    assert_same(new.state_dict(), old.bfloat16().state_dict())


def test_state_follows_its_parameter_into_another_memory_format(checkpoints):
    old, new = (
        {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        for model in (nn.Conv2d(2, 3, 2), nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last))
    )
    step(old)
    checkpoints.save(1, old)
    checkpoints.restore(new)
    weight = new["model"].weight
    assert new["optimizer"].state[weight]["exp_avg"].stride() == weight.stride()
    assert_same(new["optimizer"].state_dict(), old["optimizer"].state_dict())


def test_going_back_removes_what_a_group_has_gained(checkpoints):
    state = grouped(["body", "head"])
    checkpoints.save(0, state)
    state["optimizer"].param_groups[0]["step"] = 7
    checkpoints.restore(state)
    assert "step" not in state["optimizer"].param_groups[0]


class Forgetful(torch.optim.SGD):
    count = 0

    def state_dict(self):
        return super().state_dict() | {"count": self.count}


class Failing(Holder):
    def load_state_dict(self, state):
        raise KeyError("position")


def test_a_load_that_fails_or_drops_something_says_that_the_state_is_partly_written(checkpoints, caplog):
    def make():
        model = two_layers()
        return {"model": model, "optimizer": Forgetful(model.parameters()), "loader": Failing({"a": 1})}

    old = make()
    old["optimizer"].count = 3
    checkpoints.save(1, old)
    new = make()
    loader = {"loader": new.pop("loader")}
    for state, message in (
        (new, "did not take optimizer/count"),
        (loader, "loader failed: KeyError: 'position'"),
    ):
        with pytest.raises(s3ckpt.MismatchError, match=f"{message}.*partly written"):
            checkpoints.restore(state)
    checkpoints.restore(new, strict=False)
    assert "optimizer/count" in caplog.text


def test_lazy_modules_take_their_shapes_from_the_checkpoint(checkpoints):
    def make():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = nn.Sequential(nn.LazyLinear(200), nn.LazyBatchNorm1d())
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    old, new = make(), make()
    assert checkpoints.resume(new) is None
    old["model"](torch.rand(4, 100))
    step(old)
    checkpoints.save(1, old)
    checkpoints.restore(new)
    step(old)
    step(new)
    assert_same(*([part.state_dict() for part in state.values()] for state in (new, old)))


class Growing(nn.Module):
    """Its loading resizes a buffer in place, and puts a new parameter in the place of the old."""

    def __init__(self, rows):
        super().__init__()
        self.register_buffer("seen", torch.rand(rows))
        self.register_buffer("rows", torch.tensor(rows))
        self.table = nn.Parameter(torch.rand(rows, 2))
        self.other = nn.Linear(2, 2)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen.resize_(int(state[f"{prefix}rows"]))
        self.table = nn.Parameter(torch.empty_like(state[f"{prefix}table"]))
        super()._load_from_state_dict(state, prefix, *rest)


def growing(rows):
    model = nn.DataParallel(nn.Sequential(Growing(rows)))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def test_a_module_may_resize_itself_and_its_optimizer_follows(checkpoints):
    old, new = growing(20_000), growing(1)
    step(old)
    checkpoints.save(1, old)
    checkpoints.restore(new)
    step(old)
    step(new)
    assert_same(*([part.state_dict() for part in state.values()] for state in (new, old)))


def test_a_mismatch_beside_a_module_that_resizes_itself_changes_nothing(checkpoints):
    checkpoints.save(1, {"model": nn.Sequential(Growing(5))})
    model = nn.Sequential(Growing(1))
    model[0].other = nn.Linear(2, 3)
    before, table = copied(model.state_dict()), model[0].table
    with pytest.raises(s3ckpt.MismatchError, match=r"model/0.other.weight has the shape \(3, 2\)") as caught:
        checkpoints.restore({"model": model})
    assert_same(copied(model.state_dict()), before)
    assert model[0].table is table and not caught.value.partly_written


def test_a_load_hook_may_rename_but_not_drop(checkpoints):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        old = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)))
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    checkpoints.save(1, {"model": old})
    assert checkpoints.restore({"model": new}).unused == ()
    assert_same(new(torch.ones(2)), old(torch.ones(2)))

    checkpoints.save(2, {"model": nn.Linear(2, 2)})
    deaf = nn.Linear(2, 2, bias=False)
    deaf._register_load_state_dict_pre_hook(lambda state, *_: state.pop("bias"))
    with pytest.raises(s3ckpt.MismatchError, match="not in the module: model/bias"):
        checkpoints.restore({"model": deaf})


def test_an_entry_that_a_module_saves_and_cannot_load_is_named(checkpoints):
    def make(scale):
        model = nn.Linear(1, 1)
        model._register_state_dict_hook(lambda _, state, *rest: state.update(scale=torch.tensor(scale)))
        return {"model": model}

    checkpoints.save(1, make(2.0))
    checkpoints.restore(make(2.0))
    with pytest.raises(s3ckpt.MismatchError, match="did not take model/scale.*partly written"):
        checkpoints.restore(make(3.0))


@pytest.mark.parametrize("view", [lambda model: model, nn.Module.state_dict])
def test_placeholders_for_weights_are_neither_saved_nor_filled(checkpoints, view):
    """DeepSpeed ZeRO-3 leaves its parameters like this."""
    model = nn.Sequential(nn.Linear(2, 2))
    checkpoints.save(1, {"model": model}).wait()
    for number, parameter in enumerate(model.parameters()):
        parameter.ds_id, parameter.ds_shape, parameter.data = number, parameter.shape, torch.empty(0)
    for call in (lambda state: checkpoints.save(2, state), checkpoints.restore):
        with pytest.raises(s3ckpt.UnsupportedError, match="model/0.weight is a placeholder.*ZeRO-3"):
            call({"model": view(model)})


class Copying(Holder):
    """It takes only "kept", and a tensor by copying it."""

    def state_dict(self):
        return self.state | {"clock": next(TICKS)}

    def load_state_dict(self, state):
        self.state["kept"].copy_(state["kept"])


@pytest.mark.parametrize(
    ("fresh", "name"),
    [
        ({"kept": torch.zeros(1), "ignored": 0}, "ignored"),
        ({"kept": torch.zeros(1, dtype=torch.bfloat16), "ignored": 1}, "kept"),
        ({"kept": torch.zeros(4), "ignored": 1}, "kept"),
        ({"kept": torch.zeros(1)}, "ignored"),
    ],
)
def test_any_object_must_take_what_it_is_given_but_a_clock_only_warns(checkpoints, fresh, name, caplog):
    checkpoints.save(1, {"meter": Copying({"kept": torch.ones(1), "ignored": 1})})
    with pytest.raises(s3ckpt.MismatchError, match=f"did not take meter/{name} as saved.*partly written"):
        checkpoints.restore({"meter": Copying(fresh)})
    checkpoints.restore({"meter": (meter := Copying({"kept": torch.zeros(1), "ignored": 1}))})
    assert meter.state["kept"].item() == 1 and "meter/clock" in caplog.text


def test_state_that_goes_to_an_object_of_another_class_brings_a_warning(checkpoints, caplog):
    old, new = grouped(["head"]), grouped(["head"])
    new["optimizer"] = torch.optim.Adam(new["model"]["head"].parameters())
    checkpoints.save(1, old)
    checkpoints.restore(new)
    assert "was saved by the class SGD, and restored into Adam: optimizer" in caplog.text


def doubles(model):
    model._register_load_state_dict_pre_hook(lambda state, *_: state.update(bias=state["bias"] * 2))


def zeroes(model):
    @model.register_load_state_dict_post_hook
    def hook(module, _keys):
        module.bias.data.zero_()


@pytest.mark.parametrize("hook", [doubles, zeroes])
def test_a_load_hook_that_alters_a_parameter_is_caught(checkpoints, hook):
    checkpoints.save(1, {"model": nn.Linear(2, 2)})
    hook(model := nn.Linear(2, 2))
    with pytest.raises(s3ckpt.MismatchError, match="did not take model/bias as saved.*partly written"):
        checkpoints.restore({"model": model})


class Trainer:
    def __init__(self, model, optimizer):
        self.parts = {"model": model, "optimizer": optimizer}

    def state_dict(self):
        return {key: part.state_dict() for key, part in self.parts.items()}

    def load_state_dict(self, state):
        for key, part in self.parts.items():
            part.load_state_dict(state[key])


@pytest.mark.parametrize(
    ("kind", "arrange"),
    [
        (torch.optim.LBFGS, lambda model, optimizer: {"model": model, "optimizer": optimizer}),
        (torch.optim.Adam, lambda model, optimizer: {"model": model.state_dict(), "optimizer": optimizer}),
        (torch.optim.Adam, lambda model, optimizer: {"trainer": Trainer(model, optimizer)}),
    ],
    ids=["joined state", "no module", "inside an object"],
)
def test_state_that_goes_by_position_is_refused_when_parameters_have_moved(checkpoints, kind, arrange):
    def make(direction):
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        optimizer = kind(list(model.parameters())[::direction])
        optimizer.step(lambda: (loss := model(torch.ones(2)).square().sum()).backward() or loss)
        return arrange(model, optimizer), optimizer

    (old, saved), (new, restored) = make(1), make(1)
    checkpoints.save(1, old)
    checkpoints.restore(new)
    assert_same(restored.state_dict(), saved.state_dict())
    with pytest.raises(s3ckpt.MismatchError, match="by the positions of its parameters.*List them"):
        checkpoints.restore(make(-1)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Wrapping(nn.LazyLinear(2)),
        lambda: torch.jit.script(nn.Linear(3, 2)),
    ],
    ids=["lazy inside an object", "TorchScript"],
)
def test_modules_in_other_forms_come_back(checkpoints, make):
    old, new = make(), make()
    getattr(old, "inner", [old])[0](torch.ones(3))
    checkpoints.save(1, {"model": old})
    checkpoints.restore({"model": new})
    assert_same(new.state_dict(), old.state_dict())


class Scaling(Holder):
    """It gives its total times one factor, and multiplies what it takes by another, in place."""

    def __init__(self, total, gives, takes):
        self.total, self.gives, self.takes = total, gives, takes

    def state_dict(self):
        return {"total": self.total * self.gives}

    def load_state_dict(self, state):
        state["total"].data.mul_(self.takes)
        self.total = state["total"]


class ScalingModule(nn.Module):
    def __init__(self, total, gives, takes):
        super().__init__()
        self.register_buffer("total", total)
        self.gives, self.takes = gives, takes

    def _save_to_state_dict(self, state, prefix, _keep_vars):
        state[f"{prefix}total"] = self.total * self.gives

    def _load_from_state_dict(self, state, prefix, *_):
        self.total = state[f"{prefix}total"].data.mul_(self.takes)


@pytest.mark.parametrize("kind", [Scaling, ScalingModule])
@pytest.mark.parametrize("size", [1, 1021 * 32])
def test_a_loader_may_compute_in_place_if_it_then_gives_what_was_saved(checkpoints, kind, size):
    checkpoints.save(1, {"meter": kind(torch.ones(size), 2, 0.5)})
    checkpoints.restore({"meter": (fresh := kind(torch.zeros(size), 2, 0.5))})
    assert_same(fresh.total, torch.ones(size))
    for factor in (2, -1):
        with pytest.raises(s3ckpt.MismatchError, match="did not take meter/total as saved"):
            checkpoints.restore({"meter": kind(torch.zeros(size), 1, factor)})


def test_a_loader_that_merges_may_not_keep_what_was_not_saved(checkpoints):
    class Merging(Holder):
        def load_state_dict(self, state):
            self.state["counts"].update(state["counts"])

    checkpoints.save(1, {"seen": Merging({"counts": {3: 1}})})
    with pytest.raises(s3ckpt.MismatchError, match="did not take seen/counts/#4 as saved"):
        checkpoints.restore({"seen": Merging({"counts": {3: 2, 4: 1}})})


def test_what_one_loader_does_to_other_items_is_undone_or_named(checkpoints):
    class Meddling(Holder):
        def __init__(self, meddle):
            self.state, self.meddle = {"step": 1}, meddle

        def load_state_dict(self, _state):
            self.meddle()

    def meddle():
        optimizer.param_groups[0]["lr"].fill_(9)
        optimizer.param_groups[0]["momentum"] = 9
        torch.rand(1, generator=generator)
        legacy.rand()
        history.append(9)

    model, generator, legacy, history = nn.Linear(1, 1), torch.Generator(), numpy.random.RandomState(1), [1]
    optimizer, counter = torch.optim.SGD(model.parameters(), torch.tensor(0.5)), Holder({"n": torch.ones(1)})
    state = {"model": model, "optimizer": optimizer, "data": [generator, legacy, history], "counter": counter}
    checkpoints.save(1, state | {"z": Meddling(None)})
    draws = torch.rand(1, generator=generator), legacy.rand()
    checkpoints.restore(state | {"z": Meddling(meddle)})
    assert (torch.rand(1, generator=generator), legacy.rand()) == draws and history == [1]
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.5, 0)
    with pytest.raises(s3ckpt.MismatchError, match="did not take counter/n as saved"):
        checkpoints.restore(state | {"z": Meddling(lambda: counter.state["n"].zero_())})


def test_extra_state_must_be_taken_and_may_differ_by_rank(checkpoints):
    class Giving(nn.Module):
        def __init__(self, steps):
            super().__init__()
            self.steps = steps

        def get_extra_state(self):
            return {"steps": self.steps}

    class Marking(Giving):
        def get_extra_state(self):
            return {"steps": PerRank(self.steps)}

        def set_extra_state(self, state):
            self.steps = state["steps"].value

    checkpoints.save(1, {"giving": Giving(5), "marking": Marking(5)})
    checkpoints.restore({"marking": (fresh := Marking(0))})
    assert fresh.steps == 5
    with pytest.raises(s3ckpt.MismatchError, match="did not take giving/_extra_state/steps as saved"):
        checkpoints.restore({"giving": Giving(0)})
