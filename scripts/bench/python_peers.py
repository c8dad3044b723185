"""The contestants that run in Python. Each run has a process of its own."""

import ctypes
import io
import os
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from s3_server import BUCKET, REGION
from safetensors.torch import load_file

MIB = 1 << 20
State = dict[str, Any]
# Takes a key prefix and a state: to save, or to fill in place.
Move = Callable[[str, State], object]


def ours() -> tuple[Move, Move]:
    from s3ckpt.torch import Checkpointer

    def save(prefix: str, state: State) -> None:
        with Checkpointer(f"s3://{BUCKET}/{prefix}") as checkpoints:
            checkpoints.save(1, state, blocking=True)

    def restore(prefix: str, state: State) -> None:
        with Checkpointer(f"s3://{BUCKET}/{prefix}") as checkpoints:
            checkpoints.restore(state, step=1)

    return save, restore


def connector(threads: int, part_mib: int) -> tuple[Move, Move]:
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    config = S3ClientConfig(throughput_target_gbps=100, part_size=part_mib * MIB, force_path_style=True)

    def storage(kind: Any, prefix: str, **options: int) -> Any:
        made = kind(REGION, f"s3://{BUCKET}/{prefix}", s3client_config=config, **options)
        # Its DCP classes take no endpoint.
        assert made.fs._client._endpoint is None
        made.fs._client._endpoint = os.environ["AWS_ENDPOINT_URL"]
        return made

    return (
        lambda prefix, state: dcp.save(
            state, storage_writer=storage(S3StorageWriter, prefix, thread_count=threads)
        ),
        lambda prefix, state: dcp.load(state, storage_reader=storage(S3StorageReader, prefix)),
    )


def s3fs(threads: int, block_mib: int) -> tuple[Move, Move]:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "default_block_size": block_mib * MIB}
    writer = partial(FsspecWriter, thread_count=threads, sync_files=False, **options)
    return (
        lambda prefix, state: dcp.save(state, storage_writer=writer(f"s3://{BUCKET}/{prefix}")),
        lambda prefix, state: dcp.load(
            state, storage_reader=FsspecReader(f"s3://{BUCKET}/{prefix}", **options)
        ),
    )


def torch_save(threads: int, part_mib: int) -> tuple[Move, Move]:
    import boto3
    from boto3.s3.transfer import TransferConfig

    client = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    config = TransferConfig(max_concurrency=threads, multipart_chunksize=part_mib * MIB, io_chunksize=MIB)

    def save(prefix: str, state: State) -> None:
        file = io.BytesIO()
        torch.save(state, file)
        file.seek(0)
        client.upload_fileobj(file, BUCKET, prefix, Config=config)

    def restore(prefix: str, state: State) -> None:
        file = io.BytesIO()
        client.download_fileobj(BUCKET, prefix, file, Config=config)
        file.seek(0)
        for name, tensor in torch.load(file, weights_only=True).items():
            state[name].copy_(tensor)

    return save, restore


PEERS: dict[str, Callable[..., tuple[Move, Move]]] = {
    "ours": ours,
    "connector": connector,
    "s3fs": s3fs,
    "torch_save": torch_save,
}


def timed(phase: str, size: int, action: Callable[[], object]) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    return {
        phase: size / 1e9 / (time.perf_counter() - wall),
        f"{phase}_cpu": (time.process_time() - cpu) / size * 1e9,
    }


def checkpoint(file: Path, both: bool, peer: str, *settings: int) -> dict[str, float]:
    warnings.simplefilter("ignore")  # DCP's, that there is only one process
    save, restore = PEERS[peer](*settings)
    state = {name: tensor.clone() for name, tensor in load_file(file).items()}
    size = sum(tensor.nbytes for tensor in state.values())
    # Lazy imports and first connections are no part of a trainer's steady state.
    save("warm-up", {"x": torch.ones(1000)})
    figures = timed("save", size, lambda: save("run", state))
    if both:
        back = {name: torch.ones_like(tensor) for name, tensor in state.items()}
        restore("warm-up", {"x": torch.ones(1000)})
        figures |= timed("restore", size, lambda: restore("run", back))
        assert all(torch.equal(back[name], state[name]) for name in state), "the restore differs"
    return figures


def streamer(file: Path, threads: int, chunk_mib: int, buffer_mib: int) -> dict[str, float]:
    """Run:ai's model streamer, which only reads.

    With no buffer it returns new tensors. With one, its tensors are copied into a state that already exists.
    """
    import boto3
    from runai_model_streamer import SafetensorsStreamer

    settings = {"CONCURRENCY": threads, "CHUNK_BYTESIZE": chunk_mib * MIB, "S3_USE_VIRTUAL_ADDRESSING": 0}
    settings["MEMORY_LIMIT"] = buffer_mib * MIB or -1
    os.environ.update({f"RUNAI_STREAMER_{name}": str(value) for name, value in settings.items()})
    client = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    client.put_object(Bucket=BUCKET, Key="warm-up", Body=safetensors.torch.save({"x": torch.ones(1000)}))
    client.upload_file(str(file), BUCKET, "run")
    state = load_file(file)
    back = {name: torch.ones_like(tensor) for name, tensor in state.items()} if buffer_mib else {}

    def restore(key: str, into: State) -> None:
        reader.stream_file(f"s3://{BUCKET}/{key}", owned=not buffer_mib)
        for name, tensor in reader.get_tensors():
            into[name] = into[name].copy_(tensor) if buffer_mib else tensor

    with SafetensorsStreamer() as reader:
        restore("warm-up", {"x": torch.ones(1000)})
        size = sum(tensor.nbytes for tensor in state.values())
        figures = timed("restore", size, lambda: restore("run", back))
    assert all(torch.equal(back[name], state[name]) for name in state), "the restore differs"
    return figures


def zipnn(file: Path) -> dict[str, float]:
    from zipnn import ZipNN

    # It allocates its output. With malloc told to keep what `spare` touched, it faults no pages in.
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    for setting, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
        ctypes.CDLL(None).mallopt(setting, value)
    tensors = list(load_file(file).values())
    dtype = str(tensors[0].dtype).removeprefix("torch.")
    raw = [tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors]
    size = sum(map(len, raw))
    codec = ZipNN(input_format="byte", bytearray_dtype=dtype, threads=1)
    inputs = [bytearray(data) for data in raw]  # which it overwrites
    spare = bytearray(b"\1") * (3 * size)
    del spare
    packed: list[Any] = []
    back: list[Any] = []
    figures = timed("save", size, lambda: packed.extend(map(codec.compress, inputs)))
    figures |= timed("restore", size, lambda: back.extend(map(codec.decompress, packed)))
    assert all(bytes(a) == b for a, b in zip(back, raw, strict=True)), "ZipNN's round trip differs"
    return figures | {"stored": 100 * sum(map(len, packed)) / size}
