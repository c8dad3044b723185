"""Ranks that are real processes, each a test/programs/rank.c."""

import contextlib
import json
import os
import secrets
import select
import subprocess
import time
import types

LATEST = -1
PATIENCE = 90  # seconds after which a rank counts as hung


class Rank:
    def __init__(self, program, env):
        self.process = subprocess.Popen(
            [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env={**os.environ, **env}
        )
        self.unread = b""
        self.operations = []  # that the saboteur has numbered, as (operation, key)
        self.struck = None

    def send(self, command, **arguments):
        self.process.stdin.write(json.dumps({"do": command, **arguments}).encode() + b"\n")

    def _line(self):
        while b"\n" not in self.unread:
            poll = select.poll()
            poll.register(self.process.stdout, select.POLLIN)
            assert poll.poll(PATIENCE * 1000), "the rank hangs"
            data = self.process.stdout.read(65536)
            if not data:
                return {"status": "dead", "message": f"exit status {self.process.wait()}"}
            self.unread += data
        line, _, self.unread = self.unread.partition(b"\n")
        return json.loads(line)

    def reply(self, until_struck=False):
        """The answer to the oldest command. With `until_struck`, None if the saboteur strikes first."""
        while "status" not in (line := self._line()):
            self.operations.append((line["operation"], line["key"]))
            if line["struck"]:
                self.struck = self.operations[-1]
                if until_struck:
                    return None
        return types.SimpleNamespace(**line)

    def do(self, command, **arguments):
        self.send(command, **arguments)
        return succeeded([self.reply()])[0]

    def end(self):
        self.process.kill()
        with self.process:
            pass


class Launch:
    """The ranks of one job. `each` maps a rank to arguments that are laid over the common ones."""

    def __init__(self, cluster, world_size, *, each=None, shape=(24, 40), **options):
        self.cluster, self.shape = cluster, shape
        self.options = {"url": cluster.url, "world_size": world_size, "timeout": 60, **options}
        if "meeting" not in options:
            self.options["run_id"] = (
                f"{time.time_ns() // 10**6:012x}{secrets.token_hex(10)}"  # as the library's
            )
        self.ranks = [cluster.spawn() for _ in range(world_size)]
        for number, rank in enumerate(self.ranks):
            rank.send("open", **self.options | {"rank": number} | (each or {}).get(number, {}))
        succeeded(self.replies())

    def twin(self, number):
        """A further process that claims to be this rank."""
        rank = self.cluster.spawn()
        rank.do("open", **self.options, rank=number)
        return rank

    def layout(self, grid=None):
        down, across = grid or (len(self.ranks), 1)
        return {"rows": self.shape[0], "columns": self.shape[1], "down": down, "across": across}

    def send(self, command, *, only=None, each=None, grid=None, **arguments):
        for number in range(len(self.ranks)) if only is None else only:
            own = (each or {}).get(number, {})
            self.ranks[number].send(command, **self.layout(grid) | arguments | own)

    def replies(self, only=None):
        return [rank.reply() for number, rank in enumerate(self.ranks) if only is None or number in only]

    def run(self, command, *, only=None, **arguments):
        self.send(command, only=only, **arguments)
        return self.replies(only)

    def save(self, step, seed, **arguments):
        return succeeded(self.run("save", step=step, seed=seed, **arguments))

    def restore(self, step=LATEST, **arguments):
        """The step, and the seed of the one save that every element on every rank came from."""
        replies = succeeded(self.run("restore", step=step, **arguments))
        found = {(reply.step, seed) for reply in replies for seed in reply.seeds}
        assert len(found) == 1, f"a mixture: {found}"
        return found.pop()

    def items(self):
        """The root's listing, as [name, condition]."""
        return self.ranks[0].do("list").items


class Cluster(contextlib.ExitStack):
    """Starts processes on one root, and ends them when it is left."""

    def __init__(self, build, url, env=None):
        super().__init__()
        self.program, self.url, self.env = build / "test/rank", str(url), env or {}

    def spawn(self):
        rank = Rank(self.program, self.env)
        self.callback(rank.end)
        return rank

    def launch(self, world_size, **options):
        return Launch(self, world_size, **options)


def succeeded(replies):
    assert all(reply.status == "ok" for reply in replies), replies
    return replies


def failed(replies, status, culprit=None, says=""):
    for reply in replies:
        assert reply.status == status and says in reply.message, replies
        assert culprit in (None, reply.culprit), replies
    return replies


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
