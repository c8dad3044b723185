"""What the examples in this folder share: a tiny language model, its data, and the command line."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", help="an s3:// prefix or a directory")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=5)
    return parser.parse_args()


def model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes))


def tokens(seed: int, count: int = 4) -> torch.Tensor:
    """Rows that count upwards, which the model can learn."""
    starts = torch.randint(100, (count, 1), generator=torch.Generator().manual_seed(seed))
    return (starts + torch.arange(16)) % 100
