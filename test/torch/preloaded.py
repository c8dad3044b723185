"""What the server that forks the ranks loads for them, once."""

import gc

import s3ckpt.torch  # noqa: F401
import torch
import training  # noqa: F401

# A CUDA build refuses a backward pass in the children of a process that has traced one.
with torch.set_grad_enabled(torch.version.cuda is None):
    torch.compile(torch.nn.Linear(1, 1), backend="aot_eager")(torch.ones(1))
torch.compiler.reset()
gc.freeze()
