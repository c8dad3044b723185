import os

import pytest
import s3ckpt
import torch
import torch.distributed as dist
from courses import EVERY, LAST, assert_equal, fully_sharded, llama, steps_in, tokens, whole_state
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from peft.utils.other import fsdp_auto_wrap_policy
from s3ckpt.frameworks.peft import adapter_of
from s3ckpt.torch import Checkpointer
from safetensors.torch import load_file
from torch.distributed.fsdp import FullyShardedDataParallel


def tuned(config, seed, name="default"):
    base = llama()
    torch.manual_seed(seed)
    return get_peft_model(base, config, name)


def lora(**settings):
    return LoraConfig(
        **{"r": 3, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False} | settings
    )


def run(root, watch, kind):
    model = tuned(lora(modules_to_save=["norm"]), seed=len(steps_in(root)))
    if kind == "fsdp2":
        model = fully_sharded(model)
    else:
        wrapping = (
            {"use_orig_params": True}
            if kind == "fsdp1"
            else {"auto_wrap_policy": fsdp_auto_wrap_policy(model)}
        )
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **wrapping)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
    state = {"model": adapter_of(model), "optimizer": optimizer}
    with Checkpointer(root) as checkpoints:
        for step in range((checkpoints.resume(state) or 0) + 1, LAST + 1):
            batch = tokens(10 * step + dist.get_rank())
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            watch(step, loss.item())
            if step % EVERY == 0:
                checkpoints.save(step, state)
    return whole_state(model, optimizer)


def test_an_adapter_resumes_exactly_and_on_another_world_size(course, cli, tmp_path):
    final = course.killed_and_resumed(2, run, "fsdp2")
    course.resized(3, final, run, "fsdp2")
    course.resized(1, final, run, "fsdp1")
    course.resized(2, final, run, "flattened")
    cli("restore", course.root, tmp_path / "out")
    model = PeftModel.from_pretrained(llama(), tmp_path / "out")
    assert all(torch.equal(value, final[name, "weight"]) for name, value in model.named_parameters())


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lora(), "default"),
        (lora(use_dora=True, bias="all", modules_to_save=["norm"]), "mine"),
        (lora(target_modules=["embed_tokens", "v_proj"]), "default"),
        (lora(trainable_token_indices=[3, 5]), "default"),
        (IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]), "default"),
    ],
    ids=["lora", "dora", "embedding", "tokens", "ia3"],
)
def test_the_export_is_what_peft_itself_writes(root, tmp_path, config, name):
    model, fresh = tuned(config, 1, name).eval(), tuned(config, 2, name).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter.requires_grad * torch.rand_like(parameter)
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"model": adapter_of(torch.compile(model))})
        checkpoints.export(tmp_path / "ours")
        checkpoints.resume({"model": adapter_of(fresh)})
    assert_equal(fresh.state_dict(), model.state_dict())
    assert sorted(os.listdir(tmp_path / "ours")) == ["adapter_config.json", "adapter_model.safetensors"]
    model.save_pretrained(tmp_path / "theirs")
    [theirs] = (tmp_path / "theirs").rglob("*.safetensors")
    assert_equal(load_file(tmp_path / "ours/adapter_model.safetensors"), load_file(theirs))
    loaded = PeftModel.from_pretrained(llama(), tmp_path / "ours")
    assert torch.equal(loaded(tokens(0)).logits, model(tokens(0)).logits)


def test_whatever_else_training_changes_is_stored_too(root):
    def network(seed):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
        model = get_peft_model(layers, lora(target_modules=["0"]))
        torch.manual_seed(seed)
        layers[2].bias.requires_grad_().data.uniform_()
        model(torch.rand(4, 3))
        return model

    model, fresh = network(1), network(2)
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"model": adapter_of(model)})
        checkpoints.resume({"model": adapter_of(fresh)})
        assert "base_model.model.2.weight" not in checkpoints.read()["model"]
    assert_equal(fresh.state_dict(), model.state_dict())


def test_what_is_thawed_later_is_stored_from_then_on(root):
    model, fresh = tuned(lora(), 1), tuned(lora(), 2)
    state, norm = {"model": adapter_of(model)}, model.base_model.model.model.norm
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, state)
        for step in (2, 3):
            norm.weight.requires_grad_(step == 2).data += 1
            checkpoints.save(step, state)
        checkpoints.resume({"model": adapter_of(fresh)})
    assert_equal(fresh.state_dict(), model.state_dict())


def test_what_is_no_stored_adapter_is_refused():
    with pytest.raises(s3ckpt.InvalidError, match="takes a PeftModel, not a LlamaForCausalLM"):
        adapter_of(llama())
    with pytest.raises(s3ckpt.UnsupportedError, match="PROMPT_TUNING. Save the whole model"):
        adapter_of(tuned(PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), 0))
