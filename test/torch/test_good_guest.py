"""Failures surface, waits can be broken off, and a save costs the trainer nothing that it did not ask for."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import s3ckpt
import safetensors.torch
import torch
from fault_proxy import FaultProxy, error, hold
from launching import launch
from s3ckpt.torch import Checkpointer
from training import assert_same, local_view, logged_warnings, new_state, train

UPLOADS = "PutObject UploadPart"


@pytest.fixture
def proxy(root, minio, monkeypatch):
    with FaultProxy(minio.endpoint) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


@pytest.fixture
def gate(proxy):
    """Data is not stored until this is set."""
    event = threading.Event()
    proxy.on(UPLOADS, hold(event), key="/data/", times=None)
    yield event
    event.set()


def committed(root):
    return [item.step for item in s3ckpt.Root(root).list() if item.state == "committed"]


def test_an_error_in_one_upload_fails_the_save_with_its_detail(root, proxy):
    proxy.on("UploadPart", error(403, "AccessDenied"), skip=1)
    with Checkpointer(root, part_size=5 << 20, compression="off") as checkpoints:
        with pytest.raises(PermissionError, match="AccessDenied") as caught:
            checkpoints.save(1, {"w": torch.rand(4 << 20)}).wait()
        detail = caught.value
        assert (detail.operation, detail.http_status, detail.request_id) == ("UploadPart", 403, "PROXY1")
    assert committed(root) == []


def test_a_failure_that_nobody_waited_for_surfaces_at_the_next_save_or_at_close(root, proxy):
    proxy.on(UPLOADS, error(403, "AccessDenied"), key="[13]steps/.*data", times=None)
    checkpoints = Checkpointer(root)
    failing = checkpoints.save(1, {"w": torch.ones(1)})
    while not failing.done():
        os.sched_yield()
    with pytest.raises(s3ckpt.DeniedError, match="1steps"):
        checkpoints.save(2, {"w": torch.ones(1)})
    checkpoints.save(3, {"w": torch.ones(1)})
    with pytest.raises(s3ckpt.DeniedError, match="3steps"):
        checkpoints.close()
    assert committed(root) == [2]
    with pytest.raises(ValueError, match="closed"):
        checkpoints.save(4, {"w": torch.ones(1)})


def test_resume_never_mistakes_a_failure_for_a_fresh_start(root, proxy):
    proxy.on("ListObjectsV2", error(403, "AccessDenied"))
    with pytest.raises(s3ckpt.DeniedError):
        Checkpointer(root).resume({"a": 0})
    with pytest.raises(s3ckpt.Error, match="NoSuchBucket"):
        Checkpointer("s3://no-such-bucket/run").resume({"a": 0})


def save_twice(rank, root):
    state = new_state("ddp")
    with Checkpointer(root) as checkpoints:
        views = []
        for step in (1, 2):
            train(state, 1)
            checkpoints.save(step, state)
            views.append(local_view(state))
    return views[0]


def fall_back(rank, root):
    state = new_state("ddp", seed=1)
    with Checkpointer(root) as checkpoints:
        with pytest.raises(s3ckpt.DamagedError):
            checkpoints.resume(state)
        assert checkpoints.resume(state, fallback=True) == 1
        view = local_view(state)
        checkpoints.save(2, state).wait()
    return view


@pytest.mark.parametrize("place", [0, -1])
def test_a_damaged_latest_is_an_error_unless_told_to_fall_back(root, minio, bucket, place):
    expected = launch(2, save_twice, root)
    keys = [
        found["Key"]
        for found in minio.client.list_objects_v2(Bucket=bucket, Prefix="run/2steps/")["Contents"]
    ]
    key = [key for key in keys if "/data/" in key][0]
    data = bytearray(minio.client.get_object(Bucket=bucket, Key=key)["Body"].read())
    data[place] ^= 1
    minio.client.put_object(Bucket=bucket, Key=key, Body=bytes(data))
    assert_same(launch(2, fall_back, root), expected)


def test_a_wait_times_out_while_the_save_goes_on_with_what_it_captured(root, gate):
    with Checkpointer(root) as checkpoints:
        weights = torch.ones(1000)
        save = checkpoints.save(1, {"w": weights})
        weights.zero_()
        with pytest.raises(TimeoutError):
            save.wait(0.1)
        assert (save.done(), save.report) == (False, None)
        # The proxy and this timer are Python threads, which could not run if the wait held the GIL.
        threading.Timer(0.1, gate.set).start()
        assert save.wait().step == 1
        assert checkpoints.read()["w"].sum() == 1000


def test_a_save_can_be_cancelled_or_overtaken(root, proxy):
    proxy.on(UPLOADS, hold(threading.Event()), key="[12]steps/.*data", times=None)
    with Checkpointer(root) as checkpoints:
        saves = [checkpoints.save(step, {"w": torch.ones(1)}) for step in (1, 2)]
        saves[0].cancel()
        with pytest.raises(s3ckpt.CancelledError):
            saves[0].wait()
        checkpoints.save(3, {"w": torch.ones(1)}, urgent=True, blocking=True)
    assert committed(root) == [3]


def test_a_second_save_does_not_wait_for_the_firsts_upload(root, proxy):
    gate, state = threading.Event(), {"w": torch.rand(3 << 20)}
    proxy.on(UPLOADS, hold(gate), key="data", times=None)
    with Checkpointer(root) as checkpoints:
        saves = [checkpoints.save(which, state) for which in (1, "best")]
        assert [save.done() for save in saves] == [False, False]
        gate.set()
        assert [save.wait().store_wait_seconds for save in saves] == [0, 0]
        assert torch.equal(checkpoints.read("best")["w"], state["w"])


def test_a_trainer_that_waited_for_the_store_is_warned(root, proxy):
    gate, state = threading.Event(), {"w": torch.rand(10 << 20)}
    proxy.on(UPLOADS, hold(gate), key="data", times=None)
    with Checkpointer(root, memory_budget=32 << 20, compression="off") as checkpoints:
        with logged_warnings() as messages:
            threading.Timer(2.5, gate.set).start()
            waited = checkpoints.save(1, state).wait().store_wait_seconds
        assert [message for message in messages if f"waited {waited:.1f} s for the store" in message]


def test_a_warning_that_belongs_to_no_report_is_logged_once(tmp_path):
    (tmp_path / "folder/original").mkdir(parents=True)
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "folder/model.safetensors")
    pointer = f"version https://example.com/spec/v1\noid sha256:{'0' * 64}\nsize 548118077\n"
    for name in ("pytorch_model.bin", "original/consolidated.00.pth"):
        (tmp_path / "folder" / name).write_text(pointer)
    with logged_warnings() as messages:
        s3ckpt.save_folder(tmp_path / "folder", tmp_path / "root", 1)
    assert ["Git LFS pointer" in message for message in messages] == [True, True]
    assert len(set(messages)) == 2


def interrupt_each_wait(rank, root):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    state = {"w": torch.ones(1)}
    checkpoints = Checkpointer(root)
    save = checkpoints.save(2, state)
    waits = [
        save.wait,
        checkpoints.wait,
        checkpoints.read,
        lambda: Checkpointer(root).restore(state, 1),
        lambda: Checkpointer(root).save(3, state, blocking=True),
        checkpoints.close,
    ]
    for wait in waits:
        assert not save.done()
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            wait()


def test_ctrl_c_ends_every_wait(root, proxy):
    Checkpointer(root).save(1, {"w": torch.ones(1)}).wait()
    proxy.on(f"{UPLOADS} GetObject", hold(threading.Event()), key="/data/", times=None)
    launch(1, interrupt_each_wait, root, backend=None)
    assert committed(root) == [1]


def interrupt_a_collective(rank, root):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Checkpointer(root) as checkpoints:
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                checkpoints.resume({"a": 0})
            with pytest.raises(s3ckpt.DeviceError, match="out of step"):
                checkpoints.preempted()


def test_ctrl_c_ends_the_wait_for_another_rank(root):
    launch(2, interrupt_a_collective, root)


def save_while_holding_the_gil(rank, folder):
    with Checkpointer(folder) as checkpoints:
        checkpoints.save(1, {"w": torch.rand(5_000_000)})
        # A PyDLL keeps the GIL during a call, so no other thread can run Python until the shell has ended.
        loop = f"until ls {folder}/1steps/manifest-*; do sleep 0.05; done"
        return ctypes.PyDLL(None).system(f"timeout 60 sh -c '{loop}' >/dev/null 2>&1".encode())


def test_a_save_commits_without_any_python_running(tmp_path):
    assert launch(1, save_while_holding_the_gil, tmp_path, backend=None) == [0]


def test_a_script_that_forgets_to_close_still_commits_or_says_why_not(root, proxy):
    proxy.on(UPLOADS, error(403, "AccessDenied"), key="2steps/.*data", times=None)
    script = (
        f"import s3ckpt; root = s3ckpt.Root({root!r}); state = s3ckpt.State(); state.add_value('a', 1);"
        "root.save(1, state); root.save(2, state)"
    )
    assert (
        "AccessDenied"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
    assert committed(root) == [1]


def load_during_a_save(rank, root):
    torch.multiprocessing.set_start_method("fork", force=True)
    state = {"w": torch.rand(3_000_000)}
    with Checkpointer(root) as checkpoints:
        save = checkpoints.save(1, state)

        def collate(batch):
            with pytest.raises(s3ckpt.InvalidError, match="fork|closed"):
                checkpoints.list()
            checkpoints.close()
            gc.collect()
            return sum(batch)

        for _ in range(2):
            assert sum(torch.utils.data.DataLoader(range(20), 5, num_workers=2, collate_fn=collate)) == 190
        assert not save.done()
        s3ckpt.Root(f"{root}-signal").list()
        save.wait()
        assert_same(checkpoints.read(), state)


def test_a_data_loader_may_fork_during_a_save(root, proxy, gate):
    proxy.on(
        "ListObjectsV2", lambda request: gate.set() if "run-signal" in request.target else None, times=None
    )
    launch(1, load_during_a_save, root, backend=None)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def save_hundreds(rank, root):
    state, marks = new_state(), []
    train(state, 1)
    gc.disable()  # a tensor must go with its last reference, not at some later collection
    with Checkpointer(root, keep=2) as checkpoints:
        for step in range(300):
            state["fresh"] = torch.zeros(250_000)
            storage = weakref.ref(state["fresh"].untyped_storage())
            checkpoints.save(step, state)
            if step % 50 == 49:
                checkpoints.resume(state)
            del state["fresh"]
            if step % 5 == 4:
                checkpoints.wait()
                assert storage() is None
            if step % 50 == 49:
                gc.collect()
                marks.append((resident_bytes(), len(gc.get_objects()), len(os.listdir("/proc/self/task"))))
    return marks


def test_memory_stays_flat_over_hundreds_of_saves(root):
    ((_, (resident, objects, threads), *_, last),) = launch(1, save_hundreds, root, backend=None)
    assert last[0] - resident < 16 << 20
    assert last[1] - objects < 100
    assert last[2] - threads < 20


def test_a_signal_is_only_noted_and_its_handler_is_put_back(root):
    before = signal.getsignal(signal.SIGUSR1)
    with Checkpointer(root, preempt_on=[signal.SIGUSR1]) as checkpoints:
        assert not checkpoints.preempted()
        signal.raise_signal(signal.SIGUSR1)
        assert checkpoints.preempted()
    assert signal.getsignal(signal.SIGUSR1) is before
