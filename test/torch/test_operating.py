"""What an operator sees through the Python package."""

import logging
import threading

import pytest
import s3ckpt
import torch
from fault_proxy import FaultProxy, hold
from launch import wait_until
from s3ckpt.torch import Checkpointer
from test_binding import floats


def test_another_root_prunes_by_the_recorded_policy(tmp_path):
    state = s3ckpt.State()
    floats(state, "x", [1], [1])
    policy = s3ckpt.Policy(keep=1, keep_best=1, metric="précision", maximize=True)
    with s3ckpt.Root(tmp_path, keep=policy) as trainer:
        trainer.save(1, state, metadata={"précision": 0.9}).wait()
    with s3ckpt.Root(tmp_path) as other:
        for step in (2, 3):
            other.save(step, state, metadata={"précision": 0.5}).wait()
        assert [item.policy for item in other.list()] == [policy, None, None]
        assert [item.step for item in other.prune("recorded") if item.deleted] == [2]
        with pytest.raises(s3ckpt.InvalidError, match="recorded"):
            other.prune("3")


def test_the_coordinators_job_names_the_slowest_rank(root, minio, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "s3ckpt")
    monkeypatch.setattr(s3ckpt.job, "PROGRESS_SECONDS", 0.1)
    go_on, run_id, roots, jobs = threading.Event(), s3ckpt.new_run_id(), [], []
    with FaultProxy(minio.endpoint) as proxy:
        proxy.on("PutObject", hold(go_on), key="data/00001", times=None)
        for rank in range(2):
            state = s3ckpt.State()
            floats(state, "x", range(1000), [2000], offset=[1000 * rank], extent=[1000])
            s3 = s3ckpt.S3Options(endpoint=proxy.endpoint)
            roots.append(s3ckpt.Root(root, rank=rank, world_size=2, run_id=run_id, s3=s3))
            jobs += [roots[-1].save(step, state) for step in (1, 2)]
        wait_until(lambda: jobs[0].progress.ranks_counted == 2 and jobs[0].progress.fraction == 0.5)
        assert (jobs[0].progress.slowest_rank, jobs[0].progress.bytes_total) == (1, 8000)
        assert (jobs[2].progress.bytes_done, jobs[2].progress.bytes_total) == (0, 4000)
        assert s3ckpt.Root(root).list()[0].progress.slowest_rank == 1
        with pytest.raises(s3ckpt.InProgressError):
            jobs[2].wait(0.5)
        assert "50% of 0.0 MB sent; rank 1 is the slowest, at 0%" not in caplog.text
        threading.Timer(0.5, go_on.set).start()
        for each in roots:
            each.close()
    assert "50% of 0.0 MB sent; rank 1 is the slowest, at 0%" in caplog.text
    assert [job.progress.fraction for job in jobs] == [1] * 4
    assert [job.report.limited_by for job in jobs] == ["commit", "earlier_saves", "network", "earlier_saves"]
    assert "rank 1 took the longest" in jobs[0].report.advice


def test_each_report_goes_to_the_callback_once_as_numbers(tmp_path, caplog):
    def on_report(figures):
        seen.append(figures)
        raise RuntimeError("the dashboard is down")

    seen, state = [], s3ckpt.State()
    floats(state, "x", [1, 2], [2])
    with s3ckpt.Root(tmp_path, on_report=on_report) as root:
        report = root.save(1, state).wait()
        with pytest.raises(s3ckpt.ExistsError):
            root.save(1, state).wait()
        root.restore(1, lambda _, wanted: floats(wanted, "x", [0, 0], [2]))
        root.save(None, state, name="final")
    saved, failed, restored, named = seen
    assert all(type(value) in (int, float) for figures in seen for value in figures.values())
    assert (saved["save/step"], saved["save/bytes"], saved["save/failed"], failed["save/failed"]) == (
        1,
        8,
        0,
        1,
    )
    assert saved["save/limits/commit"] == report.limits.commit > 0
    assert (restored["restore/step"], restored["restore/bytes"]) == (1, 8)
    assert "save/step" not in named
    assert caplog.text.count("RuntimeError: the dashboard is down") == 4
    with pytest.raises(s3ckpt.InvalidError, match="on_report"):
        s3ckpt.Root(tmp_path, on_report="tensorboard")


def test_an_incremental_pytorch_run_moves_and_resumes(cli, root, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3)))
        model[1].weight = model[0].weight.requires_grad_(False)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=1e-6)}

    state, moved = build(1), build(2)
    with Checkpointer(root, incremental=True) as checkpoints:
        for step in (1, 2, 3):
            state["model"](torch.ones(300)).sum().backward()
            state["optimizer"].step()
            checkpoints.save(step, state).wait()
    assert "standing alone" in cli("cp", root, tmp_path).stdout
    with Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.resume(moved) == 3
        checkpoints.save(4, moved)
    torch.testing.assert_close(moved["model"].state_dict(), state["model"].state_dict(), rtol=0, atol=0)
    cli("diff", root, tmp_path)
    changed = cli("diff", f"{root}/2steps", tmp_path, "--select", "model", status=1).stdout
    assert ("model/2.weight" in changed, "model/1.weight" in changed) == (True, False)
