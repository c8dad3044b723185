"""torchtitan's own Trainer, with its model and its loader, as the example's recipe sets them up."""

import importlib
import os
import sys

import torch
import torchtitan_on_cpu
from courses import EVERY, LAST, steps_in, whole
from outside import CHECKOUT

SERIES = {"template": "step-{step}"}


def recipe(root):
    """The model is cut down to one layer and short sequences."""
    torchtitan_on_cpu.prepare()
    os.environ["CHECKPOINTS"] = root
    sys.path.append(str(CHECKOUT / "examples/frameworks"))
    example = importlib.import_module("with_torchtitan")
    usual = example.llama3_debugmodel

    def small():
        config = usual(seq_len=4)
        del config.model.layers[1:]
        config.training.mixed_precision_param, config.activation_remat = "float32", None
        return config

    example.llama3_debugmodel = small
    return example


def run(root, watch, *excluded):
    config = recipe(root).llama()
    config.training.steps, config.debug.seed = LAST, len(steps_in(root, **SERIES))
    config.checkpointer.interval, config.checkpointer.exclude_from_loading = EVERY, list(excluded)
    trainer = config.build()
    trainer.metrics_processor.log = lambda step, loss, *_, **__: watch(step, loss)
    trainer.train()
    trainer.close()
    engine = trainer.engine
    state = engine.model_parts[0].state_dict() | engine.optim.optimizers.state_dict()
    state |= {"step": engine.num_completed_steps}
    return {name: whole(value) if torch.is_tensor(value) else value for name, value in state.items()}


def test_the_trainer_resumes_exactly_and_on_another_world_size(course):
    course.series = SERIES
    final = course.killed_and_resumed(2, run)
    course.resized(1, final, run, "dataloader")


def run_command(root, *arguments):
    recipe(root)
    from torchtitan import train

    sys.argv[1:] = ["--module", "with_torchtitan", "--config", "llama", *arguments]
    train.main()


def test_the_examples_command_saves_and_rolls_back(course):
    """A run that started afresh would be refused the steps that exist."""
    for arguments in ([], ["--resume-step", "5"]):
        course.on(1, run_command, course.root, *arguments)
        assert steps_in(course.root, **SERIES)[-1] == 10
