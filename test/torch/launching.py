"""Runs a function as the ranks of a real gloo job, each in a new process.

The processes are forked from a server that has only imported PyTorch, which takes longer than most cases do.
"""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "preloaded"])
SECONDS = 280


def _run_rank(rank, world, backend, folder, environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    faulthandler.dump_traceback_later(SECONDS - 5)
    try:
        if backend:
            store = dist.FileStore(f"{folder}/store", world)
            dist.init_process_group(backend, store=store, rank=rank, world_size=world)
        outcome = True, function(rank, *arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    # A rank that left early would look dead to those still at work.
    while outcome[0] and backend and not all(Path(folder, str(r)).exists() for r in range(world)):
        time.sleep(0.02)
    os._exit(0 if outcome[0] else 1)


def launch(world, function, *arguments, backend="gloo"):
    """Returns each rank's `function(rank, *arguments)`. With no backend there is no process group."""
    with tempfile.TemporaryDirectory() as folder:
        common = (world, backend, folder, dict(os.environ), function, arguments)
        processes = [_context.Process(target=_run_rank, args=(rank, *common)) for rank in range(world)]
        for process in processes:
            process.start()
        try:
            deadline = time.monotonic() + SECONDS
            while running := [process.sentinel for process in processes if process.exitcode is None]:
                if any(process.exitcode for process in processes):
                    break
                assert multiprocessing.connection.wait(running, deadline - time.monotonic()), "the ranks hang"
        finally:
            codes = [process.exitcode for process in processes]
            for process in processes:
                process.kill()
                process.join()
        stored = [Path(folder, str(rank)).read_bytes() for rank in range(world) if codes[rank] in (0, 1)]
    outcomes = [pickle.loads(data) for data in stored]
    assert codes == [0] * world, "\n".join(
        [f"exit codes {codes}", *(text for ok, text in outcomes if not ok)]
    )
    return [result for _, result in outcomes]
