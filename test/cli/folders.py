"""Files for the command to save, and ways to look at what comes back."""

import hashlib
import json
import os
import struct
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

MIB = 1 << 20
PROJECT = Path(__file__).resolve().parents[2]


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def safetensors_bytes(tensors, padding=""):
    """From {name: (dtype, shape, bytes)}, for the types and layouts that NumPy cannot make."""
    header, offset = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, offset + len(data)]}
        offset += len(data)
    text = (json.dumps(header) + padding).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(data for _, _, data in tensors.values())


def raw_tensors(path):
    """The reverse of safetensors_bytes."""
    content = Path(path).read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    return {
        name: (t["dtype"], t["shape"], content[start + t["data_offsets"][0] : start + t["data_offsets"][1]])
        for name, t in header.items()
    }


def make_folder(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def make_model(folder, seed=0, rows=64):
    """A folder whose tensor "wte" takes 4 KiB a row."""
    random = np.random.default_rng(seed)
    make_folder(folder, {"config.json": json.dumps({"seed": seed}).encode()})
    tensors = {"wte": random.standard_normal((rows, 1024), np.float32), "h.0.ids": np.arange(5)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def snapshot(folder):
    """Each path below the folder, through links, with its hash and whether it may be run."""
    found = {}
    for parent, folders, files in os.walk(folder, followlinks=True):
        found |= {os.path.relpath(Path(parent, name), folder): "folder" for name in folders}
        for path in (Path(parent, name) for name in files):
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            found[os.path.relpath(path, folder)] = (digest, bool(path.stat().st_mode & 0o100))
    return found


def stored(server, bucket):
    """Every key with its ETag, and every open upload, as boto3 sees them."""
    pages = server.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
    objects = {item["Key"]: item["ETag"] for page in pages for item in page.get("Contents", [])}
    uploads = server.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
    return objects | {upload["Key"]: "open upload" for upload in uploads}


def data_files(checkpoint):
    return sorted(checkpoint.glob("*/data/*"))


def flip_byte(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x40]))
