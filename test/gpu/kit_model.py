"""A Llama-style transformer, and the ways in which the kit trains it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn import functional


class Float8Linear(nn.Linear):
    """Every forward pass rewrites its 8-bit weights and their scale, as in training with delayed scaling."""

    def __init__(self, inputs, outputs, bias):
        super().__init__(inputs, outputs, bias)
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("cast", torch.zeros(outputs, inputs, dtype=torch.float8_e4m3fn))

    def forward(self, x):
        with torch.no_grad():
            self.scale.copy_(self.weight.abs().max() / 256)
            self.cast.copy_(self.weight / self.scale)
            error = (self.cast.float() * self.scale).to(self.weight.dtype) - self.weight
        return functional.linear(x, self.weight + error)


class Block(nn.Module):
    def __init__(self, width, linear):
        super().__init__()
        self.heads = max(1, width // 64)
        self.query, self.key, self.value, self.out = (linear(width, width, False) for _ in range(4))
        self.gate, self.up = (linear(width, 3 * width, False) for _ in range(2))
        self.down = linear(3 * width, width, False)
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)

    def forward(self, x):
        y = self.first_norm(x)
        heads = (
            f(y).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        x = x + self.out(
            functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        )
        y = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Transformer(nn.Module):
    """With 32 layers it has the 291 parameters of Llama 3 8B."""

    def __init__(self, width, layers, linear=nn.Linear):
        super().__init__()
        self.embedding = nn.Embedding(4 * width, width)
        self.layers = nn.Sequential(*(Block(width, linear) for _ in range(layers)))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, 4 * width, False)

    def forward(self, words):
        logits = self.head(self.norm(self.layers(self.embedding(words))))
        return functional.cross_entropy(logits.flatten(0, 1).float(), words.roll(-1, 1).flatten())


def width_for(state_bytes, layers):
    """The weights and Adam's two moments take 12 bytes a parameter."""
    return max(64, round((state_bytes / 12 / (13 * layers + 8)) ** 0.5 / 64) * 64)


def shard(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None)
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    return model


class Training:
    def __init__(self, model, device, tokens, **adamw):
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True, **adamw)
        self.state = {"model": model, "optimizer": self.optimizer}
        length = min(tokens, 1024)
        self._words = torch.randint(model.embedding.num_embeddings, (tokens // length, length), device=device)

    def passes(self):
        self.optimizer.zero_grad()
        self.model(self._words).backward()

    def step(self, before_update=lambda: None):
        self.passes()
        before_update()
        self.optimizer.step()

    def held(self):
        """Copies of the bytes of this rank's tensors, taken straight from the objects."""
        tensors = list(self.model.state_dict().values())
        for parameter in self.model.parameters():
            tensors += [value for _, value in sorted(self.optimizer.state.get(parameter, {}).items())]
        return [_elements(tensor).reshape(-1).view(torch.uint8).clone() for tensor in tensors]


def _elements(tensor):
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor.detach()
