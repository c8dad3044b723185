"""What many processes save, any number restore."""

import collections
import re

import pytest
from launch import succeeded


def test_sixteen_save_and_one_three_and_twelve_restore(on_minio):
    shape = (1531, 1207)
    sixteen = on_minio.launch(16, shape=shape)
    sixteen.save(100, seed=7000, grid=(4, 4))
    for world_size, grid in [(1, (1, 1)), (3, (1, 3)), (12, (6, 2))]:
        assert on_minio.launch(world_size, shape=shape).restore(grid=grid) == (100, 7000)

    replies = succeeded(sixteen.run("restore", step=100, grid=(2, 4)))
    assert [(reply.seeds, reply.own) for reply in replies] == [([7000], 7000 + rank) for rank in range(16)]


@pytest.mark.parametrize(
    ("shape", "grid"), [((1531, 1207), (1, 1)), ((3, 700001), (1, 1)), ((900, 700), (1, 2))]
)
def test_eight_replicas_store_one_copy_in_like_shares(on_minio, minio, bucket, shape, grid):
    world_size = 8 * grid[1]
    on_minio.launch(world_size, shape=shape).save(1, seed=5, grid=grid)

    shares = collections.Counter()
    for item in minio.client.list_objects_v2(Bucket=bucket, Prefix="run/1steps/")["Contents"]:
        if writer := re.search(r"/data/(\d+)-", item["Key"]):
            shares[writer[1]] += item["Size"]
    assert len(shares) == world_size
    assert max(shares.values()) <= 1.2 * min(shares.values())
    assert 1 <= sum(shares.values()) / (4 * shape[0] * shape[1]) < 1.01
    assert on_minio.launch(2, shape=shape).restore() == (1, 5)


@pytest.mark.parametrize("coordinator", range(3))
def test_any_rank_coordinates(in_folder, meeting, coordinator):
    ranks = in_folder.launch(3, coordinator=coordinator, keep=2, **meeting())
    for step in (1, 2, 3):
        ranks.save(step, seed=10 * step)
    assert ranks.items() == [["2steps", "committed"], ["3steps", "committed"]]
    assert in_folder.launch(2, coordinator=1, **meeting()).restore(grid=(1, 2)) == (3, 30)


def test_all_ranks_hear_of_a_signal_at_the_same_call(in_folder, meeting):
    ranks = in_folder.launch(3, coordinator=1, **meeting())
    for signalled in (None, 0, None, 1, 2, None):
        replies = succeeded(ranks.run("any", each={signalled: {"signalled": True}}))
        assert [reply.any for reply in replies] == [signalled is not None] * 3
