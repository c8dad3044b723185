"""What the server that forks the ranks loads for them, once."""

import gc

import courses  # noqa: F401
import deepspeed
import lightning  # noqa: F401
import peft  # noqa: F401
import torch.distributed.checkpoint  # noqa: F401
import transformers.models.llama.modeling_llama
import transformers.trainer  # noqa: F401

# DeepSpeed would compile collectives for the CPU, and allows fp16 only on processors that are fast at it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
type(deepspeed.accelerator.get_accelerator()).is_fp16_supported = lambda _self: True
gc.freeze()
