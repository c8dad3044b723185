"""Fine-tunes GPT-2 for a while and writes its state, since fresh moments are zeros and flatter a codec."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS = 20
TOKENS = 1024


def train(gpt2: Path, folder: Path) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(gpt2).train()
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    # Python's own reference manual is English text that every machine has.
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False)["input_ids"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step, batch in enumerate(tokens[: STEPS * TOKENS].view(STEPS, 1, TOKENS), 1):
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"training GPT-2 once for all benchmarks: step {step} of {STEPS}, loss {loss.item():.2f}",
            flush=True,
        )

    # A parameter and its moments sort together, so that any front part of the file has the mix of the whole.
    adam = {}
    for name, parameter in model.named_parameters():
        adam[f"{name}.value"] = parameter.detach()
        adam |= {
            f"{name}.{moment}": optimizer.state[parameter][moment] for moment in ("exp_avg", "exp_avg_sq")
        }
    draft = folder.with_suffix(".part")
    draft.mkdir(parents=True, exist_ok=True)
    save_file(adam, draft / "adam.safetensors")
    save_file(
        {name: p.detach().bfloat16() for name, p in model.named_parameters()}, draft / "bf16.safetensors"
    )
    draft.rename(folder)


if __name__ == "__main__":
    train(Path(sys.argv[1]), Path(sys.argv[2]))
