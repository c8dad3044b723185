"""Every store operation of a save with pruning, on every rank, goes wrong in every way.

`make test` takes each operation and each fault, but only some of their pairs.
"""

import concurrent.futures
import dataclasses
import os
import signal
import tempfile
import traceback

import pytest
from launch import Cluster, succeeded

FULL = os.environ.get("S3CKPT_TEST_FULL") == "1"
RANKS, COORDINATOR, KEEP = 3, 1, 2
FIRST, OLD, NEW = 1000, 2000, 3000  # seeds: of the earlier saves, the sabotaged one, and the relaunch
MULTIPART = {2: {"ballast": 5 * 2**20 + 1}}

NONE, FAIL, LOSE, DELAY, OUTAGE, KILL, FREEZE = range(7)  # enum sabotage


@dataclasses.dataclass(frozen=True)
class Fault:
    sabotage: int
    outlasts_relaunch: bool = False

    @property
    def silences(self):
        return self.sabotage in (OUTAGE, KILL, FREEZE)

    def applies(self, operation):
        writes = {LOSE: ("put", "remove", "begin", "part", "complete"), DELAY: ("put", "remove", "complete")}
        return operation in writes.get(self.sabotage, [operation])


FAULTS = {
    "fails": Fault(FAIL),
    "loses its reply": Fault(LOSE),
    "lands late": Fault(DELAY),
    "lands after the relaunch": Fault(DELAY, outlasts_relaunch=True),
    "begins an outage": Fault(OUTAGE),
    "is killed": Fault(KILL),
    "freezes": Fault(FREEZE),
    "freezes until after the relaunch": Fault(FREEZE, outlasts_relaunch=True),
}


class Aftermath:
    """A root that holds steps 10 and 20, and what must hold while a save of `step` goes wrong there."""

    def __init__(self, cluster, step):
        self.cluster, self.step, self.replace = cluster, step, step == 20
        self.judge = cluster.launch(1)
        for earlier in (10, 20):
            self.judge.save(earlier, seed=FIRST)

    def start(self, old):
        old.send("save", step=self.step, seed=OLD, replace=self.replace, each=MULTIPART)

    def latest(self):
        """Also checks that as many whole checkpoints are left as were asked for."""
        items = self.judge.items()
        assert all(condition != "damaged" for _, condition in items), items
        steps = [int(name.removesuffix("steps")) for name, condition in items if condition == "committed"]
        assert len(steps) >= KEEP, items
        for step in steps:
            self.judge.ranks[0].do("verify", step=step)
        return self.judge.restore()

    def check_told_the_truth(self, replies):
        latest = self.latest()
        assert latest in [(20, FIRST), (self.step, OLD)]
        for reply in replies:
            if reply.status not in ("unknown", "dead"):
                assert (reply.status == "ok") == (latest[1] == OLD), (latest, replies)

    def relaunch(self):
        new = self.cluster.launch(2, keep=KEEP)
        resumed, _ = new.restore(grid=(1, 2))
        new.save(self.step, seed=NEW, replace=resumed == self.step, grid=(1, 2))
        assert self.latest() == (self.step, NEW)

    def check_pruning_catches_up(self):
        latest = self.latest()
        self.judge.ranks[0].do("prune", keep=KEEP)
        assert self.judge.items() == [[f"{step}steps", "committed"] for step in (self.step - 10, self.step)]
        assert self.latest() == latest


def sabotaged_launch(aftermath, victim, sabotage, at, timeout):
    old = aftermath.cluster.launch(RANKS, coordinator=COORDINATOR, keep=KEEP, timeout=timeout)
    succeeded(old.run("sabotage", each={victim: {"sabotage": sabotage, "at": at}}))
    aftermath.start(old)
    return old


def play(cluster, step, fault, victim, at, timeout):
    """False if a busy machine made the ranks give up before the operation was reached."""
    aftermath = Aftermath(cluster, step)
    old = sabotaged_launch(aftermath, victim, fault.sabotage, at, timeout if fault.silences else 60)
    rank = old.ranks[victim]
    own = rank.reply(until_struck=fault.sabotage == FREEZE)
    if not rank.struck:
        return False
    replies = old.replies(only=set(range(RANKS)) - {victim}) + [own] * bool(own)
    assert fault.silences or all(
        reply.status in ("ok", "unknown") or "sabotaged" in reply.message for reply in replies
    ), replies

    def release():
        if fault.sabotage == DELAY:
            rank.do("land")
        if fault.sabotage == FREEZE:
            os.waitpid(rank.process.pid, os.WUNTRACED)
            rank.process.send_signal(signal.SIGCONT)
            replies.append(rank.reply())

    aftermath.check_told_the_truth(replies)
    if fault.sabotage in (DELAY, FREEZE) and not fault.outlasts_relaunch:
        release()
        aftermath.check_told_the_truth(replies)
    aftermath.relaunch()
    if fault.outlasts_relaunch:
        release()
        # A coordinator that has not yet looked at the store cannot be told from a job that starts later.
        later_job = aftermath.replace and (fault.sabotage, victim, at) == (FREEZE, COORDINATOR, 1)
        assert aftermath.latest() == (step, OLD if later_job and replies[-1].status == "ok" else NEW), replies
    aftermath.check_pruning_catches_up()
    return True


@pytest.fixture(scope="module", params=[30, 20], ids=["a new step", "a replaced step"])
def rehearsal(request, build, tmp_path_factory):
    """The step, and every (rank, number, operation) of its save."""
    with Cluster(build, tmp_path_factory.mktemp("rehearsal")) as cluster:
        old = sabotaged_launch(Aftermath(cluster, request.param), None, NONE, 0, 60)
        succeeded(old.replies())
    operations = [
        (victim, at, operation)
        for victim, rank in enumerate(old.ranks)
        for at, (operation, _) in enumerate(rank.operations, 1)
    ]
    assert {"put", "complete", "found", "list", "remove"} <= {operation for _, _, operation in operations}
    return request.param, operations


def run_side_by_side(cases, run):
    """The cases mostly wait. All failures are shown, since their pattern tells more than the first."""

    def attempt(case):
        try:
            return run(*case)
        except AssertionError:
            return f"{case}\n{traceback.format_exc()}"

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        failures = [failure for failure in pool.map(attempt, cases) if failure]
    assert cases and not failures, f"{len(failures)} of {len(cases)} failed:\n" + "\n".join(failures)


def test_sweep(rehearsal, build, tmp_path):
    step, operations = rehearsal

    def run(name, victim, at, _operation):
        for timeout in (0.5, 2, 8):
            with tempfile.TemporaryDirectory(dir=tmp_path) as root, Cluster(build, root) as cluster:
                if play(cluster, step, FAULTS[name], victim, at, timeout):
                    return
        raise AssertionError("the operation was never reached")

    cases = []
    for turn, point in enumerate(operations):
        names = [name for name, fault in FAULTS.items() if fault.applies(point[2])]
        cases += [(name, *point) for name in (names if FULL else [names[(turn + step) % len(names)]])]
    run_side_by_side(cases, run)
