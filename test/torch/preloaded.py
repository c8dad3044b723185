"""What the server that forks the ranks loads for them, once."""

import gc

import s3ckpt.torch  # noqa: F401
import torch
import training  # noqa: F401

torch.compile(torch.nn.Linear(1, 1), backend="aot_eager")(torch.ones(1))
torch.compiler.reset()
gc.freeze()
