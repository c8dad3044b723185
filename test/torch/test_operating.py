"""What an operator sees through the Python package."""

import pytest
import s3ckpt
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
