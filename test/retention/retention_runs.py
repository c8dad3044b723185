"""Runs of small checkpoints whose content follows from their step."""

import contextlib
import json
import random


def content(step, size=100_000):
    return {"step.txt": str(step).encode(), "weights.bin": random.Random(step).randbytes(size)}


def write_step(folder, step):
    folder.mkdir(exist_ok=True)
    for name, data in content(step).items():
        (folder / name).write_bytes(data)
    return folder


def read_step(folder):
    """The step that was restored there, which must be exact."""
    found = {path.name: path.read_bytes() for path in folder.iterdir()}
    step = int(found["step.txt"])
    assert found == content(step)
    return step


class Run:
    def __init__(self, cli, server, bucket, scratch, prefix="run"):
        self._cli, self._scratch = cli, scratch
        self.server, self.bucket, self.prefix = server, bucket, prefix
        self.url = f"s3://{bucket}/{prefix}"

    def __call__(self, command, *arguments, via=None, **options):
        env = self.server.env | ({"AWS_ENDPOINT_URL": via.endpoint} if via else {})
        where = [arguments[0], self.url, *arguments[1:]] if command == "save" else [self.url, *arguments]
        return self._cli(command, *where, env=env, **options)

    def save(self, *steps, flags=(), **options):
        for step in steps:
            done = self(
                "save", write_step(self._scratch / f"in{step}", step), "--step", step, *flags, **options
            )
        return done

    def latest(self):
        folder = self._scratch / f"out{random.getrandbits(64)}"
        self("restore", folder)
        return read_step(folder)

    def states(self):
        return [(row["name"], row["state"]) for row in json.loads(self("ls", "--json").stdout)]

    def keys(self, under=""):
        pages = self.server.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=f"{self.prefix}/{under}"
        )
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def folders(self):
        """As another client sees them."""
        return {key.removeprefix(self.prefix).split("/")[1] for key in self.keys()} - {".s3ckpt"}

    def uploads(self):
        """Of the bucket. MinIO lists other buckets' too, but then does not know their parts."""
        client, keys = self.server.client, []
        for item in client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", []):
            with contextlib.suppress(client.exceptions.NoSuchUpload):
                client.list_parts(Bucket=self.bucket, Key=item["Key"], UploadId=item["UploadId"])
                keys.append(item["Key"])
        return keys
