"""Lets megatron-core's own GPT train on the CPU. It wants Triton, and CUDA's device and generator."""

import contextlib
import sys
import warnings
from unittest import mock

import torch


def _on_cpu(make):
    return lambda *arguments, **options: make(*arguments, **options | {"device": "cpu"})


def prepare():
    torch.cuda.current_device = lambda: "cpu"
    names = ("triton", "triton.language", "triton.language.extra", "triton.language.extra.libdevice")
    sys.modules.update({name: mock.MagicMock(__version__="0") for name in names})
    with warnings.catch_warnings(action="ignore"):
        import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401
        from megatron.core.tensor_parallel import random
    for name in names:
        del sys.modules[name]
    # Its optimizers make tensors on "cuda", and check the type of each parameter.
    torch.tensor, torch.zeros = _on_cpu(torch.tensor), _on_cpu(torch.zeros)
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: type_of(self, *to) if to else type_of(self).replace(".", ".cuda.")
    torch.Tensor.cuda = lambda self: self
    torch.cuda.current_stream = mock.MagicMock()
    random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
