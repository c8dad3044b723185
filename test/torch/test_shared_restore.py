"""Replicas download a tensor once between them, and pass it on over torch.distributed."""

import torch
from launching import launch
from s3ckpt.torch import Checkpointer

ELEMENTS = 3_000_000


def save_and_restore_replicas(_rank, root):
    saved = torch.randint(-(2**31), 2**31, (ELEMENTS,), dtype=torch.int32, generator=torch.manual_seed(0))
    state = {"weights": saved.clone()}
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, state).wait()
        state["weights"].zero_()
        downloaded = checkpoints.restore(state).report.stored_bytes
    assert torch.equal(state["weights"], saved)
    return downloaded


def test_replicated_bytes_are_downloaded_once(root):
    downloaded = launch(3, save_and_restore_replicas, root)
    assert 4 * ELEMENTS <= sum(downloaded) < 4 * ELEMENTS + 10_000
    assert max(downloaded) < 2 * ELEMENTS
