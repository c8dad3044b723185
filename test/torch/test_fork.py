"""What a forked child finds when it uses the objects that it inherited."""

import os
import signal
import threading
import traceback

import pytest
import s3ckpt
import torch
from s3ckpt.torch import Checkpointer, StorageWriter


def in_child(work):
    """Fails if `work` raises, crashes or hangs in a forked child."""
    child = os.fork()
    if child == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def refuse(*calls):
    for call in calls:
        with pytest.raises(s3ckpt.InvalidError, match="before a fork"):
            call()


def one_blob():
    state = s3ckpt.State()
    state.add_blob("b", bytearray(b"bytes"))
    return state


def test_an_inherited_job_raises(tmp_path):
    with s3ckpt.Root(tmp_path) as root:
        ended = root.save(1, one_blob())
        ended.wait()
        for job in (ended, root.save(2, one_blob())):
            in_child(lambda job=job: refuse(job.done, job.wait, job.cancel, lambda: job.report))
            assert job.wait().bytes == 5


def test_a_lock_that_another_thread_held_does_not_stop_the_child(tmp_path):
    root, state = s3ckpt.Root(tmp_path), one_blob()
    root.save(1, state).wait()
    checkpoint = root.open()
    inside, release = threading.Event(), threading.Event()
    holder = threading.Thread(target=root.restore, args=(1, lambda *_: (inside.set(), release.wait())))
    holder.start()
    inside.wait()

    def child():
        refuse(root.list, root.series, root.flush, root.fence, root.settle, root.open, lambda: root.prune(1))
        refuse(lambda: root.save(2, state), lambda: root.save_path(2, __file__), lambda: root.reserve(state))
        refuse(lambda: root.restore(1, print), lambda: root.any_rank(False), lambda: root.use_stream(0, 0))
        refuse(lambda: root.pin(1), lambda: root.unpin(1), lambda: root.remove(1))
        refuse(checkpoint.entries, checkpoint.verify, lambda: checkpoint.read(state))
        refuse(
            lambda: checkpoint.find("b"), lambda: checkpoint.boxes("b"), lambda: checkpoint.export(tmp_path)
        )
        checkpoint.close()
        root.close()
        with s3ckpt.Root(tmp_path) as own:
            own.save(2, state).wait()

    try:
        in_child(child)
    finally:
        release.set()
        holder.join()
    checkpoint.verify()
    assert [item.step for item in root.list()] == [1, 2]
    root.close()


def test_an_inherited_checkpointer_raises_before_it_gathers_any_state(tmp_path):
    class Untouchable:
        def state_dict(self):
            raise AssertionError("gathering may run collectives")

        load_state_dict = state_dict

    weight, state = torch.nn.Parameter(torch.ones(3)), {"x": Untouchable()}
    with Checkpointer(tmp_path, overlap=True) as inherited:
        job = inherited.save(1, {"w": weight})

        def child():
            refuse(lambda: inherited.save(2, state), lambda: inherited.reserve(state), job.done)
            refuse(lambda: inherited.restore(state), lambda: inherited.resume(state), inherited.read)
            refuse(inherited.fence, inherited.wait, inherited.preempted, inherited.list, inherited.prune)
            refuse(lambda: inherited.export(tmp_path), lambda: inherited.pin(1), lambda: inherited.remove(1))
            torch.optim.SGD([weight], lr=1).step()
            inherited.close()

        in_child(child)
        job.wait()


def test_a_child_stages_for_dcp_in_memory_of_its_own():
    def stage():
        assert StorageWriter().stage({"a": torch.arange(5)})["a"].sum() == 10

    stage()
    in_child(stage)
