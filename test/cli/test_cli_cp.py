"""Copying checkpoints between roots."""

import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from fault_proxy import FaultProxy, Reply, error, flip_reply, hold, lose_reply
from folders import MIB, data_files, flip_byte, make_folder, noise, snapshot, stored
from safetensors.numpy import save_file


@pytest.fixture
def proxy(minio):
    with FaultProxy(minio.endpoint) as proxy:
        yield proxy


@pytest.fixture
def large(tmp_path):
    return make_folder(tmp_path / "large", {"noise": noise(11 * MIB)})


@pytest.fixture
def restores_as(cli, tmp_path_factory):
    def check(root, folder, *options, **keywords):
        out = tmp_path_factory.mktemp("out")
        cli("restore", root, out, *options, **keywords)
        return snapshot(out) == snapshot(folder)

    return check


def test_the_latest_a_step_and_all_go_between_directories_and_buckets(
    cli, cli_json, names, save_steps, restores_as, model, root, bucket, tmp_path
):
    save_steps(root, 50)
    save_steps(root, 1, options=["--rewind", "--set", "loss=2"])
    save_steps(root, 2, options=["--keep", 5])
    cli("save", model, root, "--name", "final")
    cli("pin", root, "--step", 1)
    there, back = f"s3://{bucket}/new run", tmp_path / "back"
    assert "copied 2steps" in cli("cp", root, there).stdout
    assert "2steps stays the latest" in cli("cp", root / "50steps", f"{there}/50steps/").stderr
    assert cli("cp", root, there, "--name", "final", "-q").stdout == ""
    assert names(there) == ["50steps", "2steps", "final"]
    rows = cli_json("cp", root, there, "--all")
    assert [row["name"] for row in rows if not row["skipped"]] == ["1steps"]
    assert cli("cp", there, back, "--all").stderr == ""
    assert cli_json("ls", back) == cli_json("ls", root)
    assert {path: kind for path, kind in snapshot(root).items() if ".s3ckpt" not in path} == snapshot(back)
    assert restores_as(there, model)


@pytest.mark.parametrize(
    ("name", "choice"), [("1steps", ["--step", 1]), ("2steps", []), ("final", ["--name", "final"])]
)
def test_the_destination_may_be_the_url_of_the_copy(
    cli, cli_json, names, save_steps, model, root, out, bucket, name, choice
):
    save_steps(root, 1, 2)
    cli("save", model, root, "--name", "final")
    for there in (out, f"s3://{bucket}", f"s3://{bucket}/run"):
        cli("cp", root, f"{there}/{name}", *choice)
        assert names(there) == [name]
        assert cli_json("cp", root, f"{there}/{name}/", *choice)[0]["skipped"]
    assert snapshot(out / name) == snapshot(root / name)


def test_a_bare_name_is_a_folder_here_but_a_root_of_that_name_stays_a_root(
    cli, names, save_steps, model, root, out, bucket, monkeypatch
):
    for name in ("final", bucket):
        cli("save", model, root, "--name", name)
    save_steps(root, 1)
    save_steps(out / "final", 5)
    monkeypatch.chdir(out)
    cli("cp", root, "1steps")
    assert snapshot(out / "1steps") == snapshot(root / "1steps")
    cli("cp", root, "final", "--name", "final")
    assert sorted(names(out / "final")) == ["5steps", "final"]
    cli("cp", root, f"s3://{bucket}", "--name", bucket)
    assert names(f"s3://{bucket}") == [bucket]


@pytest.mark.real_s3
def test_one_store_copies_on_the_server(cli, cli_json, restores_as, large, minio, bucket, proxy):
    source, other = f"s3://{bucket}/a b+é%20", minio.new_bucket()
    cli("save", large, source, "--step", 1)
    proxy.on("UploadPart", lose_reply, skip=1)
    options = ["--endpoint-url", proxy.endpoint, "--part-size", "5MiB", "--quick"]
    (row,) = cli_json("cp", source, f"s3://{other}", *options)
    assert row["server_bytes"] == 11 * MIB
    assert proxy.bytes_received < MIB
    assert [
        request for request in proxy.seen("GetObject") if request.bucket == bucket and "/data/" in request.key
    ] == []
    assert restores_as(f"s3://{other}", large)
    assert len([key for key, tag in stored(minio, other).items() if tag != "open upload"]) == 4
    assert [item["state"] for item in cli_json("ls", f"s3://{other}")] == ["committed"]


@pytest.mark.parametrize(
    "refusal",
    [Reply(403), Reply(501), Reply(200, {"etag": '"empty"'})],
    ids=["denied", "not implemented", "the header is ignored"],
)
def test_a_store_that_does_not_copy_gets_the_data(cli, cli_json, large, bucket, proxy, refusal):
    cli("save", large, f"s3://{bucket}/a", "--step", 1)
    proxy.on("UploadPart", lambda request: "x-amz-copy-source" in request.headers and refusal, times=None)
    (row,) = cli_json("cp", f"s3://{bucket}/a", f"s3://{bucket}/b", "--endpoint-url", proxy.endpoint)
    assert (row["server_bytes"], row["streamed_bytes"] > 11 * MIB) == (0, True)
    assert proxy.count("AbortMultipartUpload") == 1


@pytest.mark.real_s3
def test_each_store_has_its_own_endpoint_and_profile(cli, save_steps, minio, bucket, start_server, tmp_path):
    other = start_server()
    (tmp_path / "config").write_text(
        "".join(
            f"[profile {name}]\nendpoint_url = {server.endpoint}\nregion = us-east-1\n"
            f"aws_access_key_id = {server.access_key}\naws_secret_access_key = {server.secret_key}\n"
            for name, server in (("old", minio), ("new", other))
        )
    )
    source, destination = f"s3://{bucket}/run", f"s3://{other.new_bucket()}/run"
    save_steps(source, 1)
    profiles = {"AWS_CONFIG_FILE": tmp_path / "config"}
    cli("cp", source, destination, "--to-profile", "new", "--to-endpoint-url", other.endpoint, env=profiles)
    no_endpoint = profiles | {"AWS_ENDPOINT_URL": None}
    assert (
        "equal"
        in cli("diff", source, destination, "--profile", "old", "--to-profile", "new", env=no_endpoint).stdout
    )
    cli("verify", destination, env=other.env)


@pytest.mark.real_s3
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_copy_is_not_committed_and_resumes(
    cli, cli_json, start, restores_as, large, root, minio, bucket, proxy, ending
):
    cli("save", large, root, "--step", 1)
    there = f"s3://{bucket}/run"
    command = ["cp", root, there, "--endpoint-url", proxy.endpoint, "--part-size", "5MiB", "--connections", 1]
    stuck = proxy.on("UploadPart", hold(threading.Event()), skip=2)
    process = start(*command)
    while not stuck.hits:
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(ending)
    assert process.wait(30) == -ending
    cli("prune", there, "--keep", 1, "--grace", 0)
    assert [item["state"] for item in cli_json("ls", there)] == ["incomplete"]
    proxy.clear()
    (row,) = cli_json(*command)
    assert row["resumed_bytes"] >= 10 * MIB
    assert proxy.count("UploadPart") == 1
    assert "manifest-" in proxy.seen("PutObject")[-1].key
    assert restores_as(there, large)
    assert [key for key in stored(minio, bucket) if "partial" in key] == []


@pytest.mark.real_s3
def test_rm_gives_up_an_unfinished_copy(cli, large, root, minio, bucket, proxy):
    cli("save", large, root, "--step", 1)
    proxy.on("UploadPart", error(403, "AccessDenied"), skip=1)
    cli("cp", root, f"s3://{bucket}", "--endpoint-url", proxy.endpoint, "--connections", 1, status=1)
    assert any(key.endswith(".s3ckpt-partial") for key in stored(minio, bucket))
    cli("rm", f"s3://{bucket}", "--step", 1, "--yes")
    assert minio.client.list_objects_v2(Bucket=bucket)["KeyCount"] == 0
    assert cli("ls", f"s3://{bucket}").stdout == ""


@pytest.mark.full
@pytest.mark.parametrize("kind", ["seaweedfs", "garage", "ceph"])
def test_other_servers_copy_too(cli, cli_json, start_server, restores_as, large, kind):
    server = start_server(kind)
    source, destination = (f"s3://{server.new_bucket()}/a b+é" for _ in range(2))
    cli("save", large, source, "--step", 1, env=server.env)
    (row,) = cli_json("cp", source, destination, "--part-size", "5MiB", env=server.env)
    assert row["server_bytes"] == 11 * MIB
    assert restores_as(destination, large, env=server.env)


@pytest.mark.parametrize("kind", ["data", "index", "catalog"])
def test_what_is_damaged_on_the_way_goes_again(
    cli, save_steps, restores_as, model, root, bucket, proxy, kind
):
    save_steps(f"s3://{bucket}", 1)
    # The first catalog is the one that opens the source.
    proxy.on("GetObject", flip_reply, key=kind, skip=int(kind == "catalog"))
    assert "copying again" in cli("cp", f"s3://{bucket}", root, "--endpoint-url", proxy.endpoint).stderr
    assert restores_as(root, model)


def test_a_damaged_source_is_never_committed(cli, cli_json, save_steps, root, out):
    save_steps(root, 1, 2, 3)
    flip_byte(data_files(root / "1steps")[0], 1000)
    data_files(root / "2steps")[0].unlink()
    assert "check the source" in cli("cp", root, out, "--step", 1, status=1).stderr
    assert "an object is missing" in cli("cp", root, out, "--step", 2, status=1).stderr
    assert "2 of 3 checkpoints" in cli("cp", root, out, "--all", status=1).stderr
    assert [item["name"] for item in cli_json("ls", out) if item["state"] != "incomplete"] == ["3steps"]
    cli("rm", out, "--step", 1, "--yes")
    assert not (out / "1steps").exists()


def test_what_is_in_the_way_is_left_alone(cli, save_steps, root, out):
    save_steps(root, 1, 2, 3)
    save_steps(out, 1)
    cli("cp", root, out, "--step", 2)
    data_files(out / "2steps")[0].unlink()
    save = next((root / "3steps").glob("*/data")).parent.name
    make_folder(out, {f"3steps/deleting-{save}-00000000": b""})
    before = snapshot(out)
    for step, words in {1: "another checkpoint", 2: "there, but damaged", 3: "being deleted"}.items():
        assert words in cli("cp", root, out, "--step", step, status=1).stderr
    assert snapshot(out) == before
    assert "skipped 3steps" in cli("cp", root, root).stdout
    cli("cp", root, out, "--step", 9, status=3)
    cli("cp", root / "mistyped", out, "--all", status=3)
    cli("cp", root, out, "--all", "--step", 1, status=2)
    cli("cp", root, "s3:/bucket", status=2)


def test_a_lost_reply_to_the_manifest_is_settled_by_copying_again(cli, save_steps, root, bucket, proxy):
    def land_and_fail(request):
        request.forward()
        return error(400, "Unheard")(request)

    save_steps(root, 1)
    proxy.on("PutObject", land_and_fail, key="manifest", times=None)
    done = cli("cp", root, f"s3://{bucket}", "--endpoint-url", proxy.endpoint, status=1)
    assert "may or may not be committed" in done.stderr
    assert "skipped" in cli("cp", root, f"s3://{bucket}").stdout


def test_a_copy_that_is_removed_during_its_commit_is_absent(cli, names, save_steps, root, bucket, proxy):
    def remove(_):
        cli("rm", there, "--step", 1, "--yes")

    there = f"s3://{bucket}"
    save_steps(root, 1)
    proxy.on("PutObject", remove, key="manifest")
    assert "copy it again" in cli("cp", root, there, "--endpoint-url", proxy.endpoint, status=1).stderr
    assert names(there) == []


@pytest.fixture
def train(cli, tmp_path):
    """Saves incremental steps, in which one tensor is frozen, and the others change."""
    random = np.random.default_rng(0)
    tensors = {name: random.standard_normal(400_000, np.float32) for name in ("a_frozen", "z_drifting")}

    def save(root, step):
        tensors["z_drifting"][step::1000] *= np.float32(1.001)
        tensors["new"], tensors["zeros"] = random.integers(0, 256, 200_000, np.uint8), np.zeros(9)
        folder = make_folder(tmp_path / f"step{step}", {"config.json": b"{}"})
        save_file(tensors, folder / "model.safetensors")
        cli("save", folder, root, "--step", step, "--incremental")
        return folder

    return save


def test_a_single_incremental_checkpoint_stands_alone(cli, cli_json, train, restores_as, root, bucket, out):
    folders = [train(root, step) for step in range(4)]
    whole, *_, last = cli_json("ls", root)
    assert last["needs"]
    there = f"s3://{bucket}/run"
    assert cli_json("cp", root, there)[0]["made_to_stand_alone"]
    (item,) = cli_json("ls", there)
    assert (item["state"], item["needs"]) == ("committed", [])
    assert item["stored_bytes"] < 1.03 * whole["stored_bytes"]
    entries = cli_json("inspect", there)["entries"]
    assert sum(entry["stored_bytes"] for entry in entries) == pytest.approx(item["stored_bytes"], rel=0.01)
    assert restores_as(there, folders[3])
    assert cli_json("cp", root, there)[0]["skipped"]

    following = train(there, 4)
    assert cli_json("ls", there)[1]["needs"] == ["3steps"]
    cli("cp", there, out)
    assert restores_as(out, following)


def test_all_of_an_incremental_run_keeps_its_chain(cli, cli_json, train, restores_as, root, out, tmp_path):
    folders = [train(root, step) for step in range(3)]
    assert not any(row["made_to_stand_alone"] for row in cli_json("cp", root, out, "--all"))
    assert snapshot(out) == snapshot(root)
    assert cli_json("cp", root, out)[0]["skipped"]

    taken = tmp_path / "taken"
    cli("save", folders[2], taken, "--step", 0)
    rows = cli_json("cp", root, taken, "--all", status=1)
    assert [row["made_to_stand_alone"] for row in rows] == [True, True]
    assert restores_as(taken, folders[1], "--step", 1)
    assert list(taken.glob("*/hold-*")) == []


def test_a_pin_that_came_after_the_copy_follows(cli, cli_json, save_steps, root, out):
    save_steps(root, 1, 2)
    cli("cp", root, out, "--all")
    cli("pin", root, "--step", 1)
    assert all(row["skipped"] for row in cli_json("cp", root, out, "--all"))
    assert [item["pinned"] for item in cli_json("ls", out)] == [True, False]


def test_a_quick_copy_does_not_pass_known_damage_as_whole(cli, cli_json, save_steps, root, out):
    save_steps(root, 1)
    flip_byte(data_files(root / "1steps")[0], 1000)
    cli("verify", root, status=1)
    assert "check the source" in cli("cp", root, out, "--quick", status=1).stderr
    assert [item["state"] for item in cli_json("ls", out)] == ["incomplete"]


def test_one_listing_finds_both_the_pin_and_the_flag(cli, cli_json, save_steps, minio, bucket, proxy, out):
    def listings(*command):
        before = proxy.count("ListObjectsV2")
        cli(*command, "--endpoint-url", proxy.endpoint)
        return [request.query for request in proxy.seen("ListObjectsV2")[before:]]

    source = f"s3://{bucket}"
    save_steps(source, 1)
    cli("pin", source, "--step", 1)
    (item,) = cli_json("ls", source)
    minio.client.put_object(Bucket=bucket, Key=f"1steps/damaged-{item['save_id']}", Body=b"")
    to_open = listings("inspect", source, "--name", "1steps")
    to_copy = listings("cp", source, out, "--name", "1steps", "--quick")
    assert [(query["prefix"], query["delimiter"]) for query in to_copy[len(to_open) :]] == [("1steps/", "/")]
    assert [(item["state"], item["pinned"]) for item in cli_json("ls", out)] == [("committed", True)]


def test_a_copy_that_overtakes_higher_steps_is_warned_of(cli, save_steps, root, out):
    save_steps(root, 9)
    save_steps(root, 1, options=["--rewind"])
    save_steps(out, 50)
    assert f"now the latest checkpoint in {out}, ahead of 50steps" in cli("cp", root, out).stderr
    assert cli("cp", root, out).stderr == ""


def test_a_policy_that_would_thin_an_archive_is_warned_of(cli, names, save_steps, root, out):
    save_steps(root, 1, options=["--keep", 1])
    assert cli("cp", root, out).stderr == ""
    save_steps(root, 2, options=["--keep", 1])
    save_steps(root, 7, options=["--template", "other{step}"])
    assert f"would delete 1 checkpoint in {out}, namely 1steps" in cli("cp", root, out, "--all").stderr
    assert sorted(names(out)) == ["1steps", "2steps", "other7"]
    cli("pin", out / "1steps")
    assert cli("cp", root, out, "--all").stderr == ""


def test_what_earlier_releases_wrote_is_copied_whole(cli, names, out):
    goldens = sorted((Path(__file__).parents[1] / "golden").iterdir())
    assert goldens
    for golden in goldens:
        cli("cp", golden, out / golden.name, "--all")
        for name in names(golden):
            assert snapshot(out / golden.name / name) == snapshot(golden / name)


def test_a_folder_that_was_renamed_by_hand_is_copied_under_that_name(
    cli, cli_json, names, save_steps, root, out
):
    save_steps(root, 1, 2)
    (root / "1steps").rename(root / "best")
    cli("cp", root, out)
    done = cli("cp", root / "best", out)
    assert ("copied best" in done.stdout, done.stderr) == (True, "")
    assert (
        {row["name"] for row in cli_json("cp", root, out, "--all")} == set(names(out)) == {"best", "2steps"}
    )
