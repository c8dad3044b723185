import random

import numpy
import pytest
import s3ckpt
import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.utils import DataLoaderConfiguration, DistributedDataParallelKwargs, set_seed
from courses import (
    EVERY,
    LAST,
    llama,
    steps_in,
    tokens,
    use_deepspeed_on_cpu,
    use_fsdp_on_cpu,
    whole_state,
    without_masters,
    zero_config,
)
from s3ckpt.frameworks.accelerate import state_of
from s3ckpt.torch import Checkpointer
from torch.utils.data import DataLoader


class Total:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def new_accelerator(kind, **loading):
    options = {"cpu": True, "kwargs_handlers": [DistributedDataParallelKwargs(find_unused_parameters=True)]}
    if kind == "fsdp2":
        use_fsdp_on_cpu()
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
    elif kind == "zero3":
        use_deepspeed_on_cpu()
        options = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=zero_config(3), zero3_init_flag=False)}
    return Accelerator(dataloader_config=DataLoaderConfiguration(**loading), **options)


def run(root, watch, kind, stateful):
    """An epoch of two ranks has three steps. All three random generators reach the loss."""
    accelerator = new_accelerator(kind, use_seedable_sampler=not stateful, use_stateful_dataloader=stateful)
    assert accelerator.num_processes == torch.distributed.get_world_size()
    model, total = llama(seed=len(steps_in(root)), dropout=0.1), Total()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loader = DataLoader(tokens(0, 12), 2, shuffle=not stateful, generator=torch.Generator())
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    accelerator.register_for_checkpointing(total)
    set_seed(len(steps_in(root)), device_specific=True)

    with Checkpointer(root) as checkpoints:
        step = checkpoints.resume(state_of(accelerator)) or 0
        while step < LAST:
            done = 0 if stateful else step % len(loader)
            for batch in accelerator.skip_first_batches(loader, done) if done else loader:
                loss = model(batch, labels=batch).loss * (1 + random.random() + numpy.random.rand())
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                step, total.value = step + 1, total.value + step
                watch(step, loss.item())
                if step % EVERY == 0:
                    checkpoints.save(step, state_of(accelerator))
            loader.set_epoch(step // len(loader))
    rest = {("rest", "rest"): (total.value, scheduler.get_last_lr())}
    return without_masters(whole_state(model, optimizer.optimizer)) | rest


@pytest.mark.parametrize(
    ("kind", "stateful", "world", "other"),
    [("ddp", True, 3, "fsdp2"), ("fsdp2", False, 1, "ddp"), ("zero3", False, 3, "zero3")],
)
def test_all_that_was_prepared_resumes_exactly_and_on_another_world_size(
    course, kind, stateful, world, other
):
    final = course.killed_and_resumed(2, run, kind, stateful)
    course.resized(world, final, run, other, stateful)


def two_models(root):
    def prepared(seed):
        accelerator = Accelerator(cpu=True)
        with pytest.raises(s3ckpt.InvalidError, match="after prepare"):
            state_of(accelerator)
        torch.manual_seed(seed)
        models = [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]
        optimizers = [
            torch.optim.SGD(each.parameters(), lr=1 + seed, momentum=0.5) for each in reversed(models)
        ]
        return accelerator, *accelerator.prepare(*models, *optimizers)

    first, *saved = prepared(0)
    saved[1](torch.ones(2)).sum().backward()
    saved[2].step()
    second, *restored = prepared(1)
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, state_of(first))
        checkpoints.resume(state_of(second))
    torch.testing.assert_close(
        [each.state_dict() for each in restored[:2]], [each.state_dict() for each in saved[:2]]
    )
    assert (
        restored[2].state[restored[1].module.bias]["momentum_buffer"].tolist() == [1, 1]
        and not restored[3].state
    )
    assert restored[3].param_groups[0]["lr"] == 1


def test_several_models_and_optimizers_are_paired_by_their_parameters(course):
    course.on(1, two_models, course.root)
