"""The plug-ins for torch.distributed.checkpoint."""

import collections
import inspect
import io
import os
import warnings

import numpy
import pytest
import s3ckpt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from documented import die_after, killed_and_resumed, listed, run_example, steps_in
from fault_proxy import FaultProxy
from launching import launch
from s3ckpt.torch import Checkpointer, PerRank, StorageReader, StorageWriter, convert_dcp
from s3ckpt.torch.dcp.target import Target
from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from training import HAS_CPU_FSDP, assert_same, copied, full_view, new_state, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SHARDED = "fsdp2" if HAS_CPU_FSDP else "ddp"


def needs(function, parameter):
    return pytest.mark.skipif(
        parameter not in inspect.signature(function).parameters, reason=f"this torch has no {parameter}"
    )


def failure_of(call, *arguments, **keywords):
    with pytest.raises(dcp.CheckpointException) as raised:
        call(*arguments, **keywords)
    return {rank: error for rank, (error, _) in raised.value.failures.items()}


def as_dcp(state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {"model": model, "optimizer": optimizer, "step": state["step"]}


def load(state, reader):
    loaded = as_dcp(state)
    dcp.load(loaded, storage_reader=reader)
    set_state_dict(
        state["model"],
        state["optimizer"],
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
    )
    state["step"] = loaded["step"]


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.steps = []

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    def step(self, number):
        self.optimizer.zero_grad()
        self.model(torch.full((4,), number / 1000)).square().sum().backward()
        self.optimizer.step()


def train_as_documented(root, die_at):
    training = Training()

    def train_one_step():
        training.steps.append(inspect.currentframe().f_back.f_globals["step"])
        if training.steps[-1] == die_at:
            die_after(root, 400)
        training.step(training.steps[-1])

    run_example("StorageWriter", root, state={"training": training}, train_one_step=train_one_step)
    return training.steps[0], [training.model.state_dict(), training.optimizer.state_dict()]


def test_the_example_is_killed_and_resumes(root, tmp_path):
    assert_same(*killed_and_resumed(train_as_documented, root, tmp_path))


def save_both_ways(rank, root, folder):
    state = new_state(SHARDED)
    train(state, 2)
    dcp.save(as_dcp(state), storage_writer=StorageWriter(root, step=2))
    dcp.save(as_dcp(state), checkpoint_id=folder)
    with Checkpointer(root) as checkpoints:
        checkpoints.save("own", state | {"rng": PerRank(rank)})
    return full_view(state)


def load_every_way(_rank, root):
    views = []
    for which in (2, "own", "converted"):
        state = new_state(SHARDED, seed=1)
        load(state, StorageReader(root, which))
        assert state["step"] == 2
        views.append(full_view(state))
        state = new_state(SHARDED, seed=1)
        del state["scheduler"]
        with Checkpointer(root) as checkpoints:
            checkpoints.restore(state, which)
        views.append(full_view(state))
    return views


def test_four_ranks_save_and_three_load_through_either_interface(root, tmp_path, cli):
    saved = launch(4, save_both_ways, root, tmp_path / "theirs")[0]
    convert_dcp(tmp_path / "theirs", root, "converted")
    for view in launch(3, load_every_way, root)[0]:
        assert_same(view, saved)

    cli("restore", root, tmp_path / "model", "--select", "model/*", "--strip-prefix", "model/")
    stored = (tmp_path / "model/model.safetensors").read_bytes()
    assert saved["model"]["embed.weight"].numpy().tobytes() in stored


def rows(value):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(torch.arange(18.0).reshape(6, 3) + value, mesh, [Shard(0)])


def save_with_cached_plans(rank, root):
    writer = StorageWriter(keep=2, if_exists="replace")
    for index, step in enumerate((1, 2, 2, 3)):
        # The last save changes the plan of one rank only.
        state = {"w": rows(index), "n": index} | ({"late": torch.ones(2)} if (rank, step) == (1, 3) else {})
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(state, checkpoint_id=f"{root}/step-{step}", storage_writer=writer, planner=planner)


@needs(dcp.DefaultSavePlanner, "enable_plan_caching")
def test_cached_plans_carry_nothing_of_an_earlier_save(root, cli):
    launch(2, save_with_cached_plans, root)
    assert listed(cli, root) == ["step-2", "step-3"]
    with Checkpointer(root, template="step-{step}") as checkpoints:
        whole = torch.arange(18.0).reshape(6, 3)
        assert_same(checkpoints.read(2), {"w": whole + 2, "n": 2})
        assert_same(checkpoints.read(), {"w": whole + 3, "n": 3, "late": torch.ones(2)})


def save_unevenly(rank, root):
    dcp.save(
        {f"stage{rank}": {"w": torch.full((3,), rank)}} if rank else {}, storage_writer=StorageWriter(root, 1)
    )
    state = {"stage2": {"w": torch.zeros(3)}} if rank == 0 else {}
    dcp.load(state, storage_reader=StorageReader(root))
    assert rank or state["stage2"]["w"].tolist() == [2, 2, 2]

    wrong = s3ckpt.S3Options(access_key_id="nobody", secret_access_key="wrong")
    writer = StorageWriter(root, 2, s3=wrong if rank == 1 else None)
    failures = failure_of(dcp.save, {"w": rows(0)}, storage_writer=writer)
    assert {culprit: type(error) for culprit, error in failures.items()} == {1: s3ckpt.DeniedError}
    assert steps_in(root) == [1]
    dist.barrier()

    dcp.async_save({"w": rows(5)}, storage_writer=StorageWriter(root, 2)).result()
    dcp.save({"w": rows(6)}, storage_writer=StorageWriter(root, 2, if_exists="skip"))
    failures = failure_of(dcp.save, {"w": rows(7)}, storage_writer=StorageWriter(root, 2))
    assert isinstance(failures[0], s3ckpt.ExistsError)

    state = {"w": rows(0)}
    failures = failure_of(dcp.load, {}, storage_reader=StorageReader(root, 1 + rank % 2))
    assert "opened different saves" in str(failures[0])
    dcp.load(state, storage_reader=StorageReader(root))
    assert_same(copied(state["w"]), copied(rows(5)))


def test_different_keys_a_failing_rank_and_an_existing_step(root):
    launch(3, save_unevenly, root)


def save_in_processes(rank, root, port):
    from multiprocessing import active_children

    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(LOCAL_RANK=str(rank))
    writer = StorageWriter(root, keep=1)
    try:
        for step in (1, 2):
            dcp.async_save(
                {f"w{rank}": torch.full((3,), step)},
                checkpoint_id=f"step-{step}",
                storage_writer=writer,
                async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            ).result()
    finally:
        for child in active_children():
            child.kill()


@needs(dcp.async_save, "async_checkpointer_type")
def test_async_save_in_a_process(root, cli):
    from s3_server import free_ports

    launch(2, save_in_processes, root, free_ports(1)[0])
    assert listed(cli, root) == ["step-2"]
    state = {"w0": torch.zeros(3), "w1": torch.zeros(3)}
    dcp.load(state, storage_reader=StorageReader(root))
    assert_same(state, {"w0": torch.full((3,), 2.0), "w1": torch.full((3,), 2.0)})


def test_an_empty_state_without_a_process_group(root):
    alone = {"no_dist": True} if "no_dist" in inspect.signature(dcp.save).parameters else {}
    reader = StorageReader(root)
    assert "nothing to save" in str(
        failure_of(dcp.save, {}, storage_writer=StorageWriter(root, 0), **alone)[0]
    )
    assert not reader.exists()
    dcp.save({"step": 0}, storage_writer=StorageWriter(root, 0), **alone)
    dcp.load({}, storage_reader=reader, **alone)
    assert reader.exists()
    assert reader.loaded.step == 0


@needs(dcp.save, "use_collectives")
def test_a_mode_with_no_common_commit_is_refused(root):
    with pytest.raises(s3ckpt.InvalidError, match="atomically"):
        dcp.save({"w": torch.ones(1)}, storage_writer=StorageWriter(root, 1), use_collectives=False)
    assert steps_in(root) == []


def test_a_failure_to_read_tells_its_cause(root, caplog):
    failure_of(dcp.load, {}, storage_reader=StorageReader(root, 7))
    assert "7steps" in caplog.text
    assert "pass step=" in str(failure_of(dcp.save, {}, storage_writer=StorageWriter(root))[0])


def assorted():
    return {
        "layers": [{"w": torch.arange(6.0).reshape(2, 3).t()}, {"w": torch.tensor(1, dtype=torch.bfloat16)}],
        "pair": (torch.ones(2, dtype=torch.int8), "x"),
        "config": {"a.b/c": {"lr": 0.1, "none": None}, "groups": [{"betas": (0.9, 0.99)}], "sizes": [1, 2]},
        "raw": b"\0\xff",
        "nothing": torch.empty(0, 3),
    }


def blanked(value):
    if isinstance(value, torch.Tensor):
        return torch.full_like(value, 9)
    if isinstance(value, dict):
        return {key: blanked(item) for key, item in value.items()}
    return [blanked(item) for item in value] if isinstance(value, list) and isinstance(value[0], dict) else 0


def test_plain_data_passes_between_the_interfaces(root):
    dcp.save(assorted(), storage_writer=StorageWriter(root, 1))
    with Checkpointer(root) as checkpoints:
        assert_same(checkpoints.read(1), assorted())
        checkpoints.save(2, assorted(), blocking=True)
    for step in (1, 2):
        state = blanked(assorted())
        dcp.load(state, storage_reader=StorageReader(root, step))
        assert_same(state, assorted())


def test_a_planner_that_does_not_flatten(root):
    saved = {
        "w": torch.ones(2),
        "nested": {3: torch.zeros(1), "rng": numpy.float32(2), "file": io.BytesIO(b"x")},
    }
    dcp.save(saved, storage_writer=StorageWriter(root, 1), planner=dcp.DefaultSavePlanner(False, False))
    planner = dcp.DefaultLoadPlanner(False, False)
    dcp.load({"w": torch.zeros(2), "nested": None}, storage_reader=StorageReader(root), planner=planner)
    assert planner.state_dict["nested"].pop("file").getvalue() == saved["nested"].pop("file").getvalue()
    assert_same(dict(planner.state_dict), saved)


def test_a_checkpointer_gets_back_the_int_keys_that_dcp_made_strings(root):
    state, fresh = new_state(), new_state(seed=1)
    train(state, 2)
    others = {"seen": {}, "counts": {7: torch.ones(1)}}
    dcp.save(state | others, storage_writer=StorageWriter(root, 2))
    fresh |= {"seen": {}, "counts": {7: torch.zeros(1)}}
    with Checkpointer(root) as checkpoints:
        checkpoints.restore(fresh)
    assert_same(fresh["scheduler"].milestones, collections.Counter([1, 3]))
    assert_same({key: fresh[key] for key in others}, others)
    assert train(fresh, 3) == train(state, 3)


def test_a_checkpointer_says_when_it_passes_over_a_series(root, caplog):
    dcp.save({"n": 1}, checkpoint_id=f"{root}/step-1", storage_writer=StorageWriter())
    with Checkpointer(root) as checkpoints:
        assert checkpoints.resume({"n": 0}) is None
    assert "step-{step}" in caplog.text


class Custom:
    pass


def test_objects_are_pickled_and_unpickled_only_on_request(root):
    state = {"custom": Custom(), "n": 1}
    assert "allow_pickle" in str(failure_of(dcp.save, state, storage_writer=StorageWriter(root, 1))[0])
    dcp.save(state, storage_writer=StorageWriter(root, 1, allow_pickle=True))
    state = {"custom": None}
    assert "allow_pickle" in str(failure_of(dcp.load, state, storage_reader=StorageReader(root))[0])
    dcp.load({"n": 0}, storage_reader=StorageReader(root))
    dcp.load(state, storage_reader=StorageReader(root, allow_pickle=True))
    assert type(state["custom"]) is Custom


class OneBuffer(dcp.DefaultLoadPlanner):
    buffer = torch.empty(4)

    def resolve_tensor(self, read_item):
        return self.buffer

    def commit_tensor(self, read_item, tensor):
        self.state_dict[read_item.dest_index.fqn].copy_(tensor)


def test_targets_that_are_strided_of_another_dtype_or_used_again(root):
    saved = {"a": torch.arange(4.0), "b": torch.arange(4.0) + 4}
    dcp.save(saved, storage_writer=StorageWriter(root, 1))
    for planner in (None, OneBuffer()):
        state = {"a": torch.zeros(8)[::2], "b": torch.zeros(4, dtype=torch.float64)}
        dcp.load(state, storage_reader=StorageReader(root), planner=planner)
        assert_same(state, saved | {"b": saved["b"].double()})


@pytest.mark.parametrize(
    ("checkpoint_id", "template", "expected"),
    [
        ("s3://b/run/step-100/", None, ("s3://b/run", 100, None, "step-{step}")),
        ("s3://b/llama3-step-0", None, ("s3://b", 0, None, "llama3-step-{step}")),
        ("/run/7b-100steps", None, ("/run", 100, None, "7b-{step}steps")),
        ("final", None, ("s3://b/given", None, "final", None)),
        ("v2", "{step}steps", ("s3://b/given", None, "v2", "{step}steps")),
        ("s3://b/given/", None, ("s3://b/given", None, None, None)),
        ("step-007", None, "zeros"),
        ("run2-100", None, "template"),
        ("s3://b1", None, "only a bucket"),
    ],
)
def test_what_a_checkpoint_id_means(checkpoint_id, template, expected):
    given = Target.given("s3://b/given", None, template)
    if isinstance(expected, str):
        with pytest.raises(s3ckpt.InvalidError, match=expected):
            given.at(checkpoint_id)
    else:
        assert given.at(checkpoint_id) == Target(*expected)


def peak_megabytes():
    return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if line.startswith("VmHWM"))


def convert_in_little_memory(_rank, folder, root):
    warnings.simplefilter("ignore")
    before = peak_megabytes()
    convert_dcp(folder, root, 1, memory_budget=16 << 20)
    return peak_megabytes() - before


def test_conversion_holds_a_part_at_a_time(root, tmp_path):
    saved = {f"w{index}": torch.full((1 << 20,), float(index)) for index in range(100)}
    dcp.save(saved, checkpoint_id=tmp_path / "theirs")
    assert launch(1, convert_in_little_memory, tmp_path / "theirs", root, backend=None)[0] < 200
    with Checkpointer(root) as checkpoints:
        assert_same(checkpoints.read(), saved)


def test_the_conversion_example(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(s3ckpt.NotFoundError, match=r"\.metadata"):
        run_example("convert_dcp", root)
    dcp.save(assorted(), checkpoint_id="outputs/checkpoint/step-1000")
    run_example("convert_dcp", root)
    with Checkpointer(root) as checkpoints:
        assert_same(checkpoints.read(1000), assorted())


def test_new_writers_reuse_the_connections_of_the_last_save(minio, bucket, monkeypatch):
    def save(step):
        writer = StorageWriter(f"s3://{bucket}/run", step, connections=1)
        dcp.save({"w": torch.full((3,), step)}, storage_writer=writer)

    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    # The second round shows that a changed environment is noticed.
    for first in (0, 10):
        with FaultProxy(minio.endpoint) as proxy:
            monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
            for step in range(first, first + 10):
                save(step)
            assert 0 < len({request.connection for request in proxy.requests}) < 10


def test_a_kept_root_follows_what_others_did_between_saves(tmp_path):
    def save(step, **options):
        dcp.save({"w": torch.full((3,), step)}, storage_writer=StorageWriter(tmp_path, step, **options))

    def latest():
        with s3ckpt.Root(tmp_path) as root, root.open() as checkpoint:
            return checkpoint.info.step

    save(10)
    save(20)
    with Checkpointer(tmp_path) as other:
        other.save(5, {"w": torch.zeros(3)}, rewind=True)
    save(6)
    assert latest() == 6
    save(3, rewind=True)
    assert latest() == 3
    assert isinstance(failure_of(save, 3)[0], s3ckpt.ExistsError)
    save(4)
    assert latest() == 4
