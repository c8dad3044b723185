"""Restoring to another layout, selection or dtype than was saved."""

import json
import subprocess

import numpy as np
import pytest
from folders import PROJECT, make_folder, raw_tensors, safetensors_bytes, snapshot
from safetensors import safe_open
from safetensors.numpy import load_file, save

COUNTING = np.arange(60, dtype=np.float32).reshape(6, 10)
EVERY_HALF = np.arange(1 << 16, dtype=np.uint16)


def listed(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def test_a_trainers_checkpoint_comes_out_whole(cli, save_sample, root, out):
    assert save_sample(root, "notes/a.txt")
    assert "pairs" in cli("restore", root, out).stderr
    assert listed(load_file(out / "model.safetensors")) == {
        "model/layer.weight": COUNTING.tolist(),
        "model/mask": [True, False, True],
        "optimizer/state/0/exp_avg": COUNTING.tolist(),
        "optimizer/state/0/step": 7,
        "phase": [[1, -2], [3, -4]],
        "ranks/0/seed": 100,
        "ranks/1/seed": 101,
    }
    assert json.loads((out / "values.json").read_text()) == {"epoch": 7, "schedule/a/b": {"lr": [0.1, None]}}
    assert (out / "blobs/loader.bin").read_text() == "position 12"
    assert sorted(path.name for path in out.iterdir()) == [
        "blobs",
        "model.safetensors",
        "notes",
        "values.json",
    ]


@pytest.mark.parametrize(
    "options",
    [[], ["--select", "model/*", "--strip-prefix", "model/"], ["--select=model", "--strip-prefix=model"]],
)
def test_a_model_with_its_config_is_laid_out_for_from_pretrained(cli, save_sample, root, out, options):
    assert save_sample(root, "config.json")
    cli("restore", root, out, *options)
    with safe_open(out / "model.safetensors", "np") as file:
        assert (file.metadata(), file.keys()) == ({"format": "pt"}, ["layer.weight", "mask"])
    if options:
        assert set(snapshot(out)) == {"config.json", "model.safetensors"}
    else:
        assert load_file(out / "state.safetensors")["optimizer/state/0/exp_avg"].tolist() == COUNTING.tolist()


@pytest.mark.parametrize(("world_size", "dim", "share"), [(2, 0, 3), (4, 0, 2), (3, 1, 4), (4, -1, 3)])
def test_slices_are_cut_as_torch_chunk_does(cli, save_sample, root, out, world_size, dim, share):
    assert save_sample(root)
    expected = np.split(COUNTING, range(share, share * world_size, share), dim)
    for rank in range(world_size):
        cli("restore", root, out / str(rank), "--rank", rank, "--world-size", world_size, "--dim", dim)
        tensors = load_file(out / str(rank) / "model.safetensors")
        assert np.array_equal(tensors["model/layer.weight"], expected[rank])
        assert np.array_equal(tensors["optimizer/state/0/exp_avg"], expected[rank])
        assert tensors["optimizer/state/0/step"] == 7
        assert tensors["seed" if world_size == 2 else f"ranks/{rank % 2}/seed"] == 100 + rank % 2


def test_shards_have_an_index_and_join_again(cli, tmp_path, root, out):
    tensors = {f"h.{i}": np.full(size, i, np.uint8) for i, size in enumerate([400, 600, 1, 5000, 10])}
    cli("save", make_folder(tmp_path / "in", {"model.safetensors": save(tensors)}), root, "--step", 1)
    cli("restore", root, out, "--max-shard-size", "1KB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = [f"model-0000{i}-of-00004.safetensors" for i in (1, 1, 2, 3, 4)]
    assert index == {"metadata": {"total_size": 6011}, "weight_map": dict(zip(tensors, shards, strict=True))}
    assert all(
        np.array_equal(load_file(out / shard)[name], tensors[name])
        for name, shard in index["weight_map"].items()
    )

    cli("save", out, root, "--step", 2)
    cli("restore", root, tmp_path / "joined", "--max-shard-size", "1 GiB")
    assert list(snapshot(tmp_path / "joined")) == ["model.safetensors"]
    assert listed(load_file(tmp_path / "joined/model.safetensors")) == listed(tensors)
    assert "older model" in cli("restore", root, tmp_path / "joined").stderr


@pytest.mark.parametrize(
    ("options", "files", "tensors"),
    [
        (["--select", "h.*"], {"config.json", "model.safetensors"}, {"h.0.ids"}),
        (["--exclude", "h.*", "--exclude", "*.json"], {"model.safetensors"}, {"wte"}),
        (["--select", "*.safetensors"], {"model.safetensors"}, {"wte", "h.0.ids"}),
        (["--select", "config.json"], {"config.json"}, None),
        (["--strip-prefix", "h."], {"config.json", "model.safetensors"}, {"wte", "0.ids"}),
    ],
)
def test_selection(cli, save_steps, root, out, options, files, tensors):
    save_steps(root, 1)
    cli("restore", root, out, *options)
    assert set(snapshot(out)) == files
    assert not tensors or set(load_file(out / "model.safetensors")) == tensors


def test_a_selection_that_makes_no_sense_writes_nothing(cli, tmp_path, root, out):
    files = {"model.safetensors": save({"a.w": np.ones(1), "w": np.ones(1)})}
    cli("save", make_folder(tmp_path / "in", files), root, "--step", 1)
    assert 'matches "b*"' in cli("restore", root, out, "--select", "w", "--select", "b*", status=1).stderr
    assert 'starts with "b."' in cli("restore", root, out, "--strip-prefix", "b.", status=1).stderr
    assert "both be called w" in cli("restore", root, out, "--strip-prefix", "a.", status=1).stderr
    assert not out.exists()


@pytest.fixture
def hard_floats(cli, tmp_path, root):
    """Saves every half and fp8 value, and fp32 values on and beside every tie. Returns the file."""
    tails = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000, 0xFFFF], np.uint32)
    singles = (EVERY_HALF.astype(np.uint32)[:, None] << 16 | tails).ravel()
    with np.errstate(invalid="ignore"):
        doubles = singles.view(np.float32).astype(np.float64)[::7] * (1 + 2.0**-30)
    arrays = {
        "F64": doubles,
        "F32": singles,
        "F16": EVERY_HALF,
        "BF16": EVERY_HALF,
        "I32": np.arange(3, dtype="i4"),
    }
    arrays |= dict.fromkeys(
        ["F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], np.arange(256, dtype=np.uint8)
    )
    content = safetensors_bytes(
        {name: (name, array.shape, array.tobytes()) for name, array in arrays.items()}
    )
    cli("save", make_folder(tmp_path / "in", {"model.safetensors": content}), root, "--step", 1)
    return tmp_path / "in/model.safetensors"


def as_float32(dtype, _, data):
    if dtype == "BF16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, {"F64": "f8", "F32": "f4", "F16": "f2"}[dtype]).astype(np.float32)


def round_to_bf16(values):
    exact = values.astype(np.float64)
    spacing = np.ldexp(1.0, np.maximum(np.frexp(exact)[1], -125) - 8)
    return (np.rint(exact / spacing) * spacing).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "rounded"),
    [("fp32", np.copy), ("bf16", round_to_bf16), ("fp16", lambda v: v.astype("f2").astype("f4"))],
)
@np.errstate(all="ignore")
def test_dtype_rounds_to_nearest_even(cli, hard_floats, root, out, dtype, rounded):
    cli("restore", root, out, "--dtype", dtype)
    before, after = raw_tensors(hard_floats), raw_tensors(out / "model.safetensors")
    assert after["I32"] == before["I32"]
    for name in ("F64", "F32", "F16", "BF16"):
        expected, found = rounded(as_float32(*before[name])), as_float32(*after[name])
        assert np.array_equal(expected, found, equal_nan=True)
        assert np.array_equal(np.signbit(expected[expected == 0]), np.signbit(found[expected == 0]))
    largest = {"F8_E4M3": 448, "F8_E5M2": np.inf, "F8_E4M3FNUZ": 240, "F8_E5M2FNUZ": 57344}
    assert {name: max(v for v in as_float32(*after[name]) if v > 0) for name in largest} == largest


@pytest.mark.full
def test_dtype_equals_pytorch(cli, hard_floats, root, out):
    for dtype in ("float32", "bfloat16", "float16"):
        cli("restore", root, out / dtype, "--dtype", dtype)
    script = """if True:
        import pathlib, sys, torch
        from safetensors.torch import load_file
        before = {name: t for name, t in load_file(sys.argv[1]).items() if t.is_floating_point()}
        for folder in pathlib.Path(sys.argv[2]).iterdir():
            after = load_file(folder / "model.safetensors")
            for name, tensor in before.items():
                expected = tensor.to(getattr(torch, folder.name))
                torch.testing.assert_close(after[name], expected, rtol=0, atol=0, equal_nan=True)
                print(name)
    """
    python = subprocess.check_output([PROJECT / "scripts/setup-torch"], text=True).strip()
    assert len(subprocess.check_output([python, "-c", script, hard_floats, out]).split()) == 3 * 8


@pytest.mark.parametrize(("option", "name"), [("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "float32")])
def test_a_converted_model_has_its_new_dtype_in_its_config(cli, tmp_path, root, out, option, name):
    config = (
        '\ufeff{"note": "a \\"dtype\\": \\"float64\\" \\\\", "dtype" :\r\n"FIRST", "a": [1e-05, Infinity],\n'
        ' "text": {"torch_dtype": "SECOND", "ids": {"dtype": "int8"}, "dtype": null},\n'
        ' "keys": ["dtype", "float64"], "bnb_4bit_compute_dtype": "float64"}\n'
    )
    saved = config.replace("FIRST", "float64").replace("SECOND", "bfloat16").encode()
    files = {"model.safetensors": save({"w": COUNTING}), "config.json": saved, "other/config.json": saved}
    cli("save", make_folder(tmp_path / "in", files), root, "--step", 1)
    cli("restore", root, out / "converted", "--dtype", option)
    assert (out / "converted/config.json").read_bytes() == config.replace("FIRST", name).replace(
        "SECOND", name
    ).encode()
    assert (out / "converted/other/config.json").read_bytes() == saved
    cli("restore", root, out / "sharded", "--max-shard-size", "1KB")
    assert (out / "sharded/config.json").read_bytes() == saved


@pytest.mark.parametrize("config", [b"", b'{"dtype": "float32', b'"dtype', b'"\\', b'{}\0"dtype": "float32"'])
def test_a_config_that_is_no_json_does_not_stop_a_conversion(cli, tmp_path, root, out, config):
    files = {"model.safetensors": save({"w": COUNTING}), "config.json": config}
    cli("save", make_folder(tmp_path / "in", files), root, "--step", 1)
    cli("restore", root, out, "--dtype", "fp16")
    assert (out / "config.json").read_bytes() == config.replace(
        b': "float32', b': "float16"', config.endswith(b"2")
    )


def test_an_adapter_is_laid_out_for_peft(cli, save_sample, root, out):
    assert save_sample(root, "adapter_config.json")
    cli("restore", root, out, "--select", "model")
    assert set(snapshot(out)) == {"adapter_config.json", "adapter_model.safetensors"}
    assert set(load_file(out / "adapter_model.safetensors")) == {"layer.weight", "mask"}
