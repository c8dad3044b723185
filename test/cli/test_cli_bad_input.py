"""Bad input gets one message with its cause and remedy, the right status, and changes nothing stored."""

import io
import os
import signal
import subprocess
import threading
import zipfile

import pytest
from fault_proxy import FaultProxy
from folders import MIB, flip_byte, make_folder, make_model, noise, safetensors_bytes, stored
from s3_server import free_ports

GOOD = safetensors_bytes({"w": ("F32", [4], noise(16))})


@pytest.fixture
def refuses(cli, minio, bucket, save_steps):
    """Runs the command beside s3://BUCKET/run, which holds step 1 and is called ROOT in the arguments."""
    root = f"s3://{bucket}/run"
    save_steps(root, 1)
    before = stored(minio, bucket)

    def run(*arguments, status, saying, **options):
        done = cli(*(root if word == "ROOT" else word for word in arguments), status=status, **options)
        assert done.stdout == ""
        assert done.stderr.startswith("s3ckpt: ")
        assert done.stderr.count("s3ckpt: ") == 1
        assert all(words in done.stderr for words in saying), done.stderr
        assert stored(minio, bucket) == before

    return run


def test_broken_models(refuses, tmp_path):
    cases = [
        ({"model.safetensors": GOOD[:-1]}, "truncated"),
        ({"model.safetensors": GOOD[:20]}, "truncated"),
        ({"model.safetensors": b""}, "truncated"),
        ({"MODEL.SAFETENSORS": GOOD[:-1]}, "truncated"),
        ({"weights.safetensors": GOOD + b"\n"}, "too long"),
        ({"model.safetensors": b"version https://example.com/spec/v1\n"}, "git lfs pull"),
        ({"model.safetensors": b"<!DOCTYPE html>"}, "not a valid safetensors file"),
        ({"model.safetensors": GOOD.replace(b"[4]", b"[5]")}, "tensor w"),
        ({"model.safetensors.index.json": b'{"weight_map": {"w": "part.safetensors"}}'}, "part.safetensors"),
        ({"model.safetensors.index.json": b'{"weight_map": {"w'}, "not an index"),
    ]
    for number, (files, cause) in enumerate(cases):
        for depth in ("", "unet/", "a/.b/c/"):
            deep = {depth + name: content for name, content in files.items()}
            folder = make_folder(tmp_path / f"{number}-{len(depth)}", deep)
            refuses(
                "save", folder, "ROOT", "--step", 2, "--keep", 1, status=1, saying=[cause, *deep, "again"]
            )


def test_truncated_models_of_other_formats(refuses, cli, tmp_path):
    def archive(comment=b""):
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
            file.writestr("archive/data/0", bytes(100_000))
            file.comment = comment
        return stream.getvalue()

    whole = archive()
    cases = {"pytorch_model.bin": whole[:-1], "a/optimizer.pt": whole[:70_000], "a/b/last.ckpt": whole[:30]}
    cases |= {"consolidated.00.pth": whole[:4], "a/pytorch_model.bin": b"", "llama.gguf": b""}
    cases |= {"Model.PT": whole[:-1]}
    for number, (name, content) in enumerate(cases.items()):
        folder = make_folder(tmp_path / str(number), {name: content, "config.json": b"{}"})
        refuses("save", folder, "ROOT", "--step", 2, "--keep", 1, status=1, saying=[name, "is truncated"])

    fine = {"model.pt": whole, "noted.ckpt": archive(b"x" * 65535), "pickled.pt": b"\x80\x02}q\0."}
    fine |= {"logs.zip": whole[:30], "site.pth": b"", "val.bin": b"", ".no_exist/a/pytorch_model.bin": b""}
    cli("save", make_folder(tmp_path / "fine", fine), tmp_path / "root", "--step", 1)


def test_pointers_in_place_of_weights(refuses, cli, tmp_path):
    pointer = b"version https://example.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 548118077\n"
    names = ["pytorch_model.bin", "llama.gguf", "a/last.ckpt", "tf_model.h5", "variables.data-00000-of-00001"]
    cases = [{name: pointer} for name in names] + [
        {"pytorch_model.bin": pointer, "tf_model.h5": pointer},
        {"model-00001-of-00002.bin": GOOD, "model-00002-of-00002.bin": pointer},
        {"unet/model.bin": pointer, "vae/model.safetensors": GOOD},
    ]
    for number, files in enumerate(cases):
        folder = make_folder(tmp_path / str(number), files)
        refuses("save", folder, "ROOT", "--step", 2, "--keep", 1, status=1, saying=["git lfs pull"])

    others = {"pytorch_model.bin": pointer, "original/consolidated.00.pth": pointer}
    folder = make_folder(tmp_path / "fine", others | {"model.safetensors": GOOD, "logo.png": pointer})
    assert cli("save", folder, tmp_path / "root", "--step", 1).stderr.count("Git LFS pointer") == len(others)


def test_missing_shards(refuses, cli, tmp_path):
    index = b'{"weight_map": {"a": "pytorch_model-a.bin", "b": "pytorch_model-b.bin"}}'
    cases = [
        (["model-00001-of-00002.safetensors"], "shard 2 is missing"),
        (["model-00002-of-00002.safetensors"], "shard 1 is missing"),
        (["model-00000-of-00002.safetensors"], "shard 1 is missing"),
        (["m-1-of-000003.safetensors", "m-3-of-000003.safetensors"], "shard 2 is missing"),
        (["model-00001-of-00002.fp16.safetensors", "model-00002-of-00002.safetensors"], "shard 2 is missing"),
        (["model.safetensors", "vae/diffusion_pytorch_model-00001-of-00002.safetensors"], "shard 2"),
        (["a/model-00001-of-00002.safetensors", "b/model-00002-of-00002.safetensors"], "shard 2"),
        (["pytorch_model-00001-of-00002.bin"], "shard 2 is missing"),
        (["model-00001-of-00002.pt"], "shard 2 is missing"),
        (["flax_model-00002-of-00002.msgpack"], "shard 1 is missing"),
        (["llama-00002-of-00003.gguf"], "shard 1 is missing"),
        (["variables/variables.data-00000-of-00002"], "shard 1 is missing"),
        (["variables/variables.data-00001-of-00002"], "shard 0 is missing"),
        (["ckpt-7.data-00000-of-00003", "ckpt-7.data-00002-of-00003"], "shard 1 is missing"),
        (["x/pytorch_model.bin.index.json", "x/pytorch_model-a.bin"], "pytorch_model-b.bin"),
        (
            ["model.safetensors", "x/model.safetensors.index.fp16.json", "x/adapter.safetensors"],
            "model-a.bin",
        ),
    ]
    for number, (names, cause) in enumerate(cases):
        folder = make_folder(
            tmp_path / str(number), {name: index if "index" in name else GOOD for name in names}
        )
        refuses("save", folder, "ROOT", "--step", 2, "--keep", 1, status=1, saying=[cause, "again"])
    alone = tmp_path / "0/model-00001-of-00002.safetensors"
    refuses("save", alone, "ROOT", "--step", 2, "--keep", 1, status=1, saying=["Save the folder"])
    whole = {"v.data-00000-of-00002": b"", "v.data-00001-of-00002": GOOD, "w.data-00000-of-00001": GOOD}
    cli("save", make_folder(tmp_path / "whole", whole), tmp_path / "root", "--step", 1)


def test_folders_with_nothing_in_them(refuses, tmp_path):
    folder = make_folder(tmp_path / "in", {"notes.txt": b""})
    (folder / "logs").mkdir()
    refuses("save", folder, "ROOT", "--step", 2, "--keep", 1, status=1, saying=["nothing to save"])
    make_folder(folder, {"model.safetensors": safetensors_bytes({})})
    refuses("save", folder, "ROOT", "--step", 2, "--keep", 1, status=2, saying=["nothing to save"])


def test_paths_that_cannot_be_saved(refuses, tmp_path):
    makers = {
        "No such file": lambda folder: folder.rmdir(),
        "is empty": lambda folder: None,
        "link to nothing": lambda folder: (folder / "a").symlink_to("gone"),
        "contains it": lambda folder: (folder / "a").symlink_to("."),
        "pipe": lambda folder: os.mkfifo(folder / "a"),
    }
    for number, (cause, make) in enumerate(makers.items()):
        folder = tmp_path / str(number)
        folder.mkdir()
        make(folder)
        refuses("save", folder, "ROOT", "--step", 2, "--keep", 1, status=1, saying=[cause, str(folder)])


def test_a_root_inside_the_saved_folder(cli, model):
    assert "root elsewhere" in cli("save", model, model / "new/root", "--step", 1, status=2).stderr
    assert not (model / "new").exists()


def test_wrong_usage(refuses, model, out):
    cases = {
        ("save", model, "ROOT", "--step", 2, "--keep", 0): "at least 1",
        ("prune", "ROOT", "--keep", 0): "at least 1",
        ("prune", "ROOT", "--keep", -1): "at least 1",
        ("prune", "ROOT", "--keep-every", 10): "--keep K",
        ("prune", "ROOT", "--keep-within", "7d"): "--keep K",
        ("prune", "ROOT", "--keep", 1, "--keep", 2): "twice",
        ("prune", "ROOT", "--keep", 1, "--grace", 24): "such as 90s",
        ("prune", "ROOT", "--keep", 1, "--keep-within", "3M"): "such as 90s",
        ("prune", "ROOT", "--keep", 1, "--keep-best", 1): "--metric",
        ("prune", "ROOT", "--keep", 1, "--dryrun"): "nearest is --dry-run",
        ("prune", "ROOT", "--keep", 1, "--dry-run=false"): "takes no value",
        ("prune", "ROOT", "--keep", "--dry-run"): "needs a value",
        ("save", model, "ROOT"): "--step N or --name",
        ("save", model, "ROOT", "--step", 2, "--name", "final"): "not both",
        ("save", model, "ROOT", "--step", "1,000"): "1_000",
        ("save", model, "ROOT", "--step", "1.000"): "1_000",
        ("save", model, "ROOT", "--step", 2**63): "1_000",
        ("save", model, "ROOT", "--step", 2, "--compress", "yes"): "auto|on|off",
        ("save", model, "ROOT", "--step", 2, "--template", "steps"): "{step}",
        ("save", model, "ROOT", "--step", 2, "--metadata", "[]"): "JSON object",
        ("save", model, "ROOT", "--step", 2, "--memory", "lots"): "512MiB",
        ("save", model, "ROOT", "--name", "../up"): "../up",
        ("save", "ROOT", model, "--step", 2): "before ROOT",
        ("restore", "ROOT"): "DIR is missing",
        ("restore", "ROOT", ""): "DIR is empty",
        ("restore", "ROOT", out, "more"): "too many",
        ("restore", "ROOT", out, "--dtype", "int8"): "fp32|bf16|fp16",
        ("restore", "ROOT", out, "--rank", 1): "--world-size",
        ("restore", "ROOT", out, "--rank", 2, "--world-size", 2): "from 0 to 1",
        ("ls", "gs://bucket/run"): "s3://",
        ("ls", "~/run"): "not expanded",
        ("prune", "$(ROOT)", "--keep", 1): "not expanded",
        ("pin", "ROOT"): "--step N",
        ("rm", "ROOT", "--yes"): "--step N",
        ("rm", "ROOT", "--step", 1): "--yes",
        ("restor", "ROOT"): "nearest is restore",
    }
    for arguments, remedy in cases.items():
        refuses(*arguments, status=2, saying=[remedy], stdin=subprocess.DEVNULL)


def test_absent_checkpoints(refuses, bucket, out):
    for command in (
        ["restore", "ROOT", out],
        ["verify", "ROOT"],
        ["inspect", "ROOT"],
        ["pin", "ROOT"],
        ["rm", "ROOT"],
    ):
        refuses(*command, "--step", 7, status=3, saying=["7steps"])
    refuses("restore", "ROOT", out, "--name", "final", status=3, saying=["final"])
    refuses("restore", f"s3://{bucket}/other", out, status=3, saying=["/other"])
    refuses("restore", f"s3://{bucket}/run/1steps", out, "--step", 2, status=3, saying=["step 2"])
    assert not out.exists()


def test_a_step_that_exists(refuses, cli_json, model, bucket):
    refuses("save", model, "ROOT", "--step", 1, status=1, saying=["1steps", "--overwrite"])
    assert cli_json("save", model, f"s3://{bucket}/run", "--step", 1, "--skip-existing")["skipped"]


@pytest.mark.real_s3
def test_stores_that_cannot_be_used(refuses, model, out):
    dead = f"http://127.0.0.1:{free_ports(1)[0]}"
    for command in (
        ["save", model, "{}", "--step", 2],
        ["restore", "{}", out],
        ["ls", "{}"],
        ["prune", "{}", "--keep", 1],
    ):
        missing, there = (
            [url if word == "{}" else word for word in command] for url in ("s3://not-made/run", "ROOT")
        )
        refuses(*missing, status=1, saying=["not-made", "bucket"])
        refuses(*there, status=1, saying=["secret"], env={"AWS_SECRET_ACCESS_KEY": "wrong"})
        refuses(*there, status=1, saying=["access key"], env={"AWS_ACCESS_KEY_ID": "wrong"})
    refuses("save", model, "ROOT", "--step", 2, "--endpoint-url", dead, status=1, saying=[dead[7:]])


@pytest.fixture
def save_in_flight(start, minio, bucket, tmp_path):
    """Calls `action(process, folder)` while the first part is on its way, and returns the ended process."""

    def run(action):
        folder = make_model(tmp_path / "large", rows=100 * MIB // 4096)
        arrived, acted = threading.Event(), threading.Event()

        def pause(_):
            arrived.set()
            acted.wait(60)

        with FaultProxy(minio.endpoint) as proxy:
            proxy.on("UploadPart", pause, times=None)
            options = [
                "--step",
                1,
                "--compress",
                "off",
                "--memory",
                "32MiB",
                "--endpoint-url",
                proxy.endpoint,
            ]
            process = start("save", folder, f"s3://{bucket}", *options)
            assert arrived.wait(60)
            action(process, folder)
            acted.set()
            process.wait(60)
        assert stored(minio, bucket) == {}
        return process

    return run


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_save_leaves_nothing(save_in_flight, number):
    assert (
        save_in_flight(lambda process, _: (process.send_signal(number), process.wait(60))).returncode
        == -number
    )


def test_a_file_that_changes_fails_the_save(save_in_flight):
    process = save_in_flight(lambda _, folder: flip_byte(folder / "model.safetensors", 1000))
    assert process.returncode == 1
    assert "model.safetensors changed while" in process.stderr.read()


def test_a_full_disk_fails_the_save_and_keeps_the_last(on_small_disk, model, tmp_path):
    script = """s3ckpt save "$1" "$0/run" --step 1 >/dev/null 2>&1 && before=$(find "$0" -type f | sort)
        s3ckpt save "$2" "$0/run" --step 2 --keep 1; echo $?
        [ "$before" = "$(find "$0" -type f | sort)" ] && s3ckpt verify "$0/run" >/dev/null 2>&1"""
    done = on_small_disk(tmp_path / "disk", script, model, make_model(tmp_path / "large", rows=1000))
    assert done.stdout == "1\n"
    assert "No space left on device. The store is full" in done.stderr


def test_a_result_that_cannot_be_written_is_a_failure(cli, save_steps, root):
    save_steps(root, 1)
    with open("/dev/full", "w") as full:
        assert "No space left" in cli("ls", root, stdout=full, status=1).stderr
