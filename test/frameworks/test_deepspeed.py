import gc
import logging
import os
import sys

import deepspeed
import pytest
import s3ckpt
import torch
import torch.distributed as dist
from courses import (
    EVERY,
    LAST,
    assert_equal,
    fully_sharded,
    llama,
    tokens,
    whole_state,
    without_masters,
    writers_of,
    zero_config,
)
from s3ckpt.torch import Checkpointer
from transformers import AutoModelForCausalLM

SCHEDULER = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 5}}}
#: The scale doubles every other step, and overflows in between.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 15, "loss_scale_window": 1, "hysteresis": 1}}
WIDE_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}


def adam(model):
    groups = [
        [p for p in model.parameters() if (len(getattr(p, "ds_shape", p.shape)) > 1) == wide]
        for wide in (1, 0)
    ]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=0.01)


def engine_of(model, config, optimizer=None):
    return deepspeed.initialize(model=model, optimizer=optimizer or adam(model), config=config)[0]


def train_step(engine, step):
    for micro in range(engine.gradient_accumulation_steps()):
        batch = tokens(100 * step + 10 * micro + dist.get_rank())
        loss = engine(batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        # After a first step, safe_get_full_optimizer_state would find the state of the first group only.
        engine.optimizer._relink_hp_params_optimizer_state()
    return loss.item()


def run(root, watch, config):
    with Checkpointer(root) as checkpoints:
        engine = engine_of(llama(seed=len(checkpoints.list())), config | SCHEDULER)
        for step in range((checkpoints.resume({"model": engine}) or 0) + 1, LAST + 1):
            watch(step, train_step(engine, step))
            if step % EVERY == 0:
                checkpoints.save(step, {"model": engine})
    counters = (engine.global_steps, engine.global_samples, engine.skipped_steps, engine.get_lr())
    return whole_state(engine) | {("engine", "counters"): (*counters, engine.optimizer.loss_scale)}


@pytest.mark.parametrize(
    ("config", "others"),
    [
        (zero_config(1, "bf16"), [(3, zero_config(3, "bf16"))]),
        (
            # Without the alignment, DeepSpeed's own gathering for the comparison ignores the round robin.
            zero_config(2, round_robin_gradients=True, parameter_alignment=True)
            | FP16
            | {"gradient_accumulation_steps": 2},
            [(1, zero_config(1) | FP16), (3, zero_config(3) | FP16)],
        ),
        (zero_config(3, "bf16"), [(3, zero_config(2, "bf16", parameter_alignment=True))]),
        (zero_config(3), [(3, zero_config(1))]),
    ],
    ids=["1-bf16", "2-fp16", "3-bf16", "3-fp32"],
)
def test_zero_resumes_exactly_and_on_another_world_size_and_stage(course, config, others):
    final = course.killed_and_resumed(2, run, config)
    if "fp16" in config:
        _, _, skipped, _, scale = final["engine", "counters"]
        assert 0 < skipped < LAST - 1 and scale != 2**15
    moments = (f"optimizer/state/{name}/exp_avg" for name, kind in final if kind == "exp_avg")
    assert writers_of(course.root, *moments) == {0, 1}
    for world, other in others:
        course.resized(world, final, run, other)


def offloaded(root, stage):
    """DeepSpeed chooses its own Adam for this, which has a part in C++."""
    config = zero_config(stage, "bf16", offload_optimizer={"device": "cpu"}) | SCHEDULER
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01}}
    first, second = (
        deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
        for model in (llama(0), llama(1))
    )
    assert type(first.basic_optimizer).__name__ == "DeepSpeedCPUAdam"
    train_step(first, 1)
    with Checkpointer(root) as checkpoints:
        checkpoints.save(stage, {"model": first})
        checkpoints.restore({"model": second}, stage)
    del checkpoints
    gc.collect()
    for step in (2, 3):
        assert train_step(second, step) == train_step(first, step)
    assert_equal(whole_state(second), whole_state(first))


@pytest.mark.parametrize("stage", [2, 3])
def test_an_offloaded_optimizer_goes_on_after_a_save_and_a_restore(course, build, monkeypatch, stage):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(build / "deepspeed"))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # It has ninja.
    deepspeed.ops.op_builder.CPUAdamBuilder().load()  # The first time, this compiles for a minute.
    course.on(2, offloaded, course.root, stage)


class Odd(torch.nn.Module):
    """It has a scalar, a frozen layer, a buffer, and a parameter that is smaller than the world."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.scale = torch.nn.Parameter(torch.rand(()))
        self.frozen = torch.nn.Linear(3, 5).requires_grad_(False)
        self.last = torch.nn.Linear(5, 1)
        self.register_buffer("seen", torch.rand(2))

    def forward(self, step):
        inputs = torch.rand(4, 3, generator=torch.Generator().manual_seed(step)).to(self.last.weight.dtype)
        return (self.scale * self.last(self.frozen(inputs))).square().mean() * self.seen.sum()


class Meddling(torch.optim.lr_scheduler.StepLR):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.optimizer.param_groups[0]["lr"] = 0


def odd_engine(seed, config):
    model = Odd(seed)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
    scheduler = Meddling(optimizer, 1, 0.9)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def odd_losses(engine, steps):
    losses = []
    for step in steps:
        losses.append(engine(step))
        engine.backward(losses[-1])
        engine.step()
    return [loss.item() for loss in losses]


def every_wrapper(root):
    kinds = []
    configs = [
        zero_config(0) | {"gradient_clipping": 0},
        zero_config(0, "bf16"),
        zero_config(1, "bf16") | WIDE_GRADIENTS,
    ]
    for index, config in enumerate([*configs, zero_config(2, "bf16"), zero_config(3, "bf16")]):
        first, second = odd_engine(0, config), odd_engine(1, config)
        kinds.append(type(first.optimizer).__name__)
        odd_losses(first, [1, 2])
        odd_losses(second, [7])  # It has state and gathered weights of its own, which must give way.
        with Checkpointer(root) as checkpoints:
            checkpoints.save(index, {"actor": first, "own": first.optimizer}, blocking=True)
            checkpoints.restore({"actor": second, "own": second.optimizer})
            assert checkpoints.restored.unused == ()
        assert odd_losses(second, [3, 4, 5]) == odd_losses(first, [3, 4, 5]), kinds
        assert (second.micro_steps, second.get_lr()) == (first.micro_steps, first.get_lr())
    return kinds


def test_every_kind_of_engine_goes_on_exactly_in_a_running_process(course):
    assert course.on(2, every_wrapper, course.root)[0] == [
        "AdamW",
        "FP16_UnfusedOptimizer",
        "BF16_Optimizer",
        "DeepSpeedZeroOptimizer",
        "DeepSpeedZeroOptimizer_Stage3",
    ]


def fsdp_step(model, optimizer, step):
    batch = tokens(100 * step + dist.get_rank())
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def exchange(root):
    engine, model = engine_of(llama(0), zero_config(3) | {"gradient_clipping": 0}), fully_sharded(llama(1))
    optimizer = adam(model)
    train_step(engine, 1)
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"model": engine})
        checkpoints.restore({"model": model, "optimizer": optimizer})
        assert_equal(whole_state(model, optimizer), without_masters(whole_state(engine)))
        for step in (2, 3, 4):
            assert fsdp_step(model, optimizer, step) == pytest.approx(train_step(engine, step), rel=1e-5)
        assert {state["step"].item() for state in optimizer.state.values()} == {4}

        checkpoints.save(4, {"model": model, "optimizer": optimizer})
        back = engine_of(llama(2), zero_config(3) | {"gradient_clipping": 0})
        assert checkpoints.restore({"model": back}).missing == ("deepspeed",)
        expected = whole_state(model, optimizer)
        assert_equal(without_masters(whole_state(back)), expected)

        # In bf16 the masters take the saved weights unrounded. Stale ones would undo the restore at a step.
        narrow = engine_of(llama(3), zero_config(2, "bf16"))
        with pytest.raises(s3ckpt.MismatchError, match="cast=True"):
            checkpoints.restore({"model": narrow})
        checkpoints.restore({"model": narrow}, cast=True)
        for (name, kind), value in whole_state(narrow).items():
            source = expected[name, "weight" if kind == "master" else kind]
            assert torch.equal(value, source.to(value.dtype)), (name, kind)
        for step in (5, 6):
            assert train_step(back, step) == pytest.approx(fsdp_step(model, optimizer, step), rel=1e-5)


def test_zero_3_and_fsdp2_take_each_others_checkpoints(course):
    course.on(2, exchange, course.root)


def test_the_export_of_zero_3_loads_as_a_hugging_face_model(course, cli, tmp_path):
    [(_, final), _] = course.run(2, run, zero_config(3, "bf16"))
    cli("restore", course.root, tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert all(torch.equal(value, final[name, "weight"]) for name, value in model.named_parameters())


class Coarse(torch.optim.SGD):
    """Its state has one number for each ten elements, as a quantized optimizer's has."""

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["scales"] = torch.ones(parameter.numel() // 10)


def refusals(root):
    engine = engine_of(llama(), zero_config(3))
    model = llama()
    coarse = engine_of(
        model, zero_config(1) | {"zero_allow_untested_optimizer": True}, Coarse(model.parameters())
    )
    train_step(coarse, 1)
    cases = {
        "is a placeholder.*engine itself": {"model": engine.module},
        "both/#0 holds a DeepSpeed engine": {"both": [engine, coarse]},
        "stored with the key masters": {"model": engine, "masters": 1},
        "keeps scales for a whole partition": {"model": coarse},
    }
    with Checkpointer(root) as checkpoints:
        for step, (message, state) in enumerate(cases.items()):
            with pytest.raises(s3ckpt.Error, match=message):
                checkpoints.save(step, state)
        assert not checkpoints.list()
        checkpoints.save(9, {"model": engine})
        with pytest.raises(s3ckpt.MismatchError, match="missing from it: scheduler"):
            checkpoints.restore({"model": engine_of(llama(), zero_config(1) | SCHEDULER)})


def test_what_cannot_be_placed_is_refused_by_name(course):
    course.on(1, refusals, course.root)


def former(root):
    saved, engine = llama(0), engine_of(llama(1), zero_config(2))
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"model": torch.nn.ModuleDict({"module": saved})})
        assert checkpoints.restore({"model": engine}).missing == ("deepspeed", "optimizer")
    for name, parameter in engine.module.named_parameters():
        assert torch.equal(deepspeed.utils.safe_get_full_fp32_param(parameter), saved.get_parameter(name))


def test_weights_under_the_names_of_the_first_release_reach_the_masters(course):
    course.on(1, former, course.root)


def test_an_unknown_version_is_named(monkeypatch, caplog):
    from s3ckpt import frameworks

    with caplog.at_level(logging.WARNING, "s3ckpt"):
        for package in frameworks.KNOWN_VERSIONS:
            frameworks.check_version.__wrapped__(package)
        assert not caplog.text
        monkeypatch.setitem(frameworks.KNOWN_VERSIONS, "deepspeed", "0.2")
        frameworks.check_version.__wrapped__("deepspeed")
    assert f"knows deepspeed 0.2, and this is {deepspeed.__version__}" in caplog.text
