"""All ranks of a restore take the same checkpoint, and end alike, however they meet."""

from pathlib import Path

import pytest
from fault_proxy import FaultProxy, delay
from launch import LATEST, failed, succeeded, wait_until


def damage(cluster, step, rank):
    """Only the rank that reads this rank's rows can notice."""
    (path,) = Path(cluster.url).glob(f"{step}steps/*/data/*{rank}-????????-*")
    path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))


@pytest.fixture
def history(in_folder):
    ranks = in_folder.launch(3)
    for step in (900, 1000, 1100):
        ranks.save(step, seed=step)
    return in_folder


def test_damage_that_one_rank_finds_fails_all_or_makes_all_fall_back(history, meeting):
    damage(history, 1100, rank=2)
    damage(history, 1000, rank=0)
    ranks = history.launch(3, coordinator=1, **meeting())
    failed(ranks.run("restore", step=LATEST), "damaged", 2, "1100steps")
    for reply in succeeded(ranks.run("restore", step=LATEST, fallback=True)):
        assert (reply.step, reply.seeds) == (900, [900])
        assert "falling back to 1000steps" in reply.warnings and "falling back to 900steps" in reply.warnings

    for step in (1000, 1100):
        ranks.save(step, seed=step + 1)
        assert history.launch(1).restore() == (step, step + 1)


def test_with_nothing_to_fall_back_to_all_report_the_damage(history, meeting):
    for rank, step in enumerate((900, 1000, 1100)):
        damage(history, step, rank)
    ranks = history.launch(3, **meeting())
    failed(ranks.run("restore", step=LATEST, fallback=True), "damaged", says="no older checkpoint")


def test_one_rank_that_is_wrong_fails_all_and_none_falls_back(history, meeting):
    ranks = history.launch(3, **meeting())
    failed(
        ranks.run("restore", step=LATEST, fallback=True, each={1: {"columns": 41}}), "mismatch", 1, "matrix"
    )
    failed(ranks.run("restore", step=1100, each={2: {"step": 1000}}), "mismatch", 2, "another checkpoint")
    failed(ranks.run("restore", step=LATEST, each={1: {"fail": "no model"}}), "invalid", 1, "no model")
    failed(ranks.run("restore", step=5), "not found", says="5steps")
    assert ranks.restore() == (1100, 1100)


def test_a_commit_between_the_ranks_arrivals_does_not_split_them(on_minio, minio, meeting):
    writer = on_minio.launch(1)
    writer.save(1, seed=1)
    with FaultProxy(minio.endpoint) as proxy:
        ranks = on_minio.launch(2, each={0: {"endpoint": proxy.endpoint}}, **meeting())
        ranks.send("restore", step=LATEST, only={0})
        wait_until(lambda: any("catalog" in request.key for request in proxy.requests))
        writer.save(2, seed=2)
        ranks.send("restore", step=LATEST, only={1})
        assert [(reply.step, reply.seeds) for reply in succeeded(ranks.replies())] == [(1, [1])] * 2


@pytest.mark.parametrize("absent", [0, 2], ids=["the coordinator", "a follower"])
def test_a_rank_that_never_comes_is_named(history, absent):
    replies = history.launch(3, timeout=1.5).run("restore", step=LATEST, only={0, 1, 2} - {absent})
    failed(replies, "timeout", absent, f"from rank {absent};")


@pytest.mark.parametrize(("slow", "operation", "key"), [(1, "GetObject", "/data/"), (0, "ListObjectsV2", "")])
def test_a_slow_rank_is_waited_for(on_minio, minio, slow, operation, key):
    on_minio.launch(1).save(1, seed=1)
    with FaultProxy(minio.endpoint) as proxy:
        rule = proxy.on(operation, delay(4), key=key)
        assert on_minio.launch(3, timeout=2, each={slow: {"endpoint": proxy.endpoint}}).restore() == (1, 1)
        assert rule.hits
