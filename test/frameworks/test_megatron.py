"""megatron-core's own GPT and optimizer, under tensor, pipeline and data parallelism."""

import io
import random

import megatron_on_cpu
import pytest
import s3ckpt
import torch
import torch.distributed as dist
from courses import EVERY, LAST, assert_equal, steps_in, tokens, writers_of
from s3ckpt.torch import Checkpointer


def gpt(tensor, pipeline, seed, vocabulary=64):
    megatron_on_cpu.prepare()
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tensor, pipeline)
    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=8,
        num_attention_heads=2,
        ffn_hidden_size=12,
        gated_linear_unit=True,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
    )
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    return GPTModel(config, get_gpt_layer_local_spec(), vocabulary, 8, **ends)


def optimizer_of(model):
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.optimizer.optimizer import FP32Optimizer

    def start(adam, _config=None):
        for parameter in model.parameters():
            if not adam.state[parameter]:
                moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
                adam.state[parameter] = {"step": torch.tensor(0.0), **moments}

    settings = {"wd_mult": 1.0, "lr_mult": 1.0, "is_expert_parallel": False, "is_decoupled_lr": False}
    adam = torch.optim.AdamW([{"params": list(model.parameters()), **settings}], lr=0.01)
    return FP32Optimizer(adam, OptimizerConfig(), start)


def sharded_state(model, optimizer, is_loading=False):
    weights = model.sharded_state_dict()
    return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, is_loading=is_loading)}


def placed(state):
    """Every element that this rank holds, by its key and its place in the whole."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    apply_factories(state)
    shards = [each for each in nested_values(state) if isinstance(each, ShardedTensor)]
    return [
        (s.key, s.global_shape, s.global_offset, s.data.detach()[(None,) * s.prepend_axis_num])
        for s in shards
    ]


def gathered(state):
    everyone, whole = [None] * dist.get_world_size(), {}
    dist.all_gather_object(everyone, placed(state))
    for key, shape, offset, data in (shard for shards in everyone for shard in shards):
        box = tuple(slice(at, at + size) for at, size in zip(offset, data.shape, strict=True))
        whole.setdefault(key, torch.full(shape, torch.nan))[box] = data
    # Lists, since Megatron makes its own code a part of each pickled tensor.
    return {key: value.tolist() for key, value in whole.items()}


def whole_state(model, optimizer):
    steps = {float(each["step"]) for each in optimizer.optimizer.state.values()}
    return gathered(sharded_state(model, optimizer)) | {"steps": steps}


def loss_of(model, seed):
    batch, mask = tokens(seed), torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    return model(batch, torch.arange(8).expand(2, 8), mask, labels=batch).mean()


def run(root, watch, tensor, pipeline):
    model = gpt(tensor, pipeline, seed=len(steps_in(root)))
    optimizer = optimizer_of(model)
    with Checkpointer(root) as checkpoints:
        state = sharded_state(model, optimizer, is_loading=True)
        if start := checkpoints.resume(state) or 0:
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        for step in range(start + 1, LAST + 1):
            loss = loss_of(model, step)
            loss.backward()
            optimizer.optimizer.step()
            optimizer.optimizer.zero_grad()
            watch(step, loss.item())
            if step % EVERY == 0:
                checkpoints.save(step, sharded_state(model, optimizer))
    return whole_state(model, optimizer)


def test_a_gpt_resumes_exactly_and_reshards_over_tensors_stages_and_replicas(course):
    final = course.killed_and_resumed(2, run, 2, 1)
    assert writers_of(course.root, "model/decoder.layers.mlp.linear_fc1.weight") == {0, 1}
    assert final["steps"] == {LAST}
    course.resized(1, final, run, 1, 1)
    for _, state in course.run(4, saved_again, 1, 2):
        assert_equal(state, final)
    course.resized(2, final, run, 2, 1)


def saved_again(root, watch, tensor, pipeline):
    """Two stages with two replicas each restore the last step, and replace it."""
    model = gpt(tensor, pipeline, seed=9)
    optimizer = optimizer_of(model)
    with Checkpointer(root) as checkpoints:
        state = sharded_state(model, optimizer, is_loading=True)
        checkpoints.resume(state)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        checkpoints.save(LAST, sharded_state(model, optimizer), if_exists="replace")
    return whole_state(model, optimizer)


def run_distributed(root, watch, tensor, layout):
    """The distributed optimizer spreads fp32 state over the replicas."""
    model = gpt(tensor, 1, seed=len(steps_in(root)))
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    spread = {"use_distributed_optimizer": True}
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(**spread), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, clip_grad=0, **spread), [wrapped])

    def state_in(layout, is_loading=False):
        weights, metadata = model.sharded_state_dict(), {"distrib_optim_sharding_type": layout}
        return {
            "model": weights,
            "optimizer": optimizer.sharded_state_dict(weights, is_loading, metadata=metadata),
        }

    with Checkpointer(root) as checkpoints:
        start = 0
        if steps_in(root):
            optimizer.step()  # Without Transformer Engine, Megatron can describe only state that exists.
            state = state_in(layout, is_loading=True)
            start = checkpoints.resume(state)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            # Without Transformer Engine, Megatron's loader gives all parameters one counter, which Adam
            # would then raise once for each of them.
            for each in optimizer.optimizer.state.values():
                each["step"] = each["step"].clone()
        for step in range(start + 1, LAST + 1):
            wrapped.zero_grad_buffer()
            optimizer.zero_grad()
            loss = loss_of(wrapped, 10 * step + dist.get_rank() // tensor)
            loss.backward()
            wrapped.finish_grad_sync()
            optimizer.step()
            watch(step, loss.item())
            if step % EVERY == 0:
                checkpoints.save(step, state_in(layout))
    return gathered(state_in("fully_reshardable"))


@pytest.mark.parametrize(
    ("layout", "world", "tensor"), [("fully_reshardable", 2, 2), ("dp_reshardable", 3, 1)]
)
def test_the_distributed_optimizer_resumes_exactly_and_reshards(course, layout, world, tensor):
    final = course.killed_and_resumed(2, run_distributed, 1, layout)
    assert any("exp_avg_sq" in key for key in final)
    course.resized(world, final, run_distributed, tensor, layout)


def every_leaf(root):
    megatron_on_cpu.prepare()
    from megatron.core.dist_checkpointing.mapping import (
        LocalNonpersistentObject,
        ShardedObject,
        ShardedTensor,
    )

    rank = dist.get_rank()

    def state(fill, rows, chunks=("model0", "model1")):
        def layer(number):
            data = torch.full((2,), fill + number)
            return {"w": ShardedTensor.from_rank_offsets("w", data, (0, number, 4), prepend_axis_num=1)}

        words = torch.arange(rank * rows, (rank + 1) * rows) + fill
        layers = [layer(rank), layer(rank + 2)]
        result = dict(zip(chunks, layers, strict=True)) if chunks else {"model": layers}
        return result | {
            "rest": {
                "words": ShardedTensor.from_rank_offsets(
                    "words", words, (0, rank, 2), allow_shape_mismatch=True
                ),
                "mixed": [fill, LocalNonpersistentObject(fill), {"deep": (fill,)}],
                "main": ShardedObject(
                    "main", None if rank else io.BytesIO(b"%d" % fill), (1,), (0,), replica_id=(0, rank)
                ),
            },
            "random": ShardedObject(
                "random", [random.Random(fill + rank).getstate(), torch.tensor(fill)], (2,), (rank,)
            ),
            "iteration": fill,
        }

    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, state(100, 3))
        for rows, words in (
            (3, [[100, 101, 102], [103, 104, 105]]),
            (4, [[100, 101, 102, 103], [104, 105, 0, 0]]),
            (2, [[100, 101], [102, 103]]),
        ):
            fresh = state(500, rows, chunks=None)
            checkpoints.restore(fresh)
            assert [each["w"].tolist() for each in fresh["model"]] == [[100 + rank] * 2, [102 + rank] * 2]
            assert fresh["rest"]["words"].tolist() == words[rank]
            assert fresh["rest"]["mixed"] == [100, 500, {"deep": (100,)}]
            assert fresh["rest"]["main"].getvalue() == b"100"
            assert fresh["random"] == [random.Random(100 + rank).getstate(), torch.tensor(100)]
            assert fresh["iteration"] == 100

        bare = state(500, 3, chunks=None)["model"]
        bare = {"first": bare[0]["w"], "second": bare[1]["w"]}
        checkpoints.restore(bare)
        assert bare["second"].tolist() == [102 + rank] * 2
        assert checkpoints.read(keys="model/w")["model/w"][:, 0].tolist() == [100, 101, 102, 103]

        wrong = state(500, 4)
        wrong["rest"]["words"].allow_shape_mismatch = False
        del wrong["rest"]["main"]
        with pytest.raises(
            s3ckpt.MismatchError,
            match=r"(?s)rest/words has the shape \(8,\).*no place in the state: rest/main",
        ):
            checkpoints.restore(wrong)
        assert wrong["model0"]["w"].data[0] == 500 + rank


def test_every_kind_of_leaf_comes_back_as_megatrons_load_gives_it(course):
    course.on(2, every_leaf, course.root)
