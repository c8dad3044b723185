"""What Checkpointer takes and gives back, in one process."""

import copy
import fractions
import logging
import math
import random

import numpy
import pytest
import s3ckpt
import torch
from s3ckpt.torch import Checkpointer, PerRank, Shard
from s3ckpt.torch.tensors import DTYPE_NAMES
from torch import nn
from training import Holder, Net, assert_same, copied, local_view, new_state, train


def test_a_save_changes_nothing_and_step_stays_a_tensor(checkpoints):
    state, twin = new_state(), new_state()
    assert train(state, 2) == train(twin, 2)
    checkpoints.save(2, state)
    assert train(state, 1) == train(twin, 1)
    assert_same(local_view(state), local_view(twin))

    for target in (state, new_state(seed=1)):
        checkpoints.restore(target)
        steps = [each["step"] for each in target["optimizer"].state.values()]
        assert_same(steps, [torch.tensor(2.0)] * 10)


@pytest.mark.parametrize(
    "nothing", [{}, {"model": {}, "optimizer": None}, {"model": nn.ReLU(), "more": []}, {"w": torch.empty(0)}]
)
def test_a_state_with_nothing_in_it_pushes_no_checkpoint_out(root, nothing):
    with Checkpointer(root, keep=1) as checkpoints:
        checkpoints.save(1, {"w": torch.ones(1)})
        with pytest.raises(s3ckpt.InvalidError, match="nothing to save"):
            checkpoints.save(2, nothing).wait()
    with s3ckpt.Root(root) as opened:
        assert [item.name for item in opened.list()] == ["1steps"]


def test_a_save_at_step_0_leaves_the_first_update_alone(checkpoints):
    state = new_state()
    checkpoints.save(0, state)
    assert not state["optimizer"].state
    expected = train(new_state(), 3)
    assert train(state, 3) == expected

    assert checkpoints.resume(state) == 0
    assert not state["optimizer"].state
    assert train(state, 3) == expected


def test_state_is_created_only_for_parameters_that_had_some(checkpoints):
    def make():
        model = nn.ModuleDict({"used": nn.Linear(2, 2), "idle": nn.Linear(2, 2)})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    state, fresh = make(), make()
    state["model"]["used"](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    checkpoints.save(1, state)
    checkpoints.restore(fresh)
    assert set(fresh["optimizer"].state) == set(fresh["model"]["used"].parameters())
    assert_same(local_view(fresh), local_view(state))


OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "Adam": {"amsgrad": True, "lr": torch.tensor(0.01), "foreach": False},
    "AdamW": {"fused": True},
    "Adagrad": {},
    "NAdam": {},
    "ASGD": {},
    "RMSprop": {"centered": True},
    "LBFGS": {"max_iter": 3},
    **({"Adafactor": {}} if hasattr(torch.optim, "Adafactor") else {}),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("with_model", [True, False])
def test_each_optimizer_goes_on_exactly(checkpoints, kind, with_model):
    def make():
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        model.scalar = nn.Parameter(torch.tensor(2.0))
        return model, getattr(torch.optim, kind)(model.parameters(), **copy.deepcopy(OPTIMIZERS[kind]))

    def step(model, optimizer):
        def loss():
            optimizer.zero_grad()
            (value := (model(torch.ones(3)) * model.scalar - 1).pow(4).sum()).backward()
            return value

        optimizer.step(loss)

    first, second = make(), make()
    step(*first)
    second[0].load_state_dict(first[0].state_dict())
    states = [{"optimizer": pair[1]} | ({"model": pair[0]} if with_model else {}) for pair in (first, second)]
    checkpoints.save(1, states[0])
    checkpoints.restore(states[1])
    step(*first)
    step(*second)
    assert_same(*(copied([part.state_dict() for part in pair]) for pair in (second, first)))


def test_fp32_moments_of_bf16_weights_are_not_rounded(checkpoints):
    models = [nn.Linear(2, 2, bias=False).bfloat16() for _ in range(2)]
    state, fresh = ({"model": m, "optimizer": torch.optim.SGD(m.parameters(), momentum=0.9)} for m in models)
    state["optimizer"].state[models[0].weight] = {"momentum_buffer": torch.rand(2, 2)}
    checkpoints.save(1, state)
    checkpoints.restore(fresh)
    assert_same(local_view(fresh), local_view(state))


def test_several_optimizers_are_paired_with_their_models_by_parameter(checkpoints):
    def make(reverse):
        models = {"generator": nn.Linear(2, 2), "critic": nn.Linear(2, 2), "head": nn.Linear(2, 2)}
        alpha = nn.Parameter(torch.rand(2))
        groups = [
            {
                "params": list(models["generator"].parameters())[:: -1 if reverse else 1],
                "lr": random.random(),
            },
            {"params": [*models["head"].parameters(), alpha], "lr": random.random()},
        ]
        optimizers = [
            torch.optim.Adam(groups[:: -1 if reverse else 1]),
            torch.optim.Adam(models["critic"].parameters()),
        ]
        return models | {"alpha": alpha, "optimizers": optimizers}

    def by_name(state):
        named = {
            name: p for key in ("generator", "critic", "head") for name, p in state[key].named_parameters(key)
        }
        return {
            name: copied([parameter, optimizer.state[parameter], group["lr"]])
            for name, parameter in (named | {"alpha": state["alpha"]}).items()
            for optimizer in state["optimizers"]
            for group in optimizer.param_groups
            if any(parameter is other for other in group["params"])
        }

    state, fresh = make(False), make(True)
    for optimizer in state["optimizers"]:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            parameter.grad = torch.rand_like(parameter)
        optimizer.step()
    checkpoints.save(1, state)
    checkpoints.restore(fresh)
    assert len(by_name(state)) == 7
    assert_same(by_name(fresh), by_name(state))


def awkward(scale):
    base = torch.arange(24.0).view(2, 3, 4) * scale
    return {
        "tensors": {
            "permuted": base.clone().permute(2, 0, 1),
            "gaps": base.clone()[:, ::2, 1:],
            "scalar": torch.tensor(7.0 * scale),
            "empty": torch.empty(0, 3),
            "conjugate": (torch.tensor([1 + 2j]) * scale).conj(),
            1: torch.full((1,), 1.0 * scale),
            "1": torch.full((1,), 2.0 * scale),
            "#1/%.": torch.full((1,), 3.0 * scale),
        },
        "mixed": [torch.ones(2) * scale, (scale, torch.ones(1) * scale), {}, None],
        "plain": {"pair": (scale, "x"), 3: {}, (1, 2): None, "huge": 10**40 * scale},
        "nan": math.nan if scale else 0.0,
        "none": None if scale else 1,
        "empty": {},
        "raw": b"\0\1" * scale,
        7: scale,
    }


def test_awkward_state_comes_back_as_it_was(checkpoints):
    checkpoints.save(1, awkward(1))
    assert_same(checkpoints.read(1), awkward(1))

    state = awkward(0)
    same_objects = [state["plain"], state["mixed"], *state["tensors"].values()]
    checkpoints.restore(state)
    assert_same(state, awkward(1))
    assert list(map(id, same_objects)) == list(
        map(id, [state["plain"], state["mixed"], *state["tensors"].values()])
    )

    placeholders = dict.fromkeys(state)
    checkpoints.restore(placeholders)
    assert_same(placeholders, awkward(1))


def test_every_dtype_keeps_its_bits(checkpoints):
    noise = torch.randint(256, (32,), dtype=torch.uint8)
    state = {
        name: (noise % 2 if name == "bool" else noise).view(dtype) for dtype, name in DTYPE_NAMES.items()
    }
    checkpoints.save(1, state | {"expanded": torch.arange(3).expand(2, 3)})
    assert_same(checkpoints.read(), state | {"expanded": torch.arange(3).repeat(2, 1)})


def test_tied_weights_stay_tied_and_need_only_one_of_their_names(checkpoints):
    model, fresh = Net(), Net()
    checkpoints.save(1, {"model": model})
    checkpoints.save(2, {"model": {k: v for k, v in model.state_dict().items() if k != "embed.weight"}})
    for step, fresh in ((1, Net()), (2, Net())):
        checkpoints.restore({"model": fresh}, step)
        assert fresh.head.weight is fresh.embed.weight
        assert_same(fresh.state_dict(), model.state_dict())


def test_objects_get_back_what_they_gave_whatever_they_hold_now(checkpoints):
    def make(count):
        held = {
            "order": torch.arange(count),
            "queue": [torch.ones(1)] * count,
            "seen": dict.fromkeys("abc"[:count]),
        }
        return Holder(held | {"best": torch.ones(2) if count == 3 else None})

    for step, (before, after) in enumerate([(1, 3), (3, 1), (0, 2), (2, 0)]):
        checkpoints.save(step, {"loader": make(before), "step": step})
        holder = make(after)
        checkpoints.restore({"loader": holder}, step)
        assert_same(holder.state, make(before).state)


def test_scalers_generators_and_other_random_states(checkpoints):
    def make(seed):
        random.seed(seed)
        return {
            "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**seed),
            "idle scaler": torch.amp.GradScaler("cpu", enabled=False),
            "generator": torch.Generator().manual_seed(seed),
            "rng": PerRank(
                {"python": random.getstate(), "numpy": numpy.random.RandomState(seed).get_state()}
            ),
        }

    state, fresh = make(3), make(4)
    checkpoints.save(1, state)
    checkpoints.restore(fresh)
    assert fresh["scaler"].get_scale() == 8
    assert_same(*(torch.rand(3, generator=each["generator"]) for each in (fresh, state)))
    numpy.testing.assert_equal(fresh["rng"].value, state["rng"].value)


class Hooked(nn.Module):
    """It has a child named like DDP's, extra state, and a state dict that holds a copy."""

    def __init__(self, notes):
        super().__init__()
        self.module = nn.BatchNorm1d(2)
        self.table = torch.rand(2)
        self.notes = notes

    def get_extra_state(self):
        return {"notes": self.notes, "table": self.table.clone()}

    def set_extra_state(self, state):
        self.notes, self.table = state["notes"], state["table"]


def test_modules_load_through_their_own_methods(checkpoints):
    model, fresh = Hooked(["kept"]), Hooked([])
    model.module(torch.rand(4, 2))
    checkpoints.save(1, {"model": nn.DataParallel(nn.Sequential(nn.DataParallel(model)))})
    assert set(checkpoints.read()["model"]) == set(nn.Sequential(model).state_dict())
    checkpoints.restore({"model": nn.Sequential(fresh)})
    assert_same(fresh.state_dict(), model.state_dict())


def older_and_newer():
    def make(**layers):
        model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in layers})
        return {
            "model": model,
            "optimizer": torch.optim.Adam(model.parameters()),
            "config": {"a": len(layers)},
        }

    older, newer = make(body=1, fc=1), make(body=1, head=1, extra=1)
    sum(layer.weight.square().sum() for layer in older["model"].values()).backward()
    older["optimizer"].step()
    newer["config"]["b"] = 5
    return older | {"gone": 1}, newer | {"epoch": 9}


def test_strict_lists_every_difference_before_anything_changes(checkpoints):
    older, newer = older_and_newer()
    checkpoints.save(1, older)
    before = local_view(newer)
    with pytest.raises(
        s3ckpt.MismatchError, match=r"(?s)model/head\.weight.*model/fc\.weight.*rename="
    ) as caught:
        checkpoints.resume(newer)
    names = [
        "model/extra.weight",
        "model/head.weight",
        "optimizer/state/extra.weight",
        "optimizer/state/head.weight",
    ]
    assert sorted(caught.value.missing) == ["config/b", "epoch", *names]
    assert all(name in str(caught.value) for name in caught.value.missing)
    assert_same(local_view(newer), before)


@pytest.mark.parametrize("rename", [{"model/fc": "model/head"}, lambda name: name.replace("fc.", "head.")])
def test_a_rename_carries_the_optimizer_along_and_the_rest_is_reported(checkpoints, rename, caplog):
    older, newer = older_and_newer()
    checkpoints.save(1, older)
    extra = newer["model"]["extra"].weight.detach().clone()
    restored = checkpoints.restore(newer, rename=rename, strict=False)
    assert sorted(restored.missing) == [
        "config/b",
        "epoch",
        "model/extra.weight",
        "optimizer/state/extra.weight",
    ]
    assert restored.unused == ("gone",)
    assert "model/extra.weight" in caplog.text

    old, new = older["model"]["fc"].weight, newer["model"]["head"].weight
    assert_same([new, newer["optimizer"].state[new]], [old, older["optimizer"].state[old]])
    assert_same(
        [newer["model"]["extra"].weight.detach(), newer["config"], newer["epoch"]],
        [extra, {"a": 2, "b": 5}, 9],
    )
    assert len(newer["optimizer"].state) == 2


def test_top_level_keys_can_be_renamed_and_left_out(checkpoints):
    state, fresh = new_state(), new_state(seed=1)
    train(state, 1)
    checkpoints.save(1, {"net": state["model"], "adam": state["optimizer"], "other": 1})
    fresh = {key: fresh[key] for key in ("model", "optimizer")}
    assert checkpoints.restore(fresh, rename={"net": "model", "adam": "optimizer"}).unused == ("other",)
    assert_same(local_view(fresh), local_view({key: state[key] for key in fresh}))
    with pytest.raises(s3ckpt.InvalidError, match="rename gives both"):
        checkpoints.restore(fresh, rename={"net/gain": "model/x", "other": "model/x"})


def test_a_smaller_model_is_refused_unless_not_strict(checkpoints):
    checkpoints.save(1, {"model": nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))})
    smaller = {"model": nn.Sequential(nn.Linear(1, 1))}
    with pytest.raises(s3ckpt.MismatchError, match="not in the module: model/1.bias, model/1.weight"):
        checkpoints.restore(smaller)
    assert checkpoints.restore(smaller, strict=False).unused == ("model/1.bias", "model/1.weight")


def test_shapes_must_match_and_dtypes_convert_only_when_asked(checkpoints):
    checkpoints.save(1, {"a": torch.ones(2), "b": torch.full((2,), 1.5), "c": 3})
    wrong = {"a": torch.zeros(3), "b": torch.zeros(2).bfloat16(), "c": torch.zeros(1)}
    with pytest.raises(
        s3ckpt.MismatchError, match=r"a has the shape \(3,\).*\n.*b is bf16.*\n.*c is a tensor"
    ):
        checkpoints.restore(wrong, strict=False)
    checkpoints.restore({"b": wrong["b"]}, cast=True)
    assert_same(wrong["b"], torch.full((2,), 1.5).bfloat16())


def test_pickle_needs_leave_to_save_and_again_to_load(checkpoints):
    state = {"data": {"share": fractions.Fraction(1, 3)}, "epoch": 2}
    with pytest.raises(s3ckpt.UnsupportedError, match=r"data\['share'\] is a fractions.Fraction"):
        checkpoints.save(1, state)
    checkpoints.save(1, state, allow_pickle=True)
    for load in (checkpoints.read, lambda: checkpoints.restore({"data": None})):
        with pytest.raises(s3ckpt.UnsupportedError, match="data was pickled"):
            load()
    assert checkpoints.read(1, ["epoch"]) == {"epoch": 2}
    assert checkpoints.read(allow_pickle=True) == state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (nn.Linear(1, 1), "the state is a dict"),
        ({".s3ckpt": 1}, "s3ckpt's own"),
        ({"a": {torch.ones(1): torch.ones(1)}}, "a key of a is a tensor"),
        ({"a": [torch.ones(1, device="meta")]}, "a/#0 is on the meta device"),
        ({"a": torch.eye(2).to_sparse()}, "a is sparse"),
        ({"a": torch.ones([1] * 9)}, "a has 9 dimensions"),
        ({"a": nn.LazyLinear(1)}, "not initialized"),
        ({"a": Shard(torch.ones(3), [4], [2])}, r"a: a Shard of \(3,\) at \(2,\) lies outside \(4,\)"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_next_save_works(checkpoints, state, message):
    with pytest.raises(ValueError, match=message):
        checkpoints.save(1, state)
    assert checkpoints.save(1, {"a": 1}).wait().step == 1


def test_read_takes_keys_at_any_depth(checkpoints):
    state = new_state() | {"config": {"sizes": [4, 5]}}
    checkpoints.save("final", state)
    expected = {"model/gain": state["model"].gain.detach(), "config/sizes/#1": 5, "step": 0}
    assert_same(checkpoints.read("final", list(expected)), expected)
    with pytest.raises(s3ckpt.MismatchError, match="final has no model/loss, epoch"):
        checkpoints.read("final", ["model/loss", "epoch"])


def test_absent_checkpoints(checkpoints):
    assert checkpoints.resume({"a": 1}) is None
    checkpoints.save(1, {"a": 1})
    for step in (2, "final"):
        with pytest.raises(FileNotFoundError):
            checkpoints.restore({"a": 1}, step)
    with pytest.raises(s3ckpt.InvalidError, match="-1"):
        checkpoints.restore({"a": 1}, -1)


def test_an_existing_step_is_refused_skipped_or_replaced(checkpoints):
    checkpoints.save(1, {"a": 1}).wait()
    with pytest.raises(FileExistsError):
        checkpoints.save(1, {"a": 2}).wait()
    assert checkpoints.save(1, {"a": 3}, if_exists="skip").wait().skipped
    assert checkpoints.read() == {"a": 1}
    checkpoints.save(1, {"a": 4}, if_exists="replace")
    assert checkpoints.read() == {"a": 4}


def test_metrics_listing_pins_and_pruning(root):
    with Checkpointer(
        root, keep=s3ckpt.Policy(keep=2, keep_best=1, metric="loss"), template="step-{step}"
    ) as saver:
        for step, loss in enumerate([3.0, 1.0, math.nan, 5.0, 4.0, 2.0]):
            saver.save(step, {"a": step}, metrics={"loss": torch.tensor(loss), "tag": "x"})
            if step == 2:
                saver.pin(2)
        saver.save("final", {"a": 9})
        saver.wait()
        items = {item.name: item for item in saver.list()}
        assert set(items) == {"step-1", "step-2", "step-4", "step-5", "final"}
        assert (items["step-1"].metadata, items["step-1"].state) == ({"loss": 1.0, "tag": "x"}, "committed")
        assert items["step-2"].pinned and math.isnan(items["step-2"].metadata["loss"])

        saver.unpin(2)
        saver.remove("final")
        doomed = [item.step for item in saver.prune(2, dry_run=True) if item.deleted]
        assert doomed == [item.step for item in saver.prune(2) if item.deleted] == [1, 2]
        assert [item.step for item in saver.list()] == [4, 5]


def test_after_a_rewind_the_latest_is_on_the_new_timeline(checkpoints):
    for step in (5, 11):
        checkpoints.save(step, {"a": step})
    state = {"a": 0}
    assert checkpoints.restore(state, 5, rewind=True).step == state["a"] == 5
    checkpoints.save(6, {"a": 6})
    assert checkpoints.resume(state) == state["a"] == 6


def test_reports_give_sizes_and_times_and_are_logged(checkpoints, caplog):
    caplog.set_level(logging.INFO, "s3ckpt")
    state = {"a": torch.rand(1000)}
    checkpoints.reserve(state)
    save = checkpoints.save(3, state, name="best", blocking=True)
    assert save.done()
    for report in (save.report, checkpoints.restore(state, "best").report):
        assert (report.name, report.step, report.bytes) == ("best", 3, 4000)
        assert report.requests > 0 and report.seconds > 0
        assert str(report) in caplog.text
