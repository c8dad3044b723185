"""Lets the binding take its CUDA branches on the simulated driver, with a PyTorch that has no CUDA.

To s3ckpt's code, every floating-point CPU tensor with dimensions is on GPU 0, and the driver takes its memory
for managed memory. PyTorch's own code sees no difference. An operation that writes to a tensor stands for a
kernel: it first waits for what the current stream waits for, and for nothing else.

It is harsher than a GPU in one way: memory that is freed under a queued copy is overwritten at once, unless
`record_stream` protects it. It is kinder in that kernels never run beside the host.
"""

import contextlib
import ctypes
import sys
import types
import weakref
from ctypes import byref, c_size_t, c_void_p

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode


def _asked_by_s3ckpt():
    return sys._getframe(2).f_globals.get("__name__", "").startswith("s3ckpt.")


class _Kernels(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, _types, arguments=(), keywords=None):
        if operation._schema.is_mutable:
            self._gpu.synchronize(self._gpu.current)
        return operation(*arguments, **keywords or {})


class SimulatedGpu:
    """Making one changes PyTorch for the rest of the process."""

    def __init__(self, library="libcuda.so.1"):
        self.driver = driver = ctypes.CDLL(str(library))
        context = c_void_p()
        assert driver.cuInit(0) == 0 and driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
        assert driver.cuCtxSetCurrent(context) == 0
        self.current = self.new_stream()
        self.capturing = False
        #: The bytes that PyTorch's allocator could still get.
        self.free_bytes = 1 << 34
        #: By address, the streams that the allocator waits for before it reuses that memory.
        self._adopted = {}
        self._patch()
        _Kernels(self).__enter__()

    def new_stream(self):
        stream = c_void_p()
        assert self.driver.cuStreamCreate(byref(stream), 1) == 0
        return types.SimpleNamespace(cuda_stream=stream.value, query=lambda: False)

    def synchronize(self, stream):
        assert self.driver.cuStreamSynchronize(c_void_p(stream.cuda_stream)) == 0

    @contextlib.contextmanager
    def busy(self):
        """Meanwhile a copy runs only once a kernel has to wait for it, which is as late as a GPU may."""
        self.driver.sim_hold(True)
        try:
            yield
        finally:
            self.driver.sim_hold(False)

    def _holds(self, tensor):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return hasattr(tensor, "_local_tensor") and self._holds(tensor._local_tensor)
        if not (tensor.layout is torch.strided and tensor.is_cpu and tensor.numel()):
            return False
        storage = tensor.untyped_storage()
        if tensor.is_floating_point() and tensor.ndim and storage.resizable():
            self._adopt(storage)
        return storage.data_ptr() in self._adopted

    def _adopt(self, storage):
        address, size = storage.data_ptr(), storage.nbytes()
        if size and address not in self._adopted:
            self._adopted[address] = []
            self.driver.sim_adopt(c_void_p(address), c_size_t(size), 0)
            weakref.finalize(storage, self._free, address, size).atexit = False

    def _free(self, address, size):
        for stream in self._adopted.pop(address):
            self.synchronize(stream)
        ctypes.memset(address, 0xFF, size)
        self.driver.sim_disown(c_void_p(address))

    def _record_stream(self, tensor, stream):
        streams = self._adopted[tensor.untyped_storage().data_ptr()]
        streams += [] if stream in streams else [stream]

    def _patch(self):
        data_ptr, empty, config = torch.Tensor.data_ptr, torch.empty, dist.get_backend_config

        def address(tensor):
            if _asked_by_s3ckpt():
                self._holds(tensor)
            return data_ptr(tensor)

        def allocate(*shape, device=None, **options):
            if device is None or torch.device(device).type != "cuda":
                return empty(*shape, device=device, **options)
            made = empty(*shape, **options)
            if made.nbytes > self.free_bytes:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory")
            self._adopt(made.untyped_storage())
            return made

        def event(**_options):
            streams = []
            return types.SimpleNamespace(
                record=streams.append, synchronize=lambda: [self.synchronize(each) for each in streams]
            )

        torch.Tensor.is_cuda = property(lambda tensor: _asked_by_s3ckpt() and self._holds(tensor))
        torch.Tensor.get_device = lambda tensor: 0 if _asked_by_s3ckpt() and self._holds(tensor) else -1
        torch.Tensor.record_stream = lambda tensor, stream: self._record_stream(tensor, stream)
        torch.Tensor.data_ptr, torch.empty = address, allocate
        torch.cuda.is_initialized = lambda: _asked_by_s3ckpt()
        torch.cuda.current_device = lambda: 0
        torch.cuda.current_stream = lambda _device=None: self.current
        torch.cuda.is_current_stream_capturing = lambda: self.capturing
        torch.cuda.mem_get_info = lambda _device=None: (self.free_bytes, 1 << 34)
        torch.cuda.Event = event
        # gloo carries the memory that stands for the GPU's.
        dist.get_backend_config = lambda group=None: "cuda:nccl" if _asked_by_s3ckpt() else config(group)
