"""ResNet-50 and GPT-2, at their real sizes."""

import warnings

import pytest
import torch
from launching import launch
from s3ckpt.torch import Checkpointer
from torch.distributed.device_mesh import init_device_mesh
from training import assert_same, fsdp1, local_view

WORDS = torch.tensor([[464, 3290, 318, 257, 922]])


def resnet(seed):
    from torchvision.models.resnet import Bottleneck, resnet50

    torch.manual_seed(seed)
    model = fsdp1(resnet50(), units=[Bottleneck])
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def classify(state, rank, steps):
    losses = []
    for step in steps:
        images = torch.randn(2, 3, 33, 33, generator=torch.Generator().manual_seed(10 * step + rank))
        losses.append(torch.nn.functional.cross_entropy(state["model"](images), torch.tensor([step, rank])))
        losses[-1].backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return [loss.item() for loss in losses]


def save_resnet_midway(rank, root):
    state, fresh = resnet(0), resnet(1)
    classify(state, rank, [0])
    before = local_view(state)
    with Checkpointer(root) as checkpoints:
        save = checkpoints.save(1, state)
        assert_same(local_view(state), before)
        losses = classify(state, rank, [1, 2])
        save.wait()
        checkpoints.restore(fresh)
    after = local_view(fresh)
    if rank:
        # Batch-norm statistics drift apart, and every rank gets rank 0's back.
        count = len(list(state["model"].parameters()))
        del before[0][count:], after[0][count:]
    assert_same(after, before)
    assert classify(fresh, rank, [1, 2]) == losses


def test_resnet_50_under_fsdp_saves_midway_and_trains_on(root):
    launch(2, save_resnet_midway, root)


def tune_gpt2(rank, root, folder, exports):
    from torch.distributed.fsdp import fully_shard
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(folder).eval()
    mesh = init_device_mesh("cpu", (2,))
    for unit in (*model.transformer.h, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model(WORDS + rank, labels=WORDS + rank).loss.backward()
    optimizer.step()
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"model": model, "optimizer": optimizer}, files={"notes/run.txt": "one step"})
        checkpoints.export(exports, dtype=torch.bfloat16, max_shard_bytes=100_000_000)
    with torch.no_grad():
        return model(WORDS).logits


def test_gpt2_from_two_ranks_loads_with_from_pretrained(root, gpt2, cli, tmp_path):
    from transformers import AutoModelForCausalLM

    def load(folder):
        model, found = AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True, dtype=torch.float32
        )
        assert not any(found.values())
        return model

    logits = launch(2, tune_gpt2, root, gpt2, tmp_path / "exported")[0]
    cli("restore", root, tmp_path / "restored")
    restored = load(tmp_path / "restored")
    with torch.no_grad():
        torch.testing.assert_close(restored(WORDS).logits, logits, rtol=0, atol=0)
        assert not torch.allclose(AutoModelForCausalLM.from_pretrained(gpt2)(WORDS).logits, logits, atol=0.1)

    assert (tmp_path / "exported/notes/run.txt").read_text() == "one step"
    assert_same(load(tmp_path / "exported").state_dict(), restored.bfloat16().float().state_dict())


def test_an_export_to_s3_holds_the_model_and_its_attached_files(root, minio, bucket, tmp_path):
    from transformers import GenerationConfig, GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    )
    (tmp_path / "vocab.txt").write_text("words")
    state = {"policy": torch.compile(model), "critic": torch.nn.Linear(1, 1)}
    with Checkpointer(root) as checkpoints:
        checkpoints.save(
            "final", state, files=[model.config, GenerationConfig(max_length=7), tmp_path / "vocab.txt"]
        )
        checkpoints.export(f"s3://{bucket}/hub", "final", key="policy")
        with pytest.raises(FileExistsError):
            checkpoints.export(f"s3://{bucket}/hub", "final", key="policy")

    (folder := tmp_path / "hub").mkdir()
    for found in minio.client.list_objects_v2(Bucket=bucket, Prefix="hub/")["Contents"]:
        minio.client.download_file(bucket, found["Key"], str(tmp_path / found["Key"]))
    names = {"config.json", "generation_config.json", "model.safetensors", "vocab.txt"}
    assert {file.name for file in folder.iterdir()} == names
    loaded = GPT2LMHeadModel.from_pretrained(folder)
    assert loaded.generation_config.max_length == 7
    assert_same(loaded.state_dict(), model.state_dict())
