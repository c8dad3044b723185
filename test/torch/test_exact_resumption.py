"""The recipe under "Resuming exactly" in docs/pytorch.md, as it stands and with its advice ignored."""

import pytest
import torch
import torch.distributed as dist
from launching import launch
from outside import blocks
from s3ckpt.torch import Checkpointer
from torch import nn
from training import parallelize

(RECIPE,) = (block for block in blocks("docs/pytorch.md", "python") if "StatefulDataLoader(" in block)
SAVE = "            if step % every == 0:\n                checkpoints.save(step, state)\n"
assert SAVE in RECIPE
SAVING_BETWEEN_EPOCHS = RECIPE.replace(SAVE, "") + "        checkpoints.save(step, state)\n"
EPOCHS, BATCH = 3, 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 8))
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 32))

    def forward(self, words):
        return self.head(self.blocks(words))


def run(source, root, kind, workers, batches, seed):
    """Returns the samples and the loss of each step. An epoch's last batch is short."""
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(seed)
    model = parallelize(Model(), kind)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    torch.manual_seed(100 * seed + rank)
    history = []

    def train_one_step(batch):
        loss = nn.functional.cross_entropy(model(batch), (batch + 1) % 32)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append((batch.tolist(), loss.item()))

    names = {"torch": torch, "model": model, "optimizer": optimizer, "train_one_step": train_one_step}
    names |= {"rank": rank, "world_size": world_size, "workers": workers, "epochs": EPOCHS, "every": 1}
    names |= {"dataset": range((batches * BATCH - 1) * world_size), "batch_size": BATCH}
    exec(source.replace("s3://bucket/run", root), names)
    return history


def steps_that_diverge(rank, source, root, kind, workers, steps, batches=3):
    """Resumes from each of `steps`, the last first, in objects that were made with another seed."""
    torch.multiprocessing.set_start_method("fork", force=True)
    never_saving = source.replace("checkpoints.save(step, state)", "pass")
    unbroken = run(never_saving, root, kind, workers, batches, seed=0)
    orders = {str([batch for batch, _ in unbroken[batches * n :][:batches]]) for n in range(EPOCHS)}
    assert (len(unbroken), len(orders)) == (EPOCHS * batches, EPOCHS)
    assert run(source, root, kind, workers, batches, seed=0) == unbroken
    diverging = []
    for step in sorted(steps, reverse=True):
        with Checkpointer(root) as checkpoints:
            for item in checkpoints.list() if rank == 0 else ():
                if item.step > step:
                    checkpoints.remove(item.step)
        with Checkpointer(root) as checkpoints:
            assert checkpoints.resume({"epoch": 0}) == step
        if run(never_saving, root, kind, workers, batches, seed=1) != unbroken[step:]:
            diverging.insert(0, step)
    return diverging


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("ranks", "kind", "workers"),
    [(1, "none", 0), slow(2, "fsdp2", 2), slow(1, "none", 2), slow(2, "fsdp2", 0), slow(3, "ddp", 1)],
)
@pytest.mark.parametrize(
    ("source", "steps"),
    [(RECIPE, [3, 4]), slow(RECIPE, [1, 2, 5, 6, 8, 9]), slow(SAVING_BETWEEN_EPOCHS, [3, 6, 9])],
    ids=["last and first batch", "other batches", "between epochs"],
)
def test_the_recipe_repeats_an_unbroken_run(root, ranks, kind, workers, source, steps):
    backend = "gloo" if ranks > 1 else None
    assert (
        launch(ranks, steps_that_diverge, source, root, kind, workers, steps, backend=backend) == [[]] * ranks
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "advised", "instead"),
    [
        (RECIPE, ", generator=torch.Generator()", ""),
        (RECIPE, ', "random": PerRank(torch.default_generator)', ""),
        (RECIPE, "sampler=sampler", "shuffle=True"),
        (
            SAVING_BETWEEN_EPOCHS,
            "torch.utils.data import DistributedSampler",
            "torchdata.stateful_dataloader.sampler import StatefulDistributedSampler as DistributedSampler",
        ),
    ],
    ids=["the loader's generator", "the global generator", "shuffle=True", "StatefulDistributedSampler"],
)
def test_each_piece_of_advice_is_needed(root, source, advised, instead):
    assert advised in source
    changed = source.replace(advised, instead)
    assert launch(1, steps_that_diverge, changed, root, "none", 0, [3], backend=None) == [[3]]
