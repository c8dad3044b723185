"""A few seconds of the explorer, from fixed seeds. `make soak` is the long run."""

import re
import subprocess

import pytest


@pytest.fixture
def explore(build):
    def run(*options):
        done = subprocess.run([build / "test/explorer", *map(str, options)], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-20000:] + done.stderr
        return done.stdout

    return run


def digest(output):
    return int(re.search(r"digest (\w+)", output)[1], 16)


def test_every_promise_holds(explore):
    output = explore("--from", 1, "--histories", 1500)
    assert "1500 histories from seed 1 passed" in output
    assert int(re.search(r"(\d+) commits", output)[1]) > 5 * 1500


def test_a_seed_replays_its_history_whatever_ran_before(explore):
    alone = [digest(explore("--from", seed)) for seed in range(101, 111)]
    assert len(set(alone)) == len(alone)
    assert digest(explore("--from", 101, "--histories", 10)) == sum(alone) % 2**64
    assert digest(explore("--from", 101, "--requests")) == alone[0]

    whole, first, second = (
        digest(explore("--from", seed, "--histories", count))
        for seed, count in ((1, 200), (1, 77), (78, 123))
    )
    assert whole == (first + second) % 2**64


def test_every_actor_and_fault_takes_part(explore):
    story = explore("--from", 1, "--histories", 300, "--story")
    expected = [
        *("with rewind", "with fallback", "loads on the side", "replacing", "urgent", "with a deadline"),
        *(".2 ", "pinned", "unpinned", "removed", "pruned the root", "grace -1", "has a clock that is"),
        *(
            "is frozen",
            "is killed",
            "gets SIGTERM",
            "stalls",
            "reply is lost",
            "will land late",
            "sent twice",
            "is denied",
            "is garbled",
        ),
        *("/hold-", "is written whole", "needs its data", "incrementally"),
        *("the store is full", "deletes are denied", "flips a bit", "shortens", "loses"),
    ]
    assert [text for text in expected if text not in story] == []
