"""torchtitan's manager and containers, built from their configs as its trainer builds them."""

import os

import pytest
import s3ckpt
import torch
import torch.distributed as dist
from courses import EVERY, LAST, assert_equal, fully_sharded, llama, steps_in, tokens, whole, writers_of
from s3ckpt.frameworks.torchtitan import CheckpointManager
from torchtitan.components import checkpointer as titan
from torchtitan.components.optim import EMA, AdamW, LRSchedulersContainer, OptimizersContainer
from torchtitan.config import Function

SERIES = {"template": "step-{step}"}


class TrainState:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Job:
    def __init__(self, parts, config):
        groups = [
            AdamW.Config(pattern=r"norm|bias", weight_decay=0, lr=0.02),
            AdamW.Config(pattern=".*", lr=0.01),
        ]
        self.parts, self.progress = parts, TrainState()
        self.optimizers = OptimizersContainer.Config(optimizers=groups).build(model_parts=parts)
        self.schedulers = LRSchedulersContainer.Config(warmup_steps=3).build(
            optimizers=self.optimizers, training_steps=10
        )
        self.ema = EMA.Config(decays=[0.5]).build(model_parts=parts)
        self.manager = config.build(
            model_parts=parts,
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=self.ema,
            extra_states={"train_state": self.progress},
            sd_adapter=None,
            base_folder="outputs",
        )
        self.resumed = self.manager.load(step=config.load_step)

    def train(self, loss_at, watch=lambda *_: None, last=LAST):
        while self.progress.step < last:
            self.progress.step = step = self.progress.step + 1
            self.optimizers.zero_grad()
            loss = loss_at(step)
            loss.backward()
            self.manager.maybe_wait_for_staging()
            self.optimizers.step()
            self.schedulers.step()
            self.ema.step(step)
            watch(step, loss.item())
            self.manager.save(step, last_step=step == last)
        self.manager.close()
        return self.state()

    def state(self):
        weights = {name: value for part in self.parts for name, value in part.state_dict().items()}
        every = (
            weights | self.optimizers.state_dict() | {f"ema.{k}": v for k, v in self.ema.state_dict().items()}
        )
        every |= self.schedulers.state_dict() | self.progress.state_dict()
        return {name: whole(value) if torch.is_tensor(value) else value for name, value in every.items()}


def config(root, **changes):
    return CheckpointManager.Config(
        **{"folder": root, "interval": EVERY, "last_save_model_only": False} | changes
    )


def run(root, watch, mode):
    model = fully_sharded(llama(seed=len(steps_in(root, **SERIES))))

    def loss_at(step):
        batch = tokens(10 * step + dist.get_rank())
        return model(batch, labels=batch).loss

    return Job([model], config(root, keep_latest_k=2, async_mode=mode)).train(loss_at, watch)


def test_the_manager_resumes_exactly_and_on_another_world_size(course):
    course.series = SERIES
    final = course.killed_and_resumed(2, run, "async")
    assert steps_in(course.root, **SERIES) == [LAST - EVERY, LAST]
    assert writers_of(course.root, "model/model.embed_tokens.weight", **SERIES) == {0, 1}
    course.resized(3, final, run, "async_with_pinned_mem")


def stage(numbers, seed=0):
    torch.manual_seed(seed)
    return torch.nn.ModuleDict(
        {"layers": torch.nn.ModuleDict({str(n): torch.nn.Linear(3, 3) for n in numbers})}
    )


def squares(parts):
    return lambda step: sum((step * each).square().sum() for part in parts for each in part.parameters())


def pipeline(root, stages, seed):
    parts = [stage(numbers, seed + numbers[0]) for numbers in stages[dist.get_rank()]]
    return Job(parts, config(root)).train(squares(parts))


def test_stages_of_a_pipeline_take_their_own_layers_from_any_other(course):
    def joined(states):
        return {name: value for state in states for name, value in state.items()}

    saved = joined(course.on(2, pipeline, course.root, [[[0], [2]], [[1], [3]]], 0))
    for stages in ([[[0, 1]], [[2, 3]]], [[[0]], [[1, 2]], [[3]]], [[[0, 1, 2, 3]]]):
        assert_equal(joined(course.on(len(stages), pipeline, course.root, stages, 10)), saved)


def settings(root):
    def job(where, seed=1, **changes):
        return Job([stage([0], seed)], config(where, **changes))

    def train(each, **options):
        return each.train(squares(each.parts), **options)

    exempt = Function.Config(fn=lambda step: step == 2)
    first = job(root, 0, interval=1, keep_latest_k=2, purge_exempt=exempt, async_mode="disabled")
    final = train(first)
    assert not first.resumed and steps_in(root, **SERIES) == [2, 5, 6]

    assert job(root, load_step=2, load_only=True).progress.step == 2
    with pytest.raises(s3ckpt.NotFoundError):
        job(root, load_step=3)
    partial = job(root, exclude_from_loading=["optimizer", "lr_scheduler", "ema"]).state()
    assert partial["last_epoch"] == 0 and partial["step"] == LAST
    assert torch.equal(partial["layers.0.bias"], final["layers.0.bias"])
    assert all(
        torch.equal(v, final["layers.0.bias"])
        for k, v in partial.items()
        if k.startswith("ema.state.layers.0.bias")
    )
    assert_equal(train(job(root, load_step=2)), final)

    assert_equal(job(f"{root}-new", initial_load_path=root, initial_load_model_only=False).state(), final)
    tuned = job(
        f"{root}-new", initial_load_path=f"{root}/step-2", last_save_model_only=True, export_dtype="bfloat16"
    )
    assert tuned.resumed and tuned.progress.step == 0
    weights = train(tuned, last=1)["layers.0.weight"].bfloat16()
    with s3ckpt.torch.Checkpointer(f"{root}-new", **SERIES) as checkpoints:
        assert list(checkpoints.read()) == ["model"]
    assert torch.equal(
        job(f"{root}-3", initial_load_path=f"{root}-new").state()["layers.0.weight"], weights.float()
    )

    stock = Job([stage([0], 0)], titan.CheckpointManager.Config(last_save_model_only=False))
    train(stock)
    moved = job(
        f"{root}-4",
        initial_load_path=f"{os.getcwd()}/outputs/checkpoint/step-{LAST}",
        initial_load_model_only=False,
    )
    assert_equal(moved.state(), final)
    assert_equal(job("checkpoint").state(), final)
    train(job("checkpoint", load_step=LAST), last=LAST + 1)
    assert job("checkpoint").progress.step == LAST + 1

    assert job(f"{root}-5", 7, last_save_model_only=True).manager.save(0, last_step=True)
    assert torch.equal(job(f"{root}-5").state()["layers.0.bias"], stage([0], 7)["layers"]["0"].bias)


def test_the_settings_of_its_config_hold(course):
    course.on(1, settings, course.root)
