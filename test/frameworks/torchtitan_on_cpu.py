"""Lets torchtitan's own Trainer run on the CPU. It wants a GPU's statistics, and a kernel for attention."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.distributed import pipelining


def _attention(queries, keys, values, _starts, *_limits, scale, **_options):
    heads_first = (each.transpose(0, 1).float() for each in (queries, keys, values))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, is_causal=True, scale=scale, enable_gqa=True).transpose(0, 1)


def _write_assets():
    """The debugging model reads these from torchtitan's checkout, and its wheel lacks them."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words, texts = Path("tests/assets/tokenizer"), Path("tests/assets/c4_test")
    for folder in (words, texts):
        folder.mkdir(parents=True)
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(100)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(words / "tokenizer.json"))
    (words / "tokenizer_config.json").write_text(json.dumps({"bos_token": "w1", "eos_token": "w2"}))
    rows = (" ".join(f"w{3 + row * at % 97}" for at in range(5 + row % 17)) for row in range(200))
    (texts / "data.json").write_text("\n".join(json.dumps({"text": row}) for row in rows))


def _bridge_releases():
    """torchtitan is written for PyTorch 2.15, and the tests have an older one. This rules out TP and PP."""
    vars(pipelining).update(analyze_pipeline_activation_liveness=None, PipelineStageInfo=object)
    from torchtitan.distributed import fsdp

    policy, shard = fsdp.MixedPrecisionPolicy, fsdp.fully_shard
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **rest: policy(**rest)
    fsdp.fully_shard = lambda modules, mesh, dp_mesh_dims=None, **rest: shard(
        modules, mesh=mesh["dp_shard"] if dp_mesh_dims else mesh, **rest
    )


def prepare():
    os.environ["HF_DATASETS_CACHE"] = os.path.abspath("datasets")
    # These serve chat data and TensorBoard, and would bring many more packages.
    unused = ("renderers", "renderers.configs", "torch.utils.tensorboard")
    sys.modules.update({name: mock.MagicMock() for name in unused})
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", mock.MagicMock()
    utils.get_local_device = lambda: torch.device("cpu")
    utils.device_module.get_device_name.return_value = "cpu"
    utils.device_module.get_device_properties().total_memory = 1 << 30
    utils.device_module.memory_stats.return_value = {}
    _bridge_releases()
    from torchtitan.distributed import fsdp
    from torchtitan.distributed import utils as groups
    from torchtitan.models.common.attention import attention

    fsdp.disable_fsdp_gradient_division = lambda _model: None  # gloo has no sum with a factor.
    groups.set_pg_timeouts = lambda **_: None
    attention.varlen_attn = _attention
    _write_assets()
