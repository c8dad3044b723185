"""Hugging Face's Trainer and TRL, with no shared disk."""

import json
import os
from pathlib import Path

import pytest
import s3ckpt
import torch
from courses import (
    EVERY,
    LAST,
    VOCABULARY,
    assert_equal,
    llama,
    steps_in,
    tokens,
    use_deepspeed_on_cpu,
    use_fsdp_on_cpu,
    whole_state,
    writers_of,
    zero_config,
)
from peft import LoraConfig, PeftModel, get_peft_model
from s3ckpt.transformers import TrainerCheckpoints
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

DATA = [{"input_ids": row, "labels": row} for row in tokens(0, 16)]


def settings(kind="ddp", **changes):
    """An epoch of two ranks has four steps, so the run resumes in the middle of the first."""
    common = {
        "output_dir": "out",
        "max_steps": LAST,
        "save_steps": EVERY,
        "logging_steps": 1,
        "learning_rate": 0.01,
    }
    common |= {
        "per_device_train_batch_size": 2,
        "report_to": [],
        "disable_tqdm": True,
        "optim": "adamw_torch",
    }
    common |= {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "ddp_find_unused_parameters": True,
    }
    if kind.startswith("zero"):
        use_deepspeed_on_cpu()
        common |= {"deepspeed": zero_config(int(kind[-1])) | {"gradient_clipping": "auto"}, "use_cpu": False}
    elif kind == "fsdp2":
        use_fsdp_on_cpu()
        common |= {"fsdp": True, "fsdp_config": {"version": 2}}
    return common | changes


class Watching(TrainerCallback):
    def __init__(self, watch):
        self.watch = watch

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.watch(state.global_step, logs["loss"])


def train(trainer, root, watch, **options):
    assert trainer.args.world_size == torch.distributed.get_world_size()
    trainer.add_callback(Watching(watch))
    checkpoints = TrainerCheckpoints(trainer, root, **options)
    folder = checkpoints.fetch()
    if folder and folder.endswith(f"-{LAST}"):
        trainer._run_epoch = lambda **_: None  # On another world size, it would take one step more.
    trainer.train(resume_from_checkpoint=folder)
    assert not [path for path in Path().rglob("*") if path.is_file() and path.name != "README.md"]
    engine = trainer.model_wrapped
    progress = (
        trainer.state.global_step,
        trainer.lr_scheduler.get_last_lr(),
        trainer.state.log_history[0]["loss"],
    )
    return whole_state(engine, trainer.optimizer.optimizer) | {("trainer", "progress"): progress}


def run(root, watch, kind):
    arguments = TrainingArguments(**settings(kind))
    model = llama(seed=len(steps_in(root)), dropout=0.1)
    state = train(Trainer(model, arguments, train_dataset=DATA), root, watch)
    return {key: value for key, value in state.items() if key[1] != "master"}


@pytest.mark.parametrize(
    ("kind", "world", "other"), [("ddp", 1, "ddp"), ("fsdp2", 3, "zero2"), ("zero3", 3, "fsdp2")]
)
def test_the_trainer_resumes_exactly_and_on_another_world_size(course, kind, world, other):
    final = course.killed_and_resumed(2, run, kind)
    if kind != "ddp":
        assert writers_of(course.root, "model/model.embed_tokens.weight") == {0, 1}
    course.resized(world, final, run, other)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2", bos_token="w1")


def lora(model):
    return get_peft_model(model, LoraConfig(r=3, target_modules=["q_proj", "up_proj"], lora_dropout=0.1))


def run_trl(root, watch, kind, adapter):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    data = Dataset.from_dict({"input_ids": tokens(0, 16).tolist()})
    arguments = SFTConfig(**settings(kind), loss_type="nll")
    model = lora(llama()) if adapter else llama(seed=len(steps_in(root)))
    trainer = SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer())
    state = train(trainer, root, watch)
    assert isinstance(trainer, SFTTrainer)
    return state


def test_trl_under_fsdp2_resumes_and_exports_a_model_with_its_tokenizer(course, cli, tmp_path):
    final = course.killed_and_resumed(2, run_trl, "fsdp2", False)
    course.resized(3, final, run_trl, "fsdp2", False)
    cli("restore", course.root, tmp_path / "out", "--select", "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert all(torch.equal(value, final[name, "weight"]) for name, value in model.named_parameters())
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("w7 w9")["input_ids"] == [7, 9]


def test_trl_with_lora_under_zero_3_stores_the_adapter_alone(course, cli, tmp_path):
    final = course.killed_and_resumed(2, run_trl, "zero3", True)
    cli("restore", course.root, tmp_path / "out", "--select", "model")
    assert "model.safetensors" not in os.listdir(tmp_path / "out")
    model = PeftModel.from_pretrained(llama(), tmp_path / "out")
    for name, value in model.named_parameters():
        assert torch.equal(value.to(final[name, "weight"].dtype), final[name, "weight"]), name


class Noting(Trainer):
    """It adds a file of its own to a checkpoint, as TRL's GRPO does."""

    note = None

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        step = self.state.global_step
        Path(self._get_output_dir(trial), f"checkpoint-{step}", "note.json").write_text(json.dumps(step))

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.note = json.loads(Path(checkpoint, "note.json").read_text())


def best_and_rollback(root):
    def new_trainer(steps):
        scores = {2: 0.5, 4: 0.9}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
        arguments = TrainingArguments(
            **settings(max_steps=steps, eval_strategy="steps", eval_steps=EVERY, **best)
        )
        trainer = Noting(llama(), arguments, train_dataset=DATA, eval_dataset=DATA[:2])
        trainer.compute_metrics = lambda _: {"score": scores.get(trainer.state.global_step, 0.1)}
        return trainer, TrainerCheckpoints(trainer, root)

    for steps, note in ((6, None), (10, 6)):
        trainer, checkpoints = new_trainer(steps)
        trainer.train(resume_from_checkpoint=checkpoints.fetch())
        assert (steps_in(root), trainer.note) == ([4, steps], note)
        assert trainer.state.best_model_checkpoint == f"{root}/4steps"
        assert_equal(trainer.model.state_dict(), checkpoints.checkpointer.read(4, "model")["model"])
    trainer.save_model("final")
    assert_equal(AutoModelForCausalLM.from_pretrained("final").state_dict(), trainer.model.state_dict())

    trainer, checkpoints = new_trainer(4)
    with pytest.raises(s3ckpt.Error):
        trainer.train()
    trainer, checkpoints = new_trainer(6)
    trainer.train(resume_from_checkpoint=checkpoints.fetch(4, rewind=True))
    assert new_trainer(6)[1].fetch().endswith("checkpoint-6")


def test_the_best_model_is_kept_and_loaded_and_a_subclass_keeps_its_files(course):
    course.on(1, best_and_rollback, course.root)


def scoring(best_step, **changes):
    changes |= {"eval_strategy": "steps", "eval_steps": EVERY, "metric_for_best_model": "score"}
    trainer = Trainer(
        llama(), TrainingArguments(**settings(**changes)), train_dataset=DATA, eval_dataset=DATA[:2]
    )
    trainer.compute_metrics = lambda _: {"score": trainer.state.global_step == best_step}
    return trainer


def best_elsewhere(root):
    trainer = scoring(2, save_total_limit=1)
    trainer.data_collator = DataCollatorWithPadding(tokenizer())
    checkpoints = TrainerCheckpoints(trainer, root)
    trainer.train()
    assert (steps_in(root), trainer.state.best_model_checkpoint) == ([2, LAST], f"{root}/2steps")
    checkpoints.checkpointer.export("exported")
    assert "tokenizer.json" in os.listdir("exported")

    scoring(2, max_steps=2).train()
    best = AutoModelForCausalLM.from_pretrained("out/checkpoint-2").state_dict()
    for steps in (4, 6):
        trainer = scoring(2, max_steps=steps, load_best_model_at_end=True)
        checkpoints = TrainerCheckpoints(trainer, f"{root}-moved")
        trainer.train(resume_from_checkpoint=checkpoints.fetch() or "out/checkpoint-2")
        assert_equal(trainer.model.state_dict(), best)


def test_the_best_model_is_kept_without_loading_it_and_loaded_from_before_a_move(course):
    course.on(1, best_elsewhere, course.root)


def moved_over(root):
    def new_trainer(**changes):
        return Trainer(llama(), TrainingArguments(**settings(**changes)), train_dataset=DATA)

    unbroken, trainer = new_trainer(), new_trainer(save_strategy="epoch")
    unbroken.train()
    TrainerCheckpoints(trainer, root)
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    assert_equal(trainer.model.state_dict(), unbroken.model.state_dict())
    assert steps_in(root) == [LAST]
    with pytest.raises(s3ckpt.InvalidError, match="nothing would be stored"):
        TrainerCheckpoints(new_trainer(save_strategy="no"), root)
    with pytest.raises(s3ckpt.InvalidError, match="already has"):
        TrainerCheckpoints(trainer, root)
    TrainerCheckpoints(trainer := new_trainer(), root)
    with pytest.raises(s3ckpt.UnsupportedError, match="outside the Trainer's own loop"):
        trainer._save_checkpoint(trainer.model, None)


def test_a_run_moves_over_from_the_trainers_own_folder(course):
    course.on(1, moved_over, course.root)
