"""What the golden checkpoints hold, and how they were saved. Nothing that it yields may ever change.

To add those of a new format: PYTHONPATH=python:test/cli python test/format/specimens.py test/golden/NUMBER
"""

import hashlib
import shutil
import sys
import tempfile
from collections import namedtuple
from pathlib import Path

import numpy as np
import s3ckpt
from folders import safetensors_bytes

RANKS = 3
#: The format's number for each dtype.
DTYPES = {
    **{f"{sign}{bits}": bits << 8 | code for code, sign in enumerate("iu") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": bits << 8 | 2 for bits in (16, 32, 64)},
    **{f"c{bits}": bits << 8 | 5 for bits in (32, 64, 128)},
    "bf16": 0x1004,
    "bool": 0x806,
    "f8_e4m3": 0x80A,
    "f8_e4m3_fnuz": 0x80B,
    "f8_e5m2": 0x80C,
    "f8_e5m2_fnuz": 0x80D,
    "f8_e8m0": 0x80E,
    "f4_e2m1_x2": 0x811,
}

#: `held` is a dimension along which the ranks cut it, "all" for replicas, "commit", or a rank's own name.
Specimen = namedtuple("Specimen", "name kind dtype shape data held")


def noise(seed, size):
    return hashlib.shake_128(seed.encode()).digest(size)


def floats(name, dtype, *, keep=0xFF, exponents=4):
    """Few exponents, as trained weights have. Only the bits `keep` of the top byte are ever set."""
    width = DTYPES[dtype] >> 11
    elements = np.frombuffer(noise(name, 3072 * width), np.uint8).reshape(-1, width).copy()
    elements[:, -1] = (elements[:, -1] & (0x80 | exponents - 1) | 0x38) & keep
    return Specimen(name, "tensor", dtype, (3, 1024), elements.tobytes(), 0)


def specimens():
    for dtype, number in DTYPES.items():
        yield Specimen(f"dtypes/{dtype}", "tensor", dtype, (5, 2), noise(dtype, 10 * (number >> 11)), 0)
    for dtype in ("f8_e5m2", "bf16", "f32", "f64"):
        yield floats(f"planes/{dtype}", dtype)
    yield floats("planes/unsigned", "f32", keep=0x7F)
    yield Specimen("planes/constant", "tensor", "bf16", (3000,), b"\x80\xbf" * 3000, 0)
    yield Specimen("zeros", "tensor", "f32", (1 << 20,), bytes(4 << 20), 0)
    yield Specimen(
        "counting", "tensor", "i64", (30_000,), (np.arange(30_000, dtype="<i8") // 100).tobytes(), 0
    )
    yield Specimen("columns", "tensor", "u16", (2, 7, 3), noise("columns", 84), 1)
    yield Specimen("eight", "tensor", "u8", (1, 2) * 4, noise("eight", 16), 7)
    yield Specimen("scalar", "tensor", "f64", (), noise("scalar", 8), "all")
    yield Specimen("empty", "tensor", "f32", (0, 4), b"", "all")
    yield Specimen("replicated", "tensor", "u8", (5, 1 << 20), noise("replicated", 64) * (5 << 14), "all")
    for index in range(12):
        yield Specimen(f"long/#{index}/{'é' * 1900}", "tensor", "u8", (), bytes([index]), "all")
    for name, kind, data, held in [
        ("blob", "blob", noise("blob", 99), "all"),
        ("no bytes", "blob", b"", "all"),
        ("a%2Fb/#-1", "value", b'{"$tuple":[1,null]}', "all"),
        ("sub/config.json", "file", b"{}\n", "all"),
        ("late", "value", b"true", "commit"),
        ("loader", "blob", b"short", "rank 0"),
        ("loader", "blob", b"and longer", "rank 2"),
    ]:
        yield Specimen(name, kind, "u8", (len(data),), data, held)
    for rank in range(RANKS):
        yield Specimen("rng", "tensor", "u32", (rank + 1,), noise(str(rank), 4 * rank + 4), f"rank {rank}")


def own_rank(specimen):
    return int(specimen.held[5:]) if str(specimen.held).startswith("rank") else None


def files():
    weights = floats("imported", "bf16")
    tensors = {"z.weight": ("BF16", weights.shape, weights.data), "a.bias": ("F32", (2,), noise("bias", 8))}
    return {"model.safetensors": safetensors_bytes(tensors, "  "), "config.json": b"{}", "sub/empty": b""}


def state_of(rank):
    """A rank of None is the commit."""
    state = s3ckpt.State()
    for specimen in specimens():
        name, kind, dtype, shape, data, held = specimen
        if (rank is None) != (held == "commit") or own_rank(specimen) not in (None, rank):
            continue
        place = {"replica": (rank, RANKS)} if held == "all" else {}
        place |= {} if own_rank(specimen) is None else {"flags": s3ckpt.Flags.PER_RANK}
        if kind != "tensor":
            state.add_blob(name, data, kind, **place)
            continue
        array = np.frombuffer(data, np.uint8).reshape(*shape, DTYPES[dtype] >> 11)
        if isinstance(held, int):
            parts = np.array_split(array, RANKS, held)
            array, start = np.ascontiguousarray(parts[rank]), sum(part.shape[held] for part in parts[:rank])
            place = {"offset": [start * (at == held) for at in range(len(shape))], "extent": array.shape[:-1]}
        state.add_tensor(name, array.ctypes.data, dtype, shape, owner=array, **place)
    return state


def save(root, compression="on"):
    run_id, receipts = s3ckpt.new_run_id(), []
    for rank in range(RANKS):
        with s3ckpt.Root(root, rank=rank, world_size=RANKS, run_id=run_id, compression=compression) as opened:
            receipts.append(opened.save(100, state_of(rank), upload_only=True).wait().receipt)
    with s3ckpt.Root(root, world_size=RANKS, run_id=run_id) as opened:
        opened.save(100, state_of(None), receipts=receipts, metadata={"loss": 2.5}).wait()
        opened.pin(100)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sub").mkdir()
        for name, data in files().items():
            Path(folder, name).write_bytes(data)
        s3ckpt.save_folder(folder, root, "imported", compression=compression)
    shutil.rmtree(Path(root, ".s3ckpt"), ignore_errors=True)


if __name__ == "__main__":
    save(sys.argv[1])
