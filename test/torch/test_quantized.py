"""Tensor subclasses and quantized layers, from torchao and bitsandbytes."""

import warnings

import pytest
import s3ckpt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launching import launch
from s3ckpt.torch import Checkpointer, StorageReader, StorageWriter
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from training import assert_same

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import bitsandbytes
    import torchao.float8
    import torchao.optim
    from torchao import quantization

OPTIMIZERS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]
WEIGHTS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig,
    "float8": quantization.Float8WeightOnlyConfig,
}


def layers(seed, rows=192):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, rows), nn.Linear(rows, 16))


def quantized_state(kind, seed, *, rows=192, sharded=False, dtype=torch.float32):
    model = layers(seed, rows).to(dtype)
    if sharded:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "optimizer": getattr(torchao.optim, kind)(model.parameters(), lr=0.01)}


def train(state):
    model = state["model"]
    model.zero_grad()
    (loss := model(torch.ones(16, 128, dtype=model[0].bias.dtype)).square().mean()).backward()
    with torch.compiler.set_stance("force_eager"):
        state["optimizer"].step()
    return loss.item()


def moments(state):
    """This rank's part of the first layer's moments, as plain numbers."""
    held = state["optimizer"].state[state["model"][0].weight]
    local = [
        held[key].to_local() if isinstance(held[key], DTensor) else held[key]
        for key in ("exp_avg", "exp_avg_sq")
    ]
    return [each.dequantize() for each in local]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_quantized_optimizer_state_goes_on_exactly(checkpoints, kind, dtype):
    old, new = (quantized_state(kind, seed, dtype=dtype) for seed in (0, 1))
    train(old)
    checkpoints.save(1, old)
    saved, expected = moments(old), [train(old) for _ in range(3)]
    for state in (new, old):
        checkpoints.restore(state)
        assert_same(moments(state), saved)
        assert [train(state) for _ in range(3)] == expected
    assert_same(checkpoints.read()["optimizer"]["state"]["0.weight"]["exp_avg"].dequantize(), saved[0])


def save_sharded(rank, root, rows):
    parts = {}
    for kind in OPTIMIZERS:
        old, new = (quantized_state(kind, seed, rows=rows, sharded=True) for seed in (0, 1))
        train(old)
        with Checkpointer(f"{root}/{kind}") as checkpoints:
            checkpoints.save(1, old)
            checkpoints.restore(new)
        parts[kind] = moments(old)
        assert [train(new) for _ in range(3)] == [train(old) for _ in range(3)]
    return parts


def restore_sharded(rank, root):
    parts = {}
    for kind in OPTIMIZERS:
        state = quantized_state(kind, 1, sharded=dist.is_initialized())
        with Checkpointer(f"{root}/{kind}") as checkpoints:
            checkpoints.restore(state, 1)
            parts[kind] = moments(state)
            train(state)
            checkpoints.save("again", state, if_exists="replace")
    return parts


def joined(each_rank):
    return {kind: [torch.cat([rank[kind][i] for rank in each_rank]) for i in (0, 1)] for kind in each_rank[0]}


def test_quantized_optimizer_state_reshards(root):
    saved = joined(launch(2, save_sharded, root, 192))
    assert_same(joined(launch(3, restore_sharded, root)), saved)
    assert_same(restore_sharded(0, root), saved)


def refused_on_this_world(rank, root, rows, message):
    state = quantized_state("AdamW8bit", 1, rows=rows, sharded=dist.is_initialized())
    with pytest.raises(s3ckpt.MismatchError, match=message) as caught:
        Checkpointer(f"{root}/AdamW8bit").restore(state)
    assert not caught.value.partly_written


@pytest.mark.full
def test_a_layout_that_cannot_be_cut_restores_only_as_it_was(root):
    # With 127 rows, torchao quantizes the first rank's 64 and not the second's 63.
    launch(2, save_sharded, f"{root}/mixed", 127)
    refused_on_this_world(
        0, f"{root}/mixed", 127, "(?s)each of 2 ranks: optimizer/state/0.weight/exp_avg.*cannot be cut"
    )
    # Three ranks would hold 43 rows each, which is no whole number of blocks.
    launch(2, save_sharded, f"{root}/even", 128)
    launch(
        3, refused_on_this_world, f"{root}/even", 128, "0.weight/exp_avg is a tensor subclass.*cannot be cut"
    )


def quantized_model(kind, seed):
    quantization.quantize_(model := layers(seed), WEIGHTS[kind]())
    return model


def outputs(model):
    return model(torch.ones(2, 128)).detach()


@pytest.mark.parametrize("kind", WEIGHTS)
def test_quantized_weights_are_filled_in_place(checkpoints, kind):
    old, new = quantized_model(kind, 0), quantized_model(kind, 1)
    weight = new[0].weight
    checkpoints.save(1, {"model": old})
    checkpoints.restore({"model": new})
    assert new[0].weight is weight
    assert_same(outputs(new), outputs(old))
    for other in (layers(0), quantized_model(next(name for name in WEIGHTS if name != kind), 0)):
        with pytest.raises(s3ckpt.MismatchError, match="model/0.weight is .* but was saved as"):
            checkpoints.restore({"model": other})


def float8_all_gather(rank, root):
    def make(seed):
        config = torchao.float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = torchao.float8.convert_to_float8_training(layers(seed), config=config)
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def inner(state):
        return state["model"][0].weight.to_local()._tensor.detach()

    old, new, through_dcp = make(0), make(1), {"model": make(2)["model"]}
    with Checkpointer(root) as checkpoints:
        if checkpoints.resume(new) is None:
            checkpoints.save(1, old)
            checkpoints.restore(new)
    assert_same(inner(new), inner(old))
    dcp.load(through_dcp, storage_reader=StorageReader(root))
    assert_same(inner(through_dcp), inner(old))
    if dist.get_world_size() == 3:
        return  # The all-gather of torchao cannot take uneven shards.
    train(old)
    with Checkpointer(f"{root}-trained") as checkpoints:
        checkpoints.save(1, old)
        checkpoints.restore(new)
    assert [train(new) for _ in range(2)] == [train(old) for _ in range(2)]


def test_float8_all_gather_weights_are_stored_as_the_plain_weights_that_they_wrap(root):
    launch(2, float8_all_gather, root)
    launch(3, float8_all_gather, root)
    plain = layers(1)
    with pytest.raises(s3ckpt.MismatchError, match="cast=True"):
        Checkpointer(root).restore({"model": plain})
    Checkpointer(root).restore({"model": plain}, cast=True)
    assert_same(plain.state_dict(), layers(0).state_dict())


def through_dcp(rank, root, saves):
    parts = {}
    for kind in OPTIMIZERS:
        state = quantized_state(kind, 0 if saves else 1, sharded=dist.is_initialized())
        train(state)
        flat = {"state": state["optimizer"].state[state["model"][0].weight]}
        if saves:
            dcp.save(flat, storage_writer=StorageWriter(f"{root}/{kind}", 1))
        else:
            dcp.load(flat, storage_reader=StorageReader(f"{root}/{kind}"))
        parts[kind] = moments(state)
    return parts


@pytest.mark.full
def test_the_dcp_plug_in_takes_subclasses_and_reshards_them(root):
    saved = joined(launch(2, through_dcp, root, True))
    assert_same(joined(launch(3, through_dcp, root, False)), saved)
    for kind in WEIGHTS:
        old, new = quantized_model(kind, 0), quantized_model(kind, 1)
        dcp.save(old.state_dict(), storage_writer=StorageWriter(root, kind))
        dcp.load(new.state_dict(), storage_reader=StorageReader(root, kind))
        assert_same(outputs(new), outputs(old))


@pytest.mark.parametrize(
    "make",
    [
        lambda: bitsandbytes.nn.Linear4bit(128, 64, quant_type="nf4"),
        lambda: bitsandbytes.nn.Linear4bit(128, 64, compress_statistics=False),
        lambda: bitsandbytes.nn.Linear8bitLt(128, 64, has_fp16_weights=False),
    ],
    ids=["nested nf4", "fp4", "int8"],
)
def test_bitsandbytes_layers_get_their_scales_back(checkpoints, make):
    torch.manual_seed(0)
    old, new = (nn.Sequential(make()).to("cpu") for _ in range(2))
    checkpoints.save(1, {"model": old})
    checkpoints.restore({"model": new})
    assert_same(new.state_dict(), old.state_dict())
    assert_same(outputs(new), outputs(old))
