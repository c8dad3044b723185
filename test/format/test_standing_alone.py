"""Incremental checkpoints of several ranks that `s3ckpt cp` makes stand alone."""

from pathlib import Path

import increments
import numpy as np
import pytest
import s3ckpt

GOLDEN = Path(__file__).resolve().parents[1] / "golden/incremental-1"


@pytest.mark.parametrize("step", increments.STEPS)
def test_each_golden_step_is_whole_by_itself(cli, tmp_path, step):
    cli("cp", GOLDEN, tmp_path, "--step", step)
    assert [path.name for path in tmp_path.iterdir()] == [f"{step}steps"]
    increments.assert_holds(tmp_path, step, ranks=3)


def test_copies_that_differ_and_entries_per_rank_come_along(cli, tmp_path):
    options = {"incremental": True, "world_size": 2, "run_id": s3ckpt.new_run_id()}
    roots = [s3ckpt.Root(tmp_path / "a", rank=rank, **options) for rank in range(2)]
    for step in (1, 2):
        jobs = []
        for rank, root in enumerate(roots):
            state = s3ckpt.State()
            state.add_blob("own", bytes([rank + 1]) * 999, flags=s3ckpt.Flags.PER_RANK)
            state.add_blob("loose", bytes([rank + 1]) * (500 + rank))
            held = np.arange(300, dtype=np.float32) + rank
            state.add_tensor("norm", held.ctypes.data, "f32", held.shape, owner=held, replica=(rank, 2))
            jobs.append(root.save(step, state))
        for job in jobs:
            job.wait()
    assert "standing alone" in cli("cp", tmp_path / "a", tmp_path / "b").stdout
    assert "equal, in all 3 entries" in cli("diff", tmp_path / "a/1steps", tmp_path / "b").stdout


def test_a_chain_on_such_a_copy_stays_within_the_formats_limit(cli, tmp_path):
    held = {"w": increments.tensors(1)["bf16"]}

    def drift(root, steps):
        with increments.launch(root, longest_chain=64) as save_step:
            for step in steps:
                held["w"][1][step] += step != steps[0]
                save_step(step, held)

    drift(tmp_path / "a", range(40))
    cli("cp", tmp_path / "a", tmp_path / "b")
    drift(tmp_path / "b", range(40, 70))
    increments.assert_holds(tmp_path / "b", 69, held)
