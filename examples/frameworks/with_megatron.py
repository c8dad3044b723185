"""Trains a tensor-parallel layer of megatron-core. Run it again, on 1, 2, 4 or 8 ranks, and it resumes.

torchrun --nproc-per-node 2 with_megatron.py s3://bucket/run
"""

import torch
import torch.distributed as dist
import toy
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear
from s3ckpt.torch import Checkpointer

options = toy.options(__doc__)
if not dist.is_initialized():
    dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
config = ModelParallelConfig(tensor_model_parallel_size=dist.get_world_size(), use_cpu_initialization=True)
layer = ColumnParallelLinear(16, 64, config=config, init_method=torch.nn.init.normal_)
optimizer = torch.optim.SGD(layer.parameters(), lr=1e-5)
metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}

with Checkpointer(options.root, keep=3) as checkpoints:
    state = {"model": layer.sharded_state_dict(metadata=metadata)}
    if start := checkpoints.resume(state) or 0:
        layer.load_state_dict(state["model"])
    for step in range(start + 1, options.steps + 1):
        layer(toy.tokens(step).float())[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % options.every == 0:
            checkpoints.save(step, {"model": layer.sharded_state_dict(metadata=metadata)})
