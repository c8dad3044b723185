"""Floats that take the exponent codec, as test/golden/exponents-1 holds them. These may never change."""

import shutil
import sys
from pathlib import Path

import numpy as np
import s3ckpt
from specimens import DTYPES, noise

#: The dtype, the bits of its exponent, the number of elements, and whether any is negative.
FORMS = {
    "bf16": ("bf16", 8, 2 * 8192 + 64 + 5, True),
    "one group": ("bf16", 8, 64, True),
    "f32": ("f32", 8, 8192, True),
    "second moment": ("f32", 8, 3001, False),
    "f16": ("f16", 5, 8192 + 700, True),
    "f8_e4m3": ("f8_e4m3", 4, 9000, True),
    "f8_e5m2": ("f8_e5m2", 5, 9000, True),
}


def weights(name):
    """Each smaller exponent is half as common, and a few elements are noise in every bit."""
    dtype, exponent_bits, count, signed = FORMS[name]
    width = DTYPES[dtype] >> 11
    elements = np.frombuffer(noise(name, count * width), f"<u{width}").astype(np.int64)
    dice = np.frombuffer(noise(f"{name} exponents", 2 * count), "<u2").astype(np.int64)
    halvings = sum(dice < 1 << bit for bit in range(16))
    shift, top = 8 * width - 1 - exponent_bits, 2**exponent_bits - 1
    shaped = elements & ~(top << shift) | np.maximum(top // 2 - halvings, 0) << shift
    elements = np.where(np.arange(count) % 199 == 198, elements, shaped)
    return (elements if signed else elements & 2 ** (8 * width - 1) - 1).astype(f"<u{width}")


def state_of(arrays):
    state = s3ckpt.State()
    for name, array in arrays.items():
        state.add_tensor(name, array.ctypes.data, FORMS[name][0], array.shape, owner=array)
    return state


def save(root, **options):
    """Step 1 holds nothing that shrinks, and step 2 holds the floats."""
    notes = s3ckpt.State()
    notes.add_blob("notes", b"1")
    with s3ckpt.Root(root, **options) as opened:
        opened.save(1, notes).wait()
        opened.save(2, state_of({name: weights(name) for name in FORMS})).wait()
    shutil.rmtree(Path(root, ".s3ckpt"), ignore_errors=True)


if __name__ == "__main__":
    save(sys.argv[1])
