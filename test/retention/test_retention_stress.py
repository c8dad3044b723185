"""A trainer, two pruners and a reader at once, with kills."""

import collections
import concurrent.futures
import itertools
import os
import random
import re
import shutil
import subprocess
import threading
import time

import pytest
from retention_runs import read_step, write_step

SAVE_ID = re.compile(r"[0-9a-f]{32}-[0-9a-f]{8}-[0-9a-f]{8}")


class Ledger:
    """Passes on manifests and deletes one at a time, and counts the whole checkpoints after each."""

    def __init__(self):
        self.lock = threading.Lock()
        self.committed, self.cut = set(), set()
        self.fewest = float("inf")

    def __call__(self, request):
        body = request.body
        with self.lock:
            reply = request.forward()
            if request.operation != "PutObject":
                keys = re.findall(r"<Key>(.*?)</Key>", body.decode()) or [request.key]
                parts = [key for key in keys if re.search(r"/(manifest-|catalog-|index/|data/)", key)]
                self.cut.update(SAVE_ID.search(key)[0] for key in parts if "/.s3ckpt/" not in key)
                self.fewest = min(self.fewest, len(self.committed - self.cut))
            elif reply.status == 200:
                self.committed.add(SAVE_ID.search(request.key)[0])
            return reply


class Stress:
    def __init__(self, build, run, proxy, scratch):
        self.program, self.run, self.scratch = build / "bin/s3ckpt", run, scratch
        self.env = os.environ | run.server.env | {"AWS_ENDPOINT_URL": proxy.endpoint}
        self.stop = threading.Event()
        self.counts = collections.Counter()
        self.seconds = {}

    def start(self, *arguments):
        command = [self.program, *map(str, arguments), "--quiet"]
        return subprocess.Popen(
            command, env=self.env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )

    def mortal(self, role, chance, *arguments):
        """Runs the command, and kills every third at a random point of how long the last one took."""
        began = time.monotonic()
        with self.start(*arguments) as process:
            if chance.random() < 1 / 3:
                time.sleep(chance.random() * self.seconds.get(role, 0.1))
                process.kill()
            said = process.communicate(timeout=120)[1]
        if process.returncode >= 0:
            self.seconds[role] = time.monotonic() - began
        self.counts[role, process.returncode] += 1
        return process.returncode, said

    def train(self, chance):
        for step in itertools.count(3):
            folder = write_step(self.scratch / "in", step)
            status, said = self.mortal(
                "trainer", chance, "save", folder, self.run.url, "--step", step, "--keep", 2
            )
            assert status <= 0, said
            yield

    def prune(self, role, chance, *rules):
        while True:
            status, said = self.mortal(role, chance, "prune", self.run.url, *rules)
            assert status <= 0, said
            yield

    def read(self):
        while True:
            folder = self.scratch / "out"
            shutil.rmtree(folder, ignore_errors=True)
            with self.start("restore", self.run.url, folder) as process:
                said = process.communicate(timeout=120)[1]
            if process.returncode:
                assert "pruned while reading" in said
            else:
                read_step(folder)
            self.counts["reader", process.returncode] += 1
            yield

    def repeat(self, turns):
        try:
            for _ in turns:
                if self.stop.is_set():
                    return
        finally:
            self.stop.set()


@pytest.mark.parametrize("saves", [20, pytest.param(100, marks=pytest.mark.full)])
def test_a_whole_checkpoint_always_exists(build, run, proxy, tmp_path, saves):
    ledger, chance = Ledger(), random.Random(saves)
    proxy.on("PutObject", ledger, key="/manifest-", times=None)
    proxy.on("DeleteObjects DeleteObject", ledger, times=None)
    run.save(1, 2, via=proxy)
    # A slow read now and then, so that some are overtaken.
    proxy.on("GetObject", lambda _: time.sleep(0.6 * (chance.random() < 0.3)), key="/data/", times=None)

    stress = Stress(build, run, proxy, tmp_path)
    actors = [
        itertools.islice(stress.train(random.Random(1)), saves),
        stress.prune("strict", random.Random(2), "--keep", 1),
        stress.prune("lenient", random.Random(3), "--keep", 3),
        stress.read(),
    ]
    with concurrent.futures.ThreadPoolExecutor(len(actors)) as pool:
        list(pool.map(stress.repeat, actors))
    print(dict(stress.counts), len(ledger.committed))

    assert 1 <= ledger.fewest < float("inf")
    assert any(status < 0 for _, status in stress.counts)
    run.save(10**6)
    run("prune", "--keep", 1, "--grace", 0)
    assert run.keys() == run.keys("1000000steps/")
    assert run.latest() == 10**6
