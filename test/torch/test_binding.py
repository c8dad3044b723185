"""The layer that needs no PyTorch."""

import array
import pickle
import time

import pytest
import s3ckpt
from s3ckpt import _native, errors


def floats(state, name, numbers, shape, **box):
    memory = array.array("f", numbers)
    state.add_tensor(name, memory.buffer_info()[0], "f32", shape, owner=memory, **box)
    return memory


def test_every_status_of_the_library_has_its_exception():
    statuses = set(_native.ffi.typeof("s3ckpt_status").elements) - {0}
    assert set(errors.BY_STATUS) == statuses
    assert errors.BY_STATUS[_native.lib.S3CKPT_DAMAGED] is s3ckpt.DamagedError
    assert errors.BY_STATUS[_native.lib.S3CKPT_IN_PROGRESS] is s3ckpt.InProgressError


def test_anonymous_and_requester_pays_reach_the_library(root):
    with pytest.raises(s3ckpt.DeniedError, match="anonymous"):
        s3ckpt.Root(root, s3=s3ckpt.S3Options(anonymous=True)).list()
    assert s3ckpt.Root(root, s3=s3ckpt.S3Options(requester_pays=True)).list() is not None


def test_a_rank_of_a_large_job_keeps_to_its_share_of_writes(root):
    state = s3ckpt.State()
    floats(state, "x", [1], [1])
    with s3ckpt.Root(root) as alone:
        alone.save(1, state).wait()
    with s3ckpt.Root(root, rank=1, world_size=700, run_id=s3ckpt.new_run_id()) as one_of_many:
        start = time.monotonic()
        for _ in range(2):
            one_of_many.pin(1)
            one_of_many.unpin(1)
        assert time.monotonic() - start > 3 * 700 / 3500


def test_exceptions_keep_their_detail_across_processes(root):
    with pytest.raises(s3ckpt.DeniedError) as caught:
        s3ckpt.Root(root, s3=s3ckpt.S3Options(access_key_id="nobody", secret_access_key="wrong")).list()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.http_status) == (s3ckpt.DeniedError, str(caught.value), 403)


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0},
        {"keep": -1},
        {"keep": "3"},
        {"compression": "zip"},
        {"template": "a\0"},
        {"memory_budget": -1},
    ],
    ids=repr,
)
def test_wrong_options_are_value_errors(tmp_path, options):
    with pytest.raises(s3ckpt.InvalidError):
        s3ckpt.Root(tmp_path, **options)


def test_secrets_stay_out_of_reprs():
    assert "hush" not in repr(s3ckpt.S3Options(secret_access_key="hush", session_token="hush"))


def test_ranks_that_bring_their_receipts_together_commit_one_checkpoint(root):
    run_id, jobs = s3ckpt.new_run_id(), []
    roots = [s3ckpt.Root(root, rank=rank, world_size=2, run_id=run_id) for rank in (0, 1)]
    for rank, each in enumerate(roots):
        state = s3ckpt.State()
        floats(state, "w", [rank, rank + 0.5], [2, 2], offset=[rank, 0], extent=[1, 2])
        jobs.append(each.save(3, state, upload_only=True))
    extra = s3ckpt.State()
    extra.add_value("note", (1, "two"))
    roots[0].save(3, extra, receipts=[job.wait().receipt for job in jobs], metadata={"loss": 0.5}).wait()

    with s3ckpt.Root(root) as reader, reader.open() as checkpoint:
        checkpoint.verify()
        assert (checkpoint.info.step, checkpoint.info.world_size, checkpoint.info.metadata) == (
            3,
            2,
            {"loss": 0.5},
        )
        note, tensor = checkpoint.entries()
        assert (note.kind, tensor.kind, tensor.dtype, tensor.shape) == ("value", "tensor", "f32", (2, 2))
        assert checkpoint.boxes("w") == [(0, (0, 0), (1, 2)), (1, (1, 0), (1, 2))]
        assert checkpoint.read_bytes([note]) == {"note": b'{"$tuple":[1,"two"]}'}
        state = s3ckpt.State()
        column = floats(state, "w", [9, 9], [2, 2], offset=[0, 1])
        checkpoint.read(state)
        assert list(column) == [0.5, 1.5]


def test_a_folder_goes_in_and_comes_out(root, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text("text")
    with s3ckpt.Root(root) as opened:
        opened.save_path(1, tmp_path / "in").wait()
        checkpoint = opened.open(1)
        checkpoint.export(tmp_path / "out")
    assert (tmp_path / "out/a.txt").read_text() == "text"
    with pytest.raises(s3ckpt.InvalidError, match="closed"):
        checkpoint.entries()


def test_what_prepare_raises_comes_out_of_restore(root):
    with s3ckpt.Root(root) as opened:
        state = s3ckpt.State()
        state.add_value("a", 1)
        opened.save(1, state).wait()
        with pytest.raises(ZeroDivisionError):
            opened.restore(None, lambda checkpoint, state: 1 / 0)
        memory = bytearray(1)
        assert opened.restore(None, lambda checkpoint, state: state.add_blob("a", memory, "value")).step == 1
        assert memory == b"1"


def test_a_relaunch_waits_for_the_saves_and_takes_the_new_id(tmp_path):
    state, run_id = s3ckpt.State(), s3ckpt.new_run_id()
    state.add_blob("b", b"bytes")
    with s3ckpt.Root(tmp_path) as root:
        job = root.save(1, state)
        with pytest.raises(s3ckpt.InvalidError, match="s3ckpt_new_run_id"):
            root.relaunch("job-17")
        root.relaunch(run_id)
        assert job.done()
        root.save(2, state).wait()
        assert [item.save_id.startswith(f"{run_id}-00000000") for item in root.list()] == [False, True]
