"""The binding's CUDA branches on the simulated driver, judged by the bytes that a checkpoint holds."""

import contextlib
import gc
import threading
import time
import weakref

import pytest
import s3ckpt
import torch
from on_gpu import cases_as_a_test
from s3ckpt.torch import Checkpointer
from torch import nn
from training import Holder, assert_same, copied

WIDTH = 64
#: Of the weights, and of each of Adam's moments.
LEARNED_BYTES = 4 * (10 * WIDTH + 2 * WIDTH + WIDTH * WIDTH + WIDTH)


class Trainer:
    def __init__(self, optimizer=torch.optim.AdamW, norm=nn.LayerNorm, **embedding):
        layers = nn.Embedding(10, WIDTH, **embedding), norm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.model = nn.Sequential(*layers)
        self.optimizer = optimizer(self.model.parameters(), lr=0.1)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def passes(self):
        self.optimizer.zero_grad()
        self.model(torch.arange(10)).square().mean().backward()

    def train(self, steps=1):
        for _ in range(steps):
            self.passes()
            self.optimizer.step()

    def view(self):
        names = [name for name, _ in self.model.named_parameters()]
        moments = {names[number]: each for number, each in self.optimizer.state_dict()["state"].items()}
        return copied({"model": dict(self.model.state_dict()), "moments": moments})


def saved_view(checkpoints, step=None):
    tree = checkpoints.read(step)
    return {"model": tree["model"], "moments": tree["optimizer"]["state"]}


def overlapped(gpu, root, trainer, after=None, **options):
    """Saves amid training, with every copy as late as it may be. Checks the bytes."""
    with Checkpointer(root, **{"overlap": True} | options) as checkpoints:
        trainer.train(2)
        expected = trainer.view()
        with gpu.busy():
            job = checkpoints.save(2, trainer.state)
            (after or (lambda _: trainer.train()))(checkpoints)
        report = job.wait()
        assert_same(saved_view(checkpoints), expected)
        return report


def case_the_copy_runs_beside_the_passes_and_ends_before_the_step(gpu, root):
    trainer = Trainer()

    def after(checkpoints):
        trainer.passes()
        assert not checkpoints._root.captured()
        trainer.optimizer.step()

    report = overlapped(gpu, root, trainer, after)
    assert report.overlapped_bytes == 3 * LEARNED_BYTES
    assert "0.1 MB overlapped" in str(report)


def case_the_control_without_a_fence_stores_wrong_bytes(gpu, root):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError, match=r"state\['model'\]"):
        patch.setattr(s3ckpt.Root, "fence", lambda *_: None)
        overlapped(gpu, root, Trainer())


def case_without_overlap_anything_may_change_at_once(gpu, root):
    trainer = Trainer()
    report = overlapped(gpu, root, trainer, lambda _: trainer.model[2].weight.data.zero_(), overlap=False)
    assert report.overlapped_bytes == 0


def case_the_layout_of_the_state_does_not_matter(gpu, root):
    trainer = Trainer()

    def dicts():
        return {"weights": trainer.model.state_dict(), "moments": trainer.optimizer.state_dict()["state"]}

    app = Holder(None)
    app.state_dict = dicts
    with Checkpointer(root, overlap=True) as checkpoints:
        trainer.train(2)
        for step, make in enumerate([dicts, lambda: app]):
            expected = copied(dicts())
            with gpu.busy():
                job = checkpoints.save(step, {"app": make()})
                trainer.train()
            assert job.wait().overlapped_bytes == 3 * LEARNED_BYTES
            found = checkpoints.read()["app"]
            assert_same({**found, "weights": dict(found["weights"])}, expected)


def case_buffers_are_copied_at_once(gpu, root):
    assert overlapped(gpu, root, Trainer(norm=nn.BatchNorm1d)).overlapped_bytes == 3 * LEARNED_BYTES


def case_an_embedding_that_renormalises_is_copied_at_once(gpu, root):
    report = overlapped(gpu, root, Trainer(max_norm=0.1))
    assert report.overlapped_bytes == 3 * LEARNED_BYTES - 4 * 10 * WIDTH


def case_an_average_of_the_weights_is_copied_at_once(gpu, root):
    trainer = Trainer()
    trainer.state["average"] = average = torch.optim.swa_utils.AveragedModel(trainer.model)
    expected = copied(dict(average.state_dict()))
    overlapped(gpu, root, trainer, lambda _: [each.data.add_(1) for each in average.parameters()])
    with Checkpointer(root) as checkpoints:
        assert_same(checkpoints.read()["average"], expected)


def case_an_average_inside_the_optimizer_is_copied_at_once(gpu, root):
    """As MoCo's teacher and a VQ-VAE's codebook are, it is updated through `data` and has no gradient."""

    def update(module, _inputs):
        module.average.data.add_(1)

    for number, requires_grad in enumerate([False, True]):
        trainer = Trainer()
        trainer.model[0].average = nn.Parameter(torch.zeros(WIDTH), requires_grad)
        trainer.optimizer = trainer.state["optimizer"] = torch.optim.AdamW(trainer.model.parameters())
        trainer.model[0].register_forward_pre_hook(update)
        assert overlapped(gpu, f"{root}/{number}", trainer).overlapped_bytes == 3 * LEARNED_BYTES


def replay(trainer):
    """As a graph's replay does, it runs no hook and raises no version."""
    return lambda _: [each.data.add_(1) for each in trainer.model.parameters()]


def case_an_optimizer_that_may_be_captured_gets_no_overlap(gpu, root):
    trainer = Trainer(torch.optim.SGD)
    trainer.optimizer.param_groups[0]["capturable"] = True
    assert overlapped(gpu, root, trainer, replay(trainer)).overlapped_bytes == 0


def case_an_optimizer_that_never_passed_the_hook_gets_no_overlap(gpu, root):
    trainer = Trainer()
    trainer.train(2)
    trainer.train = lambda _steps: None
    assert overlapped(gpu, root, trainer, replay(trainer)).overlapped_bytes == 0


def case_an_optimizer_with_a_mode_for_evaluation_gets_no_overlap(gpu, root):
    trainer = Trainer()
    trainer.optimizer.eval = lambda: None
    assert overlapped(gpu, root, trainer, replay(trainer)).overlapped_bytes == 0


def case_a_capture_waits_for_the_copy_and_ends_the_overlap(gpu, root):
    trainer = Trainer(torch.optim.SGD)
    with Checkpointer(root, overlap=True) as checkpoints:
        trainer.train(2)
        expected = trainer.view()
        gpu.driver.sim_hold(True)
        job = checkpoints.save(1, trainer.state)
        threading.Timer(0.1, gpu.driver.sim_hold, [False]).start()
        gpu.capturing = True
        trainer.train()
        gpu.capturing = False
        assert job.wait().overlapped_bytes == LEARNED_BYTES
        assert_same(saved_view(checkpoints), expected)
        assert checkpoints.save(2, trainer.state).wait().overlapped_bytes == 0


def case_a_compiled_step_waits_too(gpu, root):
    trainer = Trainer(torch.optim.SGD)
    trainer.optimizer.step = torch.compile(trainer.optimizer.step, backend="eager")
    assert overlapped(gpu, root, trainer).overlapped_bytes == LEARNED_BYTES


def case_a_step_on_another_stream_waits_too(gpu, root):
    trainer, other, first = Trainer(), torch.optim.SGD([nn.Parameter(torch.ones(1))]), gpu.current

    def after(_checkpoints):
        other.step()  # It has no gradient, so it runs no kernel.
        gpu.current = gpu.new_stream()
        trainer.optimizer.step()
        gpu.current = first

    assert overlapped(gpu, root, trainer, after).overlapped_bytes


def case_a_change_after_an_explicit_fence_is_safe(gpu, root):
    trainer = Trainer()

    def after(checkpoints):
        checkpoints.fence()
        trainer.model[2].weight.detach().zero_()

    assert overlapped(gpu, root, trainer, after).overlapped_bytes == 3 * LEARNED_BYTES


def case_a_change_before_the_fence_fails_the_save_once(gpu, root):
    """No call follows the first change, so the library's own thread must find it."""
    for number, then in enumerate([lambda _: None, Trainer.train]):
        trainer = Trainer()
        with Checkpointer(f"{root}/{number}", overlap=True) as checkpoints:
            trainer.train(5)
            for step in (1, 2):
                expected = trainer.view()
                with gpu.busy():
                    job = checkpoints.save(step, trainer.state)
                    trainer.model[2].weight.detach().mul_(2)
                    then(trainer)
                while not job.done():
                    time.sleep(0.002)
                refusal = pytest.raises(s3ckpt.InvalidError, match=r"float32\[64, 64\], changed .* fence\(\)")
                with refusal if step == 1 else contextlib.nullcontext():
                    job.wait()
            assert [item.step for item in checkpoints.list()] == [2]
            assert_same(saved_view(checkpoints), expected)


def case_memory_that_is_freed_before_the_fence_fails_the_save(gpu, root):
    """Offloading calls `resize_(0)`, which raises no version. A swap also keeps it mapped, as a GPU does."""
    trainer, cache = Trainer(), torch.UntypedStorage(0)
    storage = trainer.model[2].weight.untyped_storage()
    with Checkpointer(root, overlap=True) as checkpoints:
        trainer.train(2)
        with gpu.busy():
            job = checkpoints.save(1, trainer.state)
            storage._swap_data_ptr_(cache)
        with pytest.raises(s3ckpt.InvalidError, match=r"float32\[64, 64\], changed"):
            job.wait()
        assert not checkpoints.list()
    storage._swap_data_ptr_(cache)


def case_a_restore_is_no_such_change(gpu, root):
    trainer = Trainer()
    with Checkpointer(root, overlap=True) as checkpoints:
        trainer.train(2)
        job = checkpoints.save(1, trainer.state)
        checkpoints.restore(trainer.state)
        job.wait()
        trainer.train()
        assert checkpoints.save(2, trainer.state).wait().overlapped_bytes == 3 * LEARNED_BYTES


def case_what_a_state_dict_made_is_freed_by_the_save_and_stored_whole(gpu, root):
    made = []

    def state_dict():
        tensor = torch.full((1000,), float(len(made)))
        made.append(weakref.ref(tensor.untyped_storage()))
        return {"made": tensor}

    holder = Holder(None)
    holder.state_dict = state_dict
    for overlap in (False, True):
        with Checkpointer(f"{root}/{overlap}", overlap=overlap) as checkpoints:
            for step in range(2):
                with gpu.busy():
                    checkpoints.save(step, {"holder": holder})
                    assert made[-1]() is None
                assert checkpoints.read()["holder"]["made"].unique().tolist() == [len(made) - 1]


def case_a_checkpointer_that_is_collected_during_the_confirmation_closes(gpu, root):
    trainer, cycle = Trainer(), [Checkpointer(root, overlap=True)]
    cycle.append(cycle)
    trainer.train(2)
    with pytest.MonkeyPatch.context() as patch, gpu.busy():
        patch.setattr(s3ckpt.torch.overlap.Watch, "confirm", lambda _: gc.collect())
        job = cycle[0].save(1, trainer.state)
        del cycle
    assert job.wait(30).step == 1


test_on_the_simulator = cases_as_a_test(__name__)
