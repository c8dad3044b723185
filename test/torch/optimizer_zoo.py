"""Finds every optimizer of four packages, and trains a small model with each in the way that it asks for."""

import importlib
import inspect
import random
import re

import numpy as np
import pytorch_optimizer
import torch
from s3ckpt.torch import PerRank
from torch import nn
from torchao.prototype import parq

PACKAGES = (
    "torch.optim",
    "torchao.optim",
    "torchao.prototype.parq.optim",
    "torchao.prototype.pat.optim",
    "bitsandbytes.optim",
    "pytorch_optimizer",
)
#: Arguments that count steps. They are cut to `PERIOD`, so that a short run passes through every phase.
COUNTS_STEPS = re.compile(
    "warmup|warm_?down|frequency|_gap|interval|period|merge_time|preconditioning_(compute_)?step|inverse_steps"
    "|accu_steps|steps_before|memory_length|keep_num|progressive_iter|^k$"
)
PERIOD = 4
#: torchao and bitsandbytes quantize the state of 4096 elements or more.
WIDTH = 64


def discover():
    """Classes by names such as "torchao.AdamW8bit"."""
    return {
        f"{package.partition('.')[0]}.{name}": found
        for package in PACKAGES
        for name, found in sorted(vars(importlib.import_module(package)).items())
        if inspect.isclass(found)
        and hasattr(found, "zero_grad")
        and hasattr(found, "step")
        and found is not torch.optim.Optimizer
    }


def new_model(name, dtype):
    if name == "torch.SparseAdam":
        return nn.Embedding(WIDTH, WIDTH, sparse=True, dtype=dtype)
    bias = name not in ("torch.Muon", "pytorch_optimizer.SpectralSphere")
    hidden = 4 if name == "pytorch_optimizer.Kron" else WIDTH  # Its steps would take half a second each.
    layers = nn.Linear(WIDTH, hidden, bias), nn.Tanh(), nn.Dropout(0.1), nn.Linear(hidden, 8, bias)
    return nn.Sequential(*layers).to(dtype)


def new_optimizer(name, kind, model):
    accepted = inspect.signature(kind.__init__).parameters
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim == 2], "use_muon": True, "rank": 4},
        {"params": [p for p in parameters if p.ndim != 2], "use_muon": False},
    ]
    groups[0] |= {"update_proj_gap": PERIOD, "scale": 1.0, "projection_type": "std"}
    grouped = re.search("Muon|AdaGO|GaLore|APOLLO|Fira|Conda", name) and name != "torch.Muon"
    inner = torch.optim.AdamW(parameters, lr=0.01)
    if name == "torchao.QuantOptimizer":
        inner = torch.optim.AdamW([groups[0] | {"quant_bits": 4}, groups[1]], lr=0.01)
    if name == "torchao.PruneOptimizer":
        pruned = {"group_type": "ElemGrouper", "prox_type": "ProxLasso", "reg_lambda": 0.01}
        inner = torch.optim.AdamW([groups[0] | pruned, groups[1]], lr=0.01)
    rates = pytorch_optimizer.CosineScheduler(inner, t_max=100, max_lr=0.01, min_lr=0.005)
    required = {
        "params": groups if grouped else parameters,
        "model": model,
        "optimizer": inner,
        "base_optimizer": torch.optim.AdamW if re.search("[^G]SAM", name) else inner,
        "rho_scheduler": pytorch_optimizer.ProportionScheduler(rates, 0.01, 0.005, 0.05, 0.02),
        "quantizer": parq.quant.UnifQuantizer(),
        "prox_map": parq.optim.ProxPARQ(PERIOD, 5 * PERIOD),
        "num_iterations": 100,
        "num_data": 1000,
    }
    arguments = {
        key: required[key] for key, p in accepted.items() if key in required and p.default is p.empty
    }
    arguments |= {
        key: PERIOD for key in accepted if COUNTS_STEPS.search(key) and "ratio" not in key.split("_")
    }
    if name.startswith("bitsandbytes") and "momentum" in accepted:
        arguments |= {"lr": 0.01, "momentum": 0.9}
    if name in ("torch.SGD", "torch.RMSprop", "pytorch_optimizer.SGDW", "pytorch_optimizer.LARS"):
        arguments["momentum"] = 0.9
    if "history_size" in accepted:
        arguments |= {"max_iter": 2, "lr": 0.1, "history_size": PERIOD}
    arguments |= {
        "pytorch_optimizer.Alice": {"rank": 4, "leading_basis": 2},
        "pytorch_optimizer.SpectralSphere": {"solver_max_iterations": 2, "msign_steps": 1},
        "pytorch_optimizer.SaRA": {"threshold": 0.05, "lr": 0.01},
    }.get(name, {})
    optimizer = kind(**arguments)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


class OtherGenerators:
    """Python's and NumPy's global generators, from which some optimizers draw."""

    def state_dict(self):
        return {"python": random.getstate(), "numpy": np.random.get_state()}

    def load_state_dict(self, state):
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])


def new_state(name, kind, dtype, seed):
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)
    model = new_model(name, dtype)
    return {
        "model": model,
        "optimizer": new_optimizer(name, kind, model),
        "random": PerRank([torch.default_generator, OtherGenerators()]),
    }


def train_one_step(state):
    """Returns a copy of the parameters."""
    model, optimizer = state["model"], state["optimizer"]
    name, dtype = type(optimizer).__name__, next(model.parameters()).dtype
    batch = torch.randint(WIDTH, (16,)) if name == "SparseAdam" else torch.randn(16, WIDTH, dtype=dtype)

    def loss_of(outputs, target=0.5):
        return (outputs.float() - target).square().mean()

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        loss = loss_of(model(batch))
        loss.backward(create_graph=name in ("AdaHessian", "SophiaH"))
        return loss

    if hasattr(optimizer, "fused_backward"):
        optimizer.fused_backward(loss_of(model(batch)), 0.01)
    elif hasattr(optimizer, "set_closure"):
        optimizer.set_closure(loss_of, batch, 0.5)
        optimizer.step()
    elif hasattr(optimizer, "pc_backward"):
        optimizer.pc_backward([loss_of(model(batch), target) for target in (0.5, -0.2, 0.1)])
        optimizer.step()
    elif hasattr(optimizer, "backward"):
        optimizer.zero_grad()
        optimizer.backward(loss_of(model(batch)))
        optimizer.step()
    else:
        closure()
        optimizer.step(*[closure] * bool(re.search("SAM|LBFGS|AliG", name)))
    return [parameter.detach().clone() for parameter in model.parameters()]
