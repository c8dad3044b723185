"""How many requests must follow one another, and how many bytes are fetched. Nothing here is timed."""

import collections
import re
import threading

import pytest
from fault_proxy import FaultProxy, Reply, error, flip_reply, hold
from launch import LATEST, failed, succeeded, wait_until


@pytest.fixture
def proxy(minio):
    with FaultProxy(minio.endpoint) as proxy:
        yield proxy


def label(request):
    if request.operation == "ListObjectsV2":
        return "list " + request.query["prefix"].removeprefix("run/")
    kind = re.search("manifest|catalog|index|data", request.key)
    return f"{request.operation} {kind[0] if kind else request.key}"


class Lockstep:
    """Answers no request of a round until all of that round have arrived, so each round is one round trip."""

    def __init__(self, *rounds):
        self.rounds = [collections.Counter(labels) for labels in rounds]
        self.done, self.strays = 0, []
        self.changed = threading.Condition()

    def __call__(self, request):
        _ = request.body
        with self.changed:
            number, name = self.done, label(request)
            if number == len(self.rounds) or not self.rounds[number][name]:
                self.strays.append((number + 1, name))
                return
            self.rounds[number][name] -= 1
            self.done += not self.rounds[number].total()
            self.changed.notify_all()
            if not self.changed.wait_for(lambda: self.done > number or self.strays, timeout=15):
                self.strays.append((number + 1, f"never came: {+self.rounds[number]}"))

    def check(self):
        assert (self.strays, self.done) == ([], len(self.rounds))


def test_a_first_multipart_save_commits_in_seven_round_trips(on_minio, proxy):
    on_minio.launch(1).save(1, seed=1)
    rounds = Lockstep(
        ["list ", "list 2steps/manifest-", "CreateMultipartUpload data"],
        ["list 1steps/manifest-"] + ["UploadPart data"] * 3,
        ["list "],
        ["CompleteMultipartUpload data", "PutObject index", "PutObject catalog"],
        ["list 2steps/"],
        ["PutObject manifest"],
        ["list 2steps/", "list .s3ckpt/timelines/"],
    )
    proxy.on("*", rounds, times=None)
    on_minio.launch(1, endpoint=proxy.endpoint, connections=16).save(2, seed=2, ballast=12 << 20)
    rounds.check()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_small_job_resumes_in_four_round_trips(on_minio, proxy, tmp_path, ranks):
    shape = (ranks * 256, 1024)
    writers = on_minio.launch(ranks, shape=shape)
    writers.save(1, seed=1)
    writers.save(2, seed=2)
    records = ["GetObject manifest", "GetObject catalog"] + ["GetObject index", "GetObject data"] * ranks
    rounds = Lockstep(
        ["list "],
        ["list 1steps/manifest-", "list 2steps/manifest-"] + ["list 2steps/"] * ranks,
        ["list "] + records * ranks,
        ["GetObject data"] * ranks,
    )
    proxy.on("*", rounds, times=None)
    readers = on_minio.launch(
        ranks, shape=shape, endpoint=proxy.endpoint, connections=16, meeting=str(tmp_path), all_gather=True
    )
    assert readers.restore() == (2, 2)
    rounds.check()


@pytest.mark.parametrize("kind", ["manifest", "catalog", "index", "data"])
def test_a_bit_that_flips_in_the_read_ahead_is_fetched_again(on_minio, proxy, kind):
    on_minio.launch(1).save(1, seed=1)
    flipped = proxy.on("GetObject", flip_reply, key=kind)
    assert on_minio.launch(1, endpoint=proxy.endpoint).restore() == (1, 1)
    assert flipped.hits == 1 and [label(request) for request in proxy.requests].count(f"GetObject {kind}") > 1


def test_a_resume_after_a_crashed_save_takes_six_round_trips(on_minio, proxy, minio, bucket):
    on_minio.launch(1, shape=(256, 1024)).save(1, seed=1)
    minio.client.put_object(Bucket=bucket, Key="run/9steps/unfinished")
    looks = ["list 1steps/manifest-", "list 9steps/manifest-"]
    records = [f"GetObject {kind}" for kind in ("manifest", "catalog", "index", "data")]
    rounds = Lockstep(
        ["list "],
        [*looks, "list 9steps/"],
        ["list ", "list 1steps/"],
        looks + records,
        ["list "],
        ["GetObject data"],
    )
    proxy.on("*", rounds, times=None)
    assert on_minio.launch(1, shape=(256, 1024), endpoint=proxy.endpoint, connections=16).restore() == (1, 1)
    rounds.check()


def test_the_highest_folders_are_only_a_guess(on_minio, minio, bucket):
    on_minio.launch(1).save(1, seed=1)
    for step in (8, 9):
        minio.client.put_object(Bucket=bucket, Key=f"run/{step}steps/unfinished")
    assert on_minio.launch(1).restore() == (1, 1)


def data_bytes(proxy):
    spans = (re.findall(r"\d+", r.headers["range"]) for r in proxy.seen("GetObject") if "/data/" in r.key)
    return sum(int(last) - int(first) + 1 for first, last in spans)


def test_rows_that_are_restored_as_columns_are_fetched_once_or_reported(on_minio, proxy, meeting):
    shape = (3000, 1003)  # Chunks end inside rows.
    on_minio.launch(2, shape=shape).save(1, seed=1)
    options = meeting()
    ranks = on_minio.launch(4, shape=shape, endpoint=proxy.endpoint, **options)
    replies = succeeded(ranks.run("restore", step=LATEST, grid=(1, 4)))
    assert [reply.seeds for reply in replies] == [[1]] * 4
    copies = data_bytes(proxy) / (4 * shape[0] * shape[1])
    if options:
        assert 1 <= copies < 1.25 and not any("fetched" in reply.warnings for reply in replies)
    else:
        assert copies >= 4 and all("with a collective" in reply.warnings for reply in replies)


def test_rows_of_several_chunks_are_shared_too_and_never_fetched_for_nothing(on_minio, proxy, tmp_path):
    shape = (2, 4 << 18)  # Each rank's quarter of a row lies in one chunk or two.
    on_minio.launch(1, shape=shape).save(1, seed=1)
    assert on_minio.launch(4, shape=shape, endpoint=proxy.endpoint).restore(grid=(1, 4)) == (1, 1)
    assert data_bytes(proxy) < 2 * 4 * shape[0] * shape[1]

    proxy.clear()
    shape = (6, 300_000)  # Each rank wants a quarter of each row, which is less than a chunk.
    on_minio.launch(1, shape=shape).save(2, seed=2)
    ranks = on_minio.launch(4, shape=shape, endpoint=proxy.endpoint, meeting=str(tmp_path))
    assert ranks.restore(grid=(1, 4)) == (2, 2)
    assert data_bytes(proxy) < 1.25 * 4 * shape[0] * shape[1]


def test_a_refused_save_leaves_no_upload_though_it_had_begun_one(on_minio, proxy, minio, bucket):
    on_minio.launch(1).save(1, seed=1)
    created, ended = threading.Event(), threading.Event()

    def create_and_answer_late(request):
        reply = request.forward()
        created.set()
        ended.wait(30)
        return reply

    proxy.on("CreateMultipartUpload", create_and_answer_late)
    proxy.on("ListObjectsV2", hold(created), times=None)
    ranks = on_minio.launch(1, endpoint=proxy.endpoint, connections=16)
    failed(ranks.run("save", step=1, seed=2, ballast=12 << 20), "exists")
    ended.set()
    assert not minio.client.list_multipart_uploads(Bucket=bucket).get("Uploads")
    assert ranks.restore() == (1, 1)


@pytest.mark.parametrize(
    ("operation", "key"), [("CompleteMultipartUpload", ""), ("PutObject", "index"), ("PutObject", "catalog")]
)
def test_a_failure_beside_the_completion_leaves_nothing(on_minio, proxy, minio, bucket, operation, key):
    proxy.on(operation, error(403, "AccessDenied"), key=key, times=None)
    ranks = on_minio.launch(1, endpoint=proxy.endpoint, connections=16)
    failed(ranks.run("save", step=1, seed=1, ballast=6 << 20), "denied")
    assert not minio.client.list_objects_v2(Bucket=bucket)["KeyCount"]
    assert not minio.client.list_multipart_uploads(Bucket=bucket).get("Uploads")


def test_a_trainer_whose_saves_all_have_deadlines_still_sweeps(on_minio, proxy):
    ranks = on_minio.launch(1, endpoint=proxy.endpoint, keep=1)
    ranks.save(1, seed=1, deadline=80)
    ranks.ranks[0].do("close")
    assert proxy.count("ListMultipartUploads")


def test_closing_after_an_urgent_save_does_not_wait_for_the_sweep(on_minio, proxy):
    released = threading.Event()
    sweep = proxy.on("ListMultipartUploads", hold(released))
    ranks = on_minio.launch(1, endpoint=proxy.endpoint, keep=1)
    ranks.save(1, seed=1)
    wait_until(lambda: sweep.hits)
    ranks.save(2, seed=2, urgent=True)
    threading.Timer(5, released.set).start()
    ranks.ranks[0].do("close")
    assert not released.is_set()


def test_a_save_does_not_wait_for_the_sweep_but_does_for_keep(on_minio, proxy):
    released = threading.Event()
    sweep = proxy.on("ListMultipartUploads", hold(released))
    ranks = on_minio.launch(1, endpoint=proxy.endpoint, keep=1)
    for step in (1, 2, 3):
        ranks.save(step, seed=step)
        assert on_minio.launch(1).items() == [[f"{step}steps", "committed"]]
    wait_until(lambda: sweep.hits)
    released.set()


def test_open_uploads_are_dated_side_by_side(on_minio, proxy, minio, bucket):
    for number in range(8):
        minio.client.create_multipart_upload(Bucket=bucket, Key=f"run/other/{number}")
    rounds = Lockstep([f"ListParts run/other/{number}" for number in range(8)])
    proxy.on("ListParts", rounds, key="other/", times=None)
    on_minio.launch(1, endpoint=proxy.endpoint, connections=16).items()
    rounds.check()


@pytest.mark.parametrize(
    ("server", "others_kept", "whole_bucket"),
    [
        ("MinIO", True, True),
        # Behind a proxy, MinIO is known by a header that moto does not send.
        pytest.param("nginx", True, True, marks=pytest.mark.real_s3),
        ("AmazonS3", False, False),
    ],
)
def test_only_minio_is_asked_for_the_whole_buckets_uploads(
    on_minio, proxy, server, others_kept, whole_bucket
):
    def disguise(request):
        reply = request.forward()
        return Reply(reply.status, (reply.headers if others_kept else {}) | {"server": server}, reply.body)

    proxy.on("*", disguise, times=None)
    on_minio.launch(1, endpoint=proxy.endpoint).items()
    prefixes = [request.query.get("prefix") for request in proxy.seen("ListMultipartUploads")]
    assert prefixes == ["run/", None][: 1 + whole_bucket]
