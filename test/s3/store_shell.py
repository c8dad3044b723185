"""A store, as test/programs/s3_shell.c exposes it."""

import functools
import json
import os
import random
import subprocess
import types

MIB = 1 << 20
PART = 5 * MIB


@functools.cache
def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


class StoreError(Exception):
    def __init__(self, reply):
        super().__init__(f"{reply.status}: {reply.message}")
        self.status, self.message, self.reply = reply.status, reply.message, reply


class Shell:
    """Each method raises StoreError on failure. `last` is the last reply, and `log` all that was logged."""

    def __init__(self, program, folder, env):
        variables = {name: str(value) for name, value in (os.environ | env).items() if value is not None}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([program], env=variables, text=True, **pipes)
        self.file = folder / f"data-{self.process.pid}"
        self.last, self.log = None, []

    def send(self, op, **request):
        print(json.dumps({"op": op, "file": str(self.file), **request}), file=self.process.stdin, flush=True)

    def call(self, op, **request):
        self.send(op, **request)
        return self.receive()

    def receive(self):
        line = self.process.stdout.readline()
        assert line, f"the shell ended with {self.process.wait()}"
        self.last = types.SimpleNamespace(**json.loads(line))
        self.log += self.last.log
        if self.last.status != "ok":
            raise StoreError(self.last)
        return self.last.result

    def open(self, url, **options):
        self.call("open", url=url, **options)
        return self

    def put(self, key, data, **options):
        self.file.write_bytes(data)
        self.call("put", key=key, **options)

    def upload(self, key, data, part_size=PART, **options):
        self.file.write_bytes(data)
        self.call("upload", key=key, part_size=part_size, **options)

    def get(self, key, offset, size, **options):
        self.call("get", key=key, offset=offset, size=size, **options)
        return self.file.read_bytes()

    def load(self, key, limit=64 * MIB, **options):
        self.call("load", key=key, limit=limit, **options)
        return self.file.read_bytes()

    def list(self, prefix="", **options):
        return sorted(item["key"] for item in self.call("list", prefix=prefix, **options))

    def uploads(self, prefix=""):
        return self.call("list", prefix=prefix, uploads=True)

    def remove(self, keys):
        self.call("remove", keys=keys)

    def close(self):
        self.process.communicate(timeout=30)
        self.file.unlink(missing_ok=True)
        assert self.process.returncode == 0
