"""The exponent codec, as the library and the independent reader see it."""

import numpy as np
import pytest
import reader
import s3ckpt
from goldens import golden_and_fresh
from weights import FORMS, save, state_of, weights

root = golden_and_fresh("exponents-1", save)


def test_the_library_restores_them(root):
    arrays = {name: np.zeros_like(weights(name)) for name in FORMS}
    with s3ckpt.Root(root) as opened, opened.open(2) as checkpoint:
        checkpoint.read(state_of(arrays))
        checkpoint.verify()
    for name, array in arrays.items():
        assert array.tobytes() == weights(name).tobytes(), name


def test_the_independent_reader_gets_the_same(root):
    checkpoint = reader.latest(root)
    for name in FORMS:
        assert checkpoint.read(name)[1] == weights(name).tobytes(), name
    assert checkpoint.seen["codec 4"] == len(FORMS)
    assert checkpoint.seen["literals"] > 0


@pytest.mark.parametrize(
    ("compression", "requires", "codec"),
    [("auto", ["exponent-codec"], 4), ("on", ["exponent-codec"], 4), ("compatible", [], 3), ("off", [], 0)],
)
def test_the_feature_is_listed_only_where_the_codec_is_used(tmp_path, compression, requires, codec):
    save(tmp_path, compression=compression)
    plain, floats = (reader.Checkpoint(tmp_path / f"{step}steps") for step in (1, 2))
    assert (plain.manifest["requires"], floats.manifest["requires"]) == ([], requires)
    assert floats.read("bf16")[1] == weights("bf16").tobytes()
    assert floats.seen[f"codec {codec}"] == 1


@pytest.mark.parametrize("blocking", [False, True])
def test_auto_shrinks_every_chunk_of_weights_however_fast_the_store(tmp_path, blocking):
    array = np.tile(weights("bf16"), 1500)
    with s3ckpt.Root(tmp_path, part_size=5 << 20, memory_budget=24 << 20) as opened:
        opened.save(1, state_of({"bf16": array}), blocking=blocking).wait()
        back = np.zeros_like(array)
        with opened.open(1) as checkpoint:
            checkpoint.read(state_of({"bf16": back}))
    assert np.array_equal(back, array)
    assert reader.latest(tmp_path).manifest["stored_bytes"] < 0.645 * array.nbytes
