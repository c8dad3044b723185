"""Ranks that fail, die, never come, lag, or come twice; and jobs that race."""

import concurrent.futures
import threading
import time

import pytest
from fault_proxy import FaultProxy, error, hold, stall
from launch import Cluster, failed, succeeded, wait_until

# With the ranks' timeout of 60 s, a status other than "timeout" shows that they were told and did not wait.


@pytest.fixture
def proxy(minio):
    with FaultProxy(minio.endpoint) as proxy:
        yield proxy


def through(proxy, *ranks):
    return {rank: {"endpoint": proxy.endpoint} for rank in ranks}


def others(rank, world_size=4):
    return set(range(world_size)) - {rank}


def committed(ranks):
    return [name for name, condition in ranks.items() if condition == "committed"]


@pytest.mark.parametrize("culprit", [0, 2], ids=["a follower", "the coordinator"])
class TestOneRank:
    def test_cannot_gather_its_state(self, in_folder, culprit):
        ranks = in_folder.launch(4, coordinator=2)
        replies = ranks.run("save", step=1, seed=1, each={culprit: {"fail": "the loader broke"}})
        failed(replies, "invalid", says="the loader broke")
        failed([replies[rank] for rank in others(culprit)], "invalid", culprit, f"on rank {culprit}")
        assert not committed(ranks)
        ranks.save(1, seed=2)
        assert ranks.restore() == (1, 2)

    def test_is_refused_by_the_store_while_another_is_stuck_uploading(self, on_minio, minio, proxy, culprit):
        with FaultProxy(minio.endpoint) as stuck:
            stuck.on("PutObject", stall, key="/data/", times=None)
            proxy.on("PutObject", error(403, "AccessDenied"), key="/data/", times=None)
            ranks = on_minio.launch(4, coordinator=2, each=through(proxy, culprit) | through(stuck, 3))
            replies = failed(ranks.run("save", step=1, seed=1), "denied", culprit, "AccessDenied")
        assert len({reply.message for reply in replies}) == 1
        assert not committed(on_minio.launch(1))

    def test_never_comes(self, in_folder, culprit):
        ranks = in_folder.launch(4, coordinator=2, timeout=2)
        replies = ranks.run("save", step=1, seed=1, only=others(culprit))
        failed(replies, "unknown" if culprit == 2 else "timeout", culprit, f"from rank {culprit};")
        assert max(reply.seconds for reply in replies) >= 2
        assert not committed(ranks)

    def test_dies_while_uploading(self, on_minio, proxy, culprit):
        rule = proxy.on("PutObject", stall, key="/data/")
        ranks = on_minio.launch(4, coordinator=2, timeout=2, each=through(proxy, culprit))
        ranks.send("save", step=1, seed=1)
        wait_until(lambda: rule.hits)
        ranks.ranks[culprit].process.kill()
        replies = ranks.replies(others(culprit))
        failed(replies, "unknown" if culprit == 2 else "timeout", culprit, f"from rank {culprit};")
        assert not committed(on_minio.launch(1))

    def test_is_slow_but_makes_progress(self, on_minio, culprit):
        ranks = on_minio.launch(4, coordinator=2, timeout=2, each={culprit: {"bytes_per_second": 500_000}})
        replies = ranks.save(1, seed=1, each={culprit: {"ballast": 2_500_000}})
        assert replies[culprit].transfer_seconds > 1.5 * 2, "it must outlast every rank's patience"
        assert {reply.slowest_rank for reply in replies} == {culprit}
        assert on_minio.launch(1).restore() == (1, 1)

    def test_passes_the_deadline_of_its_save(self, on_minio, proxy, culprit):
        proxy.on("PutObject", stall, key="/data/")
        ranks = on_minio.launch(4, coordinator=2, each=through(proxy, culprit))
        failed(
            ranks.run("save", step=1, seed=1, each={culprit: {"deadline": 1}}), "timeout", culprit, "deadline"
        )
        assert not committed(ranks)

    def test_saves_another_step(self, in_folder, culprit):
        ranks = in_folder.launch(4, coordinator=2)
        replies = failed(ranks.run("save", step=1, seed=1, each={culprit: {"step": 2}}), "mismatch")
        assert all("/1steps" in reply.message and "/2steps" in reply.message for reply in replies)
        assert not committed(ranks)


def test_every_absent_rank_is_named(in_folder):
    replies = in_folder.launch(5, timeout=1).run("save", step=1, seed=1, only={0, 2})
    failed(replies[:1], "timeout", says="from rank 1, 3, 4;")


def test_a_rank_that_comes_after_the_others_gave_up_is_told_and_the_next_save_works(in_folder):
    ranks = in_folder.launch(3, timeout=2)
    failed(ranks.run("save", step=1, seed=1, only={0, 1}), "timeout", 2)
    failed(ranks.run("save", step=1, seed=1, only={2}), "timeout", 2)
    ranks.save(2, seed=2)
    assert committed(ranks) == ["2steps"]


@pytest.mark.parametrize("stuck", [0, 1], ids=["the coordinator", "a follower"])
def test_an_urgent_save_supersedes_one_that_is_stuck(on_minio, proxy, stuck):
    rule = proxy.on("PutObject", stall, key="/1steps/.*/data/", times=None)
    ranks = on_minio.launch(3, each=through(proxy, stuck))
    ranks.save(1, seed=1, background=True)
    wait_until(lambda: rule.hits)
    ranks.save(2, seed=2, urgent=True)
    assert committed(ranks) == ["2steps"]
    assert ranks.restore() == (2, 2)
    succeeded(ranks.run("close"))


def test_an_urgent_save_that_ranks_start_at_different_times_is_no_failure(on_minio, proxy):
    rule = proxy.on("PutObject", stall, key="/1steps/.*/data/", times=None)
    ranks = on_minio.launch(3, each=through(proxy, 0))
    ranks.save(1, seed=1, background=True)
    wait_until(lambda: rule.hits)
    ranks.send("save", step=2, seed=2, urgent=True, only={0})
    wait_until(lambda: any("/2steps/" in request.key for request in proxy.requests))
    time.sleep(1)  # for the others to hear that the first save is off
    ranks.send("save", step=2, seed=2, urgent=True, only={1, 2})
    succeeded(ranks.replies())
    succeeded(ranks.run("close"))


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_two_jobs_whose_manifests_cross(on_minio, minio, replace, first):
    if replace:
        on_minio.launch(1).save(1, seed=5)
    with FaultProxy(minio.endpoint) as a, FaultProxy(minio.endpoint) as b:
        gates = [threading.Event(), threading.Event()]
        jobs = []
        for seed, (proxy, gate) in enumerate(zip((a, b), gates, strict=True)):
            rule = proxy.on("PutObject", hold(gate), key="manifest")
            jobs.append(on_minio.launch(2 + seed, each=through(proxy, 0)))
            jobs[-1].send("save", step=1, seed=seed, replace=replace)
            wait_until(lambda rule=rule: rule.hits)
        statuses = {}
        for seed in (first, 1 - first):
            gates[seed].set()
            statuses[seed] = {reply.status for reply in jobs[seed].replies()}
    judge = on_minio.launch(1)
    _, winner = judge.restore()
    assert statuses[winner] == {"ok"}
    assert statuses[1 - winner] == {"ok" if winner != first else "exists"}
    assert committed(judge) == ["1steps"]


def test_jobs_that_race_freely_leave_one_whole_checkpoint(in_folder):
    jobs = [in_folder.launch(world_size, keep=2) for world_size in (2, 2, 3)]
    judge = in_folder.launch(1)
    for step in range(1, 16):
        for number, job in enumerate(jobs):
            job.send("save", step=step, seed=100 * step + number)
        statuses = [{reply.status for reply in job.replies()} for job in jobs]
        assert all(status in ({"ok"}, {"exists"}) for status in statuses), statuses
        latest, seed = judge.restore()
        assert latest == step and statuses[seed - 100 * step] == {"ok"}
        assert len(committed(judge)) == len(set(committed(judge))) >= min(step, 2)


def claim_twice(cluster, claimed, order):
    """Each process saves its own seed, so that the checkpoint shows which of the twins is in it."""
    ranks = cluster.launch(3, timeout=3)
    processes = [*ranks.ranks, ranks.twin(claimed)]
    seeds = [1, 1, 1, 2]
    for group in order:
        for number in group:
            processes[number].send("save", step=1, seed=seeds[number], **ranks.layout())
        time.sleep(0.3)
    replies = [process.reply() for process in processes]

    judge = cluster.launch(1)
    assert all(condition != "damaged" for _, condition in judge.items())
    winners = [seeds[twin] for twin in (claimed, 3) if replies[twin].status == "ok"]
    if not committed(judge):
        assert "ok" not in [reply.status for reply in replies], replies
        return
    judge.ranks[0].do("verify", step=1)
    stored = succeeded(cluster.launch(3).run("restore", step=1))[claimed].own - claimed
    assert winners == [stored], replies


@pytest.mark.parametrize("claimed", [1, 0], ids=["a follower's", "the coordinator's"])
def test_two_processes_claim_one_rank(build, tmp_path, claimed):
    rest = others(claimed, 3)
    orders = [[{claimed, 3}, rest], [rest, {claimed, 3}], [rest | {claimed}, {3}], *[[range(4)]] * 3]

    def run(number, order):
        with Cluster(build, tmp_path / str(number)) as cluster:
            claim_twice(cluster, claimed, order)

    with concurrent.futures.ThreadPoolExecutor(len(orders)) as pool:
        list(pool.map(run, range(len(orders)), orders))


def test_only_one_of_two_coordinators_sends_a_manifest(on_minio, proxy):
    gate = threading.Event()
    rule = proxy.on("PutObject", hold(gate), key="manifest")
    ranks = on_minio.launch(2, endpoint=proxy.endpoint)
    twin = ranks.twin(0)
    ranks.send("save", step=1, seed=1)
    wait_until(lambda: rule.hits)
    twin.send("save", step=1, seed=2, **ranks.layout())
    failed([twin.reply()], "mismatch", says="committed twice")
    gate.set()
    succeeded(ranks.replies(only={0}))

    assert sum("manifest" in request.key for request in proxy.seen("PutObject")) == 1
    assert on_minio.launch(2).restore() == (1, 1)
