"""What is saved comes back byte for byte."""

import json
import os
import resource
import shutil
import subprocess

import numpy as np
import pytest
from fault_proxy import FaultProxy, at_random
from folders import MIB, make_folder, make_model, noise, safetensors_bytes, snapshot, stored
from safetensors.numpy import save

BITS = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
    "F4": 4,
    "F6_E2M3": 6,
    "F6_E3M2": 6,
    "A_TYPE_TO_COME": 24,
}


@pytest.fixture
def round_trip(cli, cli_json, root, out):
    """Saves and restores a folder, compares them, and returns the kind of each entry."""

    def run(folder, **options):
        cli("save", folder, root, "--step", 1, **options)
        cli("restore", root, out, **options)
        assert snapshot(out) == snapshot(folder)
        return {entry["name"]: entry["kind"] for entry in cli_json("inspect", root)["entries"]}

    return run


def test_gpt2_keeps_the_last_three_steps(cli, cli_json, minio, bucket, gpt2, out):
    root = f"s3://{bucket}/run"
    for step in (9, 10, 100, 1000):
        cli("save", gpt2, root, "--step", step, "--keep", 3)
    objects = stored(minio, bucket)
    assert {key.split("/")[1] for key in objects} == {"10steps", "100steps", "1000steps"}
    assert "open upload" not in objects.values()
    listed = [(item["step"], item["state"]) for item in cli_json("ls", root)]
    assert listed == [(10, "committed"), (100, "committed"), (1000, "committed")]

    assert cli_json("restore", root, out)["step"] == 1000
    assert snapshot(out) == snapshot(gpt2)
    entries = {entry["name"]: entry for entry in cli_json("inspect", root)["entries"]}
    assert entries["wte.weight"]["shape"] == [50257, 768]
    shutil.rmtree(out)
    for step in (10, 100, 1000):
        cli("rm", root, "--step", step, "--yes")
    assert stored(minio, bucket) == {}


def test_one_request_in_five_fails(cli, minio, bucket, tmp_path, out):
    folder = make_model(tmp_path / "model", rows=6000)
    with FaultProxy(minio.endpoint) as proxy:
        proxy.on("*", at_random(0.2, seed=1), times=None)
        env = {"AWS_ENDPOINT_URL": proxy.endpoint}
        for step in (1, 2):
            cli("save", folder, f"s3://{bucket}", "--step", step, "--keep", 1, env=env)
        cli("restore", f"s3://{bucket}", out, env=env)
    assert snapshot(out) == snapshot(folder)
    assert {key.split("/")[0] for key in stored(minio, bucket)} == {"2steps"}


@pytest.mark.parametrize("compress", ["on", "off"])
def test_every_dtype_and_odd_shapes(cli, cli_json, tmp_path, root, out, compress):
    tensors = {"odd start": ("U8", [3], b"abc")}
    tensors |= {name: (name, [3, 8], noise(3 * bits, bits)) for name, bits in BITS.items()}
    tensors |= {
        "unaligned and long": ("F64", [1_200_000], noise(9_600_000)),
        "scalar": ("F32", [], noise(4)),
        "empty": ("F32", [4, 0], b""),
        "nine dimensions": ("I16", [1] * 8 + [2], noise(4)),
        "odd nibbles": ("F4", [2, 3], noise(3)),
    }
    tensors |= {
        name: ("U8", [1], b"x") for name in ("a/b", "/a//b/", "#1", "50%2F", ".s3ckpt/x", "..", "é\n")
    }
    file = (
        make_folder(tmp_path / "in", {"w.safetensors": safetensors_bytes(tensors, "   ")}) / "w.safetensors"
    )
    cli("save", file, root, "--name", "final", "--compress", compress)
    cli("restore", root, out, "--name", "final")
    assert snapshot(out) == snapshot(file.parent)
    entries = {entry["name"]: entry for entry in cli_json("inspect", root, "--name", "final")["entries"]}
    assert (entries["BF16"]["shape"], entries["F4"]["shape"]) == ([3, 8], [3, 4])
    assert entries["F6_E2M3"]["kind"] == "blob"


def test_a_folder_as_the_hub_delivers_it(round_trip, tmp_path):
    shards = {f"model-0000{i}-of-00002.safetensors": f"h.{i}.weight" for i in (1, 2)}
    files = {
        shard: save({name: np.full((3, 5), i, np.float16)}) for i, (shard, name) in enumerate(shards.items())
    }
    files |= {
        "model.safetensors.index.json": json.dumps(
            {"weight_map": {v: k for k, v in shards.items()}}
        ).encode(),
        "consolidated.safetensors": save({"h.1.weight": np.ones(2)}),
        "vae/model.safetensors": save({"h.1.weight": np.ones(3)}),
        ".gitattributes": b"* text",
        "onnx/deep/empty": b"",
    }
    folder = tmp_path / "snapshots/abc"
    for number, (name, content) in enumerate(files.items()):
        blob = make_folder(tmp_path / "blobs", {str(number): content}) / str(number)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(os.path.relpath(blob, (folder / name).parent))
    (folder / "linked").symlink_to("onnx")
    kinds = round_trip(folder)
    assert [name for name, kind in kinds.items() if kind == "tensor"] == ["h.1.weight", "h.2.weight"]


def test_odd_names_empty_folders_and_programs(round_trip, tmp_path):
    names = [
        "a b/ü 模型.txt",
        "#1",
        "100%",
        "%2F",
        "-x",
        "new\nline",
        "back\\slash",
        "...",
        "n" * 255,
        "run.sh",
    ]
    names += [".s3ckpt/header/x", ".s3ckpt-partial/journal", ".s3ckpt-partial/0", os.fsdecode(b"latin\xe9")]
    folder = make_folder(tmp_path / "my földer", {name: noise(10, i) for i, name in enumerate(names)})
    (folder / "run.sh").chmod(0o755)
    (folder / "nothing/here").mkdir(parents=True)
    assert len(round_trip(folder)) == len(names)


def test_models_whose_tensor_names_clash_stay_files(round_trip, tmp_path):
    one = save({"w": np.ones(2)})
    files = {"a.safetensors": one, "b.safetensors": one, "c.safetensors": save({"README": np.ones(1)})}
    files |= {"README": b"", "no tensors.safetensors": save({})}
    kinds = round_trip(make_folder(tmp_path / "in", files))
    assert (kinds["w"], kinds["b.safetensors"], kinds["c.safetensors"]) == ("tensor", "file", "file")


def test_what_only_looks_like_a_broken_model(round_trip, tmp_path):
    one = save({"w": np.ones(2)})

    def index(*shards):
        return json.dumps({"weight_map": dict(enumerate(shards))}).encode()

    files = {"._model.safetensors": b"\0\5\x16\7", "model.safetensors": one}
    files |= {"model.safetensors.index.json": index("model-00001-of-00001.safetensors")}
    files |= {"pytorch_model.bin.index.json": index("pytorch_model-00001-of-00001.bin")}
    files |= {"cache/.no_exist/abc/model.safetensors": b"", "data/train-00001-of-00009.parquet": b"x"}
    files |= {f"from0/model-0000{i}-of-00002.safetensors": one for i in (0, 1)}
    files |= {f"from0to2/model-0000{i}-of-00002.safetensors": one for i in (0, 1, 2)}
    files |= {f"unpadded/model-{i}-of-11.safetensors": one for i in range(1, 12)}
    files |= {
        "fewer/m-1-of-9.safetensors": one,
        "fewer/m.safetensors.index.json": index("./m-1-of-9.safetensors"),
    }
    assert round_trip(make_folder(tmp_path / "in", files))["w"] == "tensor"


def test_what_was_private_stays_private(cli, tmp_path, root, out):
    modes = {"token": 0o600, "run.sh": 0o700, "team": 0o640, "open": 0o644, "model.safetensors": 0o600}
    modes |= {"keys/deep/key": 0o644, "keys/deep": 0o750, "keys": 0o700, "empty": 0o700}
    files = dict.fromkeys(["token", "run.sh", "team", "open", "keys/deep/key"], b"x")
    folder = make_folder(tmp_path / "in", files | {"model.safetensors": save({"w": np.ones(2)})})
    (folder / "empty").mkdir()
    for name, mode in modes.items():
        (folder / name).chmod(mode)
    cli("save", folder, root, "--step", 1)
    for flags in ([], ["--overwrite", "--dtype", "bf16"]):
        cli("restore", root, out, *flags, umask=0o022)
        assert {name: (out / name).stat().st_mode & 0o777 for name in modes} == modes
        (out / "keys").chmod(0o755)


def test_an_index_as_windows_writes_it(round_trip, tmp_path):
    index = '\ufeff{\r\n"weight_map": {"w": "part.safetensors"}\r\n}\r\n'
    files = {"model.safetensors.index.json": index.encode(), "part.safetensors": save({"w": np.ones(2)})}
    assert round_trip(make_folder(tmp_path / "in", files))["w"] == "tensor"


def test_more_files_than_descriptors(round_trip, tmp_path):
    folder = make_folder(tmp_path / "in", {f"{i % 50}/{i}": noise(i % 100, i) for i in range(3000)})
    kinds = round_trip(folder, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))
    assert len(kinds) == 3000


def test_a_single_file_that_is_no_model(cli, tmp_path, root, out):
    folder = make_folder(tmp_path / "in", {"pytorch_model.bin": noise(9 * MIB)})
    cli("save", "pytorch_model.bin", root, "--step", 0, cwd=folder)
    cli("restore", root, out)
    assert snapshot(out) == snapshot(folder)


def test_urls_as_people_type_them(cli, names, bucket, model, out):
    cli("save", f"{model}/", f"S3://{bucket}/my run/模型+1/", "--step=1_000", "--memory", "512MiB")
    assert names(f"s3://{bucket}/my run/模型+1") == ["1000steps"]
    cli("--quiet", "restore", f"s3://{bucket}/my run/模型+1/1000steps/", f"{out}/a/b/")
    assert snapshot(out / "a/b") == snapshot(model)


@pytest.mark.real_s3
def test_a_copy_by_rclone_restores_on_another_store(cli, minio, bucket, program, save_steps, model, tmp_path):
    save_steps(f"s3://{bucket}/run", 1, 2)
    env = os.environ | minio.env | {"RCLONE_CONFIG": os.devnull}
    remote = f":s3,provider=Minio,env_auth=true,endpoint='{minio.endpoint}':"
    other = minio.new_bucket()
    copies = {
        tmp_path / "disk": ("run", tmp_path / "disk"),
        f"s3://{other}/moved": ("run/1steps", f"{remote}{other}/moved/1steps"),
        f"s3://{other}/renamed": ("run/2steps", f"{remote}{other}/renamed"),
    }
    for number, (url, (source, target)) in enumerate(copies.items()):
        subprocess.run([program("rclone"), "copy", f"{remote}{bucket}/{source}", target], env=env, check=True)
        cli("verify", url)
        cli("restore", url, tmp_path / f"out{number}")
        assert snapshot(tmp_path / f"out{number}") == snapshot(model)


def test_restore_to_a_bucket(cli, minio, bucket, tmp_path, root):
    tensors = {"odd start": ("U8", [3], b"abc"), "long": ("F64", [5 * MIB], noise(40 * MIB))}
    files = {"model.safetensors": safetensors_bytes(tensors), "a/b.txt": b"b", "empty": b""}
    cli("save", make_folder(tmp_path / "in", files), root, "--step", 1)
    cli("restore", root, f"s3://{bucket}/hf", "--memory", "64MiB")
    assert {
        key: minio.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in stored(minio, bucket)
    } == {f"hf/{name}": content for name, content in files.items()}
    assert "already exists" in cli("restore", root, f"s3://{bucket}/hf", status=1).stderr
    cli("restore", root, f"s3://{bucket}/hf", "--overwrite", "--select", "a/b.txt")
