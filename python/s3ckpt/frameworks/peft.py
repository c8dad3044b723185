"""A PEFT model's adapter alone, under the names that PEFT loads. docs/frameworks/peft.md is the manual."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Literal

import torch
from peft import PeftModel, get_peft_model_state_dict

from ..errors import InvalidError, UnsupportedError
from ..torch.files import read_files
from ..torch.modules import View, namer
from ..torch.third_party import is_engine
from . import check_version

_WHOLE = "Save the whole model instead"


def find_peft_model(model: torch.nn.Module) -> PeftModel | None:
    """Looks through wrappers, which have a single child."""
    while not isinstance(model, PeftModel):
        children = list(model.children())
        if len(children) != 1:
            return None
        model = children[0]
    return model


def _config(model: PeftModel, name: str) -> dict[str, bytes]:
    """As `save_pretrained` writes it."""
    config = copy.deepcopy(model.peft_config[name])
    config.inference_mode = True
    return read_files(config)


@contextlib.contextmanager
def _answering(modules: dict[torch.nn.Module, str], stand_ins: dict[str, torch.Tensor]) -> Iterator[None]:
    """PEFT asks these modules for their state. Under FSDP1 that would gather it, and make each one a root."""
    try:
        for module, prefix in modules.items():
            own = {name.removeprefix(prefix): t for name, t in stand_ins.items() if name.startswith(prefix)}
            vars(module)["state_dict"] = own.copy
        yield
    finally:
        for module in modules:
            vars(module).pop("state_dict", None)


def adapter_of(model: torch.nn.Module, *, embeddings: bool | Literal["auto"] = "auto") -> View:
    """Stands for `model` in a state, and leaves out the frozen base. The model may be inside any wrappers.

    embeddings: also store the embedding layers. PEFT's "auto" does if they were resized or have an adapter.
    """
    check_version("peft")
    if (found := find_peft_model(model)) is None:
        raise InvalidError(f"adapter_of takes a PeftModel, not a {type(model).__name__}")
    adapter = found.active_adapters[0]
    config = found.peft_config[adapter]
    if config.is_prompt_learning:
        raise UnsupportedError(f"PEFT computes what it saves of {config.peft_type.value}. {_WHOLE}")
    module: Any = model.module if is_engine(model) else model
    submodules = list(module.named_modules(remove_duplicate=False))
    canonical = namer(submodules)
    # PEFT picks and renames stand-ins, so that nothing is gathered.
    stand_ins, trained, frozen = {}, {}, {}
    for prefix, holder in submodules:
        flattened = {name: value for name, value in vars(holder).items() if isinstance(value, torch.Tensor)}
        for attribute, tensor in (
            flattened | dict(holder._buffers) | dict(holder._parameters.items())
        ).items():
            if tensor is not None:
                name = canonical(f"{prefix}.{attribute}")
                stand_ins[name] = torch.empty(getattr(tensor, "ds_shape", tensor.shape), device="meta")
                if tensor.requires_grad or getattr(holder, "track_running_stats", False):
                    trained[name] = id(tensor)
                elif isinstance(tensor, torch.nn.Parameter):
                    frozen[name] = tensor
    own = {id(tensor): name for name, tensor in stand_ins.items()}
    copies = {
        each: canonical(f"{at}.x")[:-1]
        for at, each in submodules
        if at.endswith(f"modules_to_save.{adapter}")
    }
    with _answering(copies, stand_ins):
        picked = get_peft_model_state_dict(found, dict(stand_ins), adapter, save_embedding_layers=embeddings)
    if computed := [name for name, tensor in picked.items() if id(tensor) not in own]:
        raise UnsupportedError(f"PEFT computes {computed[0]} when it saves it. {_WHOLE}")
    names = {own[id(tensor)]: name for name, tensor in picked.items()}
    taken = {trained.get(name) for name in names}
    kept = {*names.values(), *(name for name, identity in trained.items() if identity not in taken)}

    def keeps(name: str) -> bool:
        """A parameter may be thawed later, as when another adapter takes its turn."""
        if name in frozen and frozen[name].requires_grad:
            kept.add(name)
        return name in kept

    return View(model, lambda name: names.get(name, name), keeps, _config(found, adapter))
