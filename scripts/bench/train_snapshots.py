"""Fine-tunes SmolLM2 with fp32 masters, and writes bf16 snapshots that differ in few of their elements."""

import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = 128
WARM_UP_STEPS = 5
# Each snapshot is taken once about this share of the elements differs from the first snapshot's.
STAGES = (("sparse", 1e-6, 0.003), ("usual", 1e-6, 0.02), ("dense", 2e-5, 0.2))


def batches(model: Path) -> Iterator[torch.Tensor]:
    # Python's own reference manual is English text that every machine has.
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"])
    yield from tokens.unsqueeze(0).split(TOKENS, dim=1)


def published(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}


def train(pretrained: Path, folder: Path) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32).train()
    # After a long run the masters lie anywhere within their bf16 cells. Fresh from bf16 they change less.
    for parameter in model.parameters():
        parameter.data.view(torch.int32).add_(
            torch.randint(-0x7FFF, 0x8000, parameter.shape, dtype=torch.int32) * (parameter != 0)
        )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    data = batches(pretrained)

    def step(rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        batch = next(data)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    draft = folder.with_suffix(".part")
    draft.mkdir(parents=True, exist_ok=True)
    for _ in range(WARM_UP_STEPS):
        step(1e-6)
    first = published(model)
    save_file(first, draft / "first.safetensors")
    elements = sum(tensor.numel() for tensor in first.values())
    for name, rate, share in STAGES:
        changed = 0.0
        while changed < 0.95 * share:
            step(rate)
            now = published(model)
            changed = sum(int((now[key] != first[key]).sum()) for key in first) / elements
            print(f"training SmolLM2 once for all benchmarks: {changed:.2%} changed at {rate:g}", flush=True)
        save_file(now, draft / f"{name}.safetensors")
    draft.rename(folder)


if __name__ == "__main__":
    train(Path(sys.argv[1]), Path(sys.argv[2]))
