"""The progress of a slow save, as `ls` shows it."""

import json
import threading

from fault_proxy import FaultProxy, hold
from launch import succeeded, wait_until


def test_ls_shows_the_slowest_rank_and_one_that_has_not_begun(on_minio, cli, minio, bucket):
    def progress():
        rows = json.loads(cli("ls", on_minio.url, "--json").stdout)
        return rows[0]["progress"] if rows else None

    go_on = threading.Event()
    with FaultProxy(minio.endpoint) as proxy:
        proxy.on("PutObject", hold(go_on), key="data/00001", times=None)
        launch = on_minio.launch(3, endpoint=proxy.endpoint, shape=(300, 400))
        launch.send("save", only=[0, 1], step=1, seed=1)
        wait_until(lambda: sum("/progress-" in request.key for request in proxy.requests) >= 2)
        wait_until(lambda: (progress() or {}).get("ranks_counted") == 2)
        found = progress()
        assert (found["slowest_rank"], found["slowest_fraction"], found["silent_rank"]) == (1, 0, 2)
        assert 0.4 < found["bytes_done"] / found["bytes_total"] < 0.6
        shown = cli("ls", on_minio.url).stdout
        assert "rank 1 is the slowest, at 0%; no word from rank 2 (2 of 3 heard)" in shown
        assert "s3ckpt_save_progress_ratio{" in cli("ls", on_minio.url, "--prometheus", "-").stdout

        go_on.set()
        launch.send("save", only=[2], step=1, seed=1)
        succeeded(launch.replies() + launch.run("close"))
    assert progress() is None
    keys = [item["Key"] for item in minio.client.list_objects_v2(Bucket=bucket)["Contents"]]
    assert [key for key in keys if "/progress-" in key] == []
