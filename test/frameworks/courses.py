"""The course that every adapter is put through: unbroken, killed in mid-save and resumed, then resized.

A run is a function `(root, watch, *arguments)`. It resumes if it can, trains up to step LAST, saves every
EVERY steps, calls `watch(step, loss)` at each step, and returns its whole state as a flat dict.
"""

import os
import signal
import tempfile
import time

import s3ckpt
import torch
import torch.distributed as dist
from launching import launch
from torch.distributed.tensor import DTensor

EVERY, DOOMED, LAST = 2, 4, 6
VOCABULARY = 61


def steps_in(root, **options):
    with s3ckpt.Root(root, **options) as opened:
        return [item.step for item in opened.list() if item.state == "committed"]


def _as_node(rank, world, folder, function, *arguments):
    """Each rank has a folder of its own, as nodes without a shared disk do."""
    os.chdir(tempfile.mkdtemp(dir=folder))
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    return function(*arguments)


def _watched(run, root, stalled, *arguments):
    losses = {}

    def watch(step, loss):
        losses[step] = float(loss)
        # It gets here only if the doomed save, which never ends, runs in the background.
        if stalled and step > DOOMED:
            while not stalled.exists():
                time.sleep(0.02)
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    return losses, run(root, watch, *arguments)


class Course:
    def __init__(self, root, server, folder):
        self.root, self._server, self._folder, self.series = root, server, folder, {}

    def on(self, world, function, *arguments):
        """Returns each rank's result."""
        return launch(world, _as_node, world, self._folder, function, *arguments)

    def run(self, world, run, *arguments, root=None):
        """Returns each rank's losses by step, and its state."""
        return self.on(world, _watched, run, root or self.root, None, *arguments)

    def kill(self, world, run, *arguments):
        """The last rank's data of the doomed step never reaches the store."""
        from fault_proxy import FaultProxy, stall

        stalled = self._folder / "stalled"

        def stall_and_tell(request):
            while EVERY not in steps_in(self.root, **self.series):
                time.sleep(0.05)
            stalled.touch()
            stall(request)

        with FaultProxy(self._server.endpoint) as proxy:
            doomed = f"/({DOOMED}steps|step-{DOOMED})/.*/data/{world - 1:05}"
            proxy.on("PutObject UploadPart", stall_and_tell, key=doomed, times=None)
            try:
                self.on(world, _through, proxy.endpoint, run, self.root, stalled, *arguments)
            except AssertionError as end:
                if not (str(end).startswith("exit codes") and "-9" in str(end) and stalled.exists()):
                    raise
            else:
                raise AssertionError("the run was not killed")
        assert steps_in(self.root, **self.series) == [EVERY]

    def killed_and_resumed(self, world, run, *arguments):
        """Returns the final state, which is that of an unbroken run, as all the losses are."""
        unbroken = self.run(world, run, *arguments, root=f"{self.root}-unbroken")
        self.kill(world, run, *arguments)
        resumed = self.run(world, run, *arguments)
        for (expected, final), (losses, reached) in zip(unbroken, resumed, strict=True):
            assert len(set(expected.values())) == LAST
            assert losses == {step: expected[step] for step in range(EVERY + 1, LAST + 1)}
            assert_equal(reached, final)
        assert steps_in(self.root, **self.series)[-1] == LAST
        return unbroken[0][1]

    def resized(self, world, expected, run, *arguments):
        """A run that resumes at the last step has nothing left to do, and so shows what it restored."""
        for losses, state in self.run(world, run, *arguments):
            assert not losses
            assert_equal(state, expected)


def _through(endpoint, *arguments):
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    return _watched(*arguments)


def assert_equal(actual, expected):
    assert expected and actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert actual[name].dtype == value.dtype and torch.equal(actual[name], value), name
        else:
            assert actual[name] == value, name


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def whole_state(model, optimizer=None):
    """Weights and Adam's moments by name, as the framework itself gathers them."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    state = {}
    if not isinstance(model, deepspeed.DeepSpeedEngine):
        weights, packed = get_state_dict(
            model, optimizer or [], options=StateDictOptions(full_state_dict=True)
        )
        weights, moments = _gathered(weights), _gathered(packed.get("state", {}))
        state = {(name, "weight"): weights[name] for name in weights if name != "lm_head.weight"}
        return state | {
            (n, key): each[key] for n, each in moments.items() for key in ("exp_avg", "exp_avg_sq")
        }
    for name, parameter in model.module.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            state[name, "weight"] = whole(parameter)
        if parameter.requires_grad:
            state[name, "master"] = whole(safe_get_full_fp32_param(parameter))
            assert torch.equal(state[name, "master"].to(parameter.dtype), state[name, "weight"]), name
            for key in ("exp_avg", "exp_avg_sq"):
                state[name, key] = whole(safe_get_full_optimizer_state(parameter, key))
    return state


def _gathered(tree):
    return {key: _gathered(item) if isinstance(item, dict) else whole(item) for key, item in tree.items()}


def without_masters(state):
    return {key: value for key, value in state.items() if key[1] != "master"}


def llama(seed=0, dropout=0.0):
    """Its sizes divide by no world size, and its embedding is tied."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 20, "intermediate_size": 23, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, attention_dropout=dropout, **sizes)
    config.use_cache = False
    return LlamaForCausalLM(config)


def tokens(seed, count=2):
    return torch.randint(VOCABULARY, (count, 8), generator=torch.Generator().manual_seed(seed))


def fully_sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*(each for each in model.modules() if type(each).__name__ == "LlamaDecoderLayer"), model):
        fully_shard(unit, mesh=mesh)
    return model


def zero_config(stage, precision=None, **zero):
    small = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    if stage == 3:
        small |= {"sub_group_size": 1000, "stage3_param_persistence_threshold": 100}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage, **small, **zero}}
    if precision:
        config[precision] = {"enabled": True}
    return config


def writers_of(root, *names, **options):
    with s3ckpt.Root(root, **options) as opened, opened.open() as checkpoint:
        return {rank for name in names for rank, _, _ in checkpoint.boxes(name)}


def use_fsdp_on_cpu():
    """Accelerate chooses FSDP only among accelerators. Its code for FSDP2 then runs on any device."""
    from accelerate.state import AcceleratorState
    from accelerate.utils import DistributedType

    construct = AcceleratorState.__init__

    def construct_with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
        construct(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = construct_with_fsdp


def use_deepspeed_on_cpu():
    """Without an accelerator, Accelerate would take each of DeepSpeed's processes for the only one."""
    from accelerate.state import PartialState
    from accelerate.utils import DistributedType

    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
