"""A CUDA device for machines that have none. It computes on the CPU, and refuses what CUDA refuses.

Its tensors report `cuda:0`, so the product takes its real CUDA branches. They cannot be read as NumPy arrays or mixed
with the host's. A copy that does not block holds rubbish until it is waited for. Memory is counted and runs out. A
capture records operations, leaves no effect, and fails on any wait for the device; a replay runs no product code.
"""

import gc
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import simulated_kernels
import torch
import transformers.generation.utils  # noqa: F401  It must be imported before torch.cuda is replaced.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# What these return, or its shape, depends on values, so the host waits for them.
WAITING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount}
RUBBISH = 77


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, block):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=CUDA
        )
        tensor.contents, tensor.block = values, block
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise RuntimeError("The simulated device is switched off.")

    def __repr__(self):
        return f"DeviceTensor({tuple(self.shape)})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")


class Block:
    """Device memory, held until the last tensor that views it is gone."""

    def __init__(self, gpu, size):
        self.gpu, self.size = gpu, 0
        self.resize(size)

    def resize(self, size):
        if size > self.size and self.gpu.used + size - self.size > self.gpu.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.gpu.used += size - self.size
        self.gpu.peak = max(self.gpu.peak, self.gpu.used)
        self.size = size

    def __del__(self):
        self.gpu.used -= self.size


class Graph:
    def __init__(self, gpu):
        self.gpu = gpu
        self.operations = []
        self.inputs = []  # Memory that it uses and does not own.
        self.own = set()
        self.overwritten = []
        self.pool = None

    def replay(self):
        if any(block() is None for block in self.inputs):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self.gpu.replays += 1
        with _disable_current_modes():
            for run, outputs in self.operations:
                for output, value in zip(outputs, _tensors(run()), strict=True):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)

    def __del__(self):
        self.gpu.capture_is_broken = self.gpu.capture_is_broken or self.gpu.capturing is not None


class SimulatedGpu(TorchDispatchMode):
    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.used, self.peak = capacity, 0, 0
        self.capturing, self.capture_is_broken, self.waits_are_errors = None, False, False
        self.replays = 0
        self._copies = []  # On their way to the host.
        self._blocks = weakref.WeakValueDictionary()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors, target = _tensors((args, kwargs)), kwargs.get("device")
        on_device = [tensor for tensor in tensors if isinstance(tensor, DeviceTensor)]
        to_device = target.type == "cuda" if target else bool(on_device)
        if not on_device and not to_device:
            return operation(*args, **kwargs)
        if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # Inference mode hands these over whole.
                return operation.decompose(*args, **kwargs)
        host_kwargs = kwargs | {"device": CPU, "pin_memory": None} if target else kwargs
        if operation is aten._to_copy.default and not to_device:
            return self._download(args[0].contents, host_kwargs)
        if operation is aten._to_copy.default:  # The device does its copies in order, so it sees what has arrived.
            args = (next((arrived for copy, arrived in self._copies if copy is args[0]), args[0]),)
        self._check(operation, args, kwargs, tensors)
        written = [
            value
            for parameter, value in zip(operation._schema.arguments, args, strict=False)
            if parameter.alias_info and parameter.alias_info.is_write
        ]
        result = self.launch(operation, args, host_kwargs, written)
        if operation.overloadpacket in (aten.empty, aten.new_empty):
            _spoil(result.contents)
        return result

    def launch(self, function, args, kwargs, written=()):
        """Run `function` on the values of its arguments, of which it changes those `written`."""
        host_args, host_kwargs = tree_map(_contents, (args, kwargs))
        run, graph = partial(function, *host_args, **host_kwargs), self.capturing
        if graph:
            blocks = [tensor.block for tensor in _tensors((args, kwargs)) if isinstance(tensor, DeviceTensor)]
            graph.inputs += [weakref.ref(block) for block in blocks if block.address not in graph.own]
            graph.overwritten += [(tensor.contents, tensor.contents.clone()) for tensor in written]
        result = run()
        if graph and not getattr(function, "is_view", False):
            graph.operations.append((run, _tensors(result)))
        return args[0] if written and result is not None else tree_map(self._wrap, result)

    def _wrap(self, values):
        if not isinstance(values, torch.Tensor):
            return values
        storage = values.untyped_storage()
        block = self._blocks.get(storage._cdata)
        if block is None:
            block = self._blocks[storage._cdata] = Block(self, storage.nbytes())
            block.address, block.storage = storage._cdata, storage
            if self.capturing:
                self.capturing.own.add(block.address)
        with torch.inference_mode(values.is_inference()):
            return DeviceTensor(values, block)

    def _check(self, operation, args, kwargs, tensors):
        kind = operation.overloadpacket
        on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
        is_copy = kind in (aten._to_copy, aten.copy_)
        takes_host = is_copy or (kind in INDEXING and isinstance(args[0], DeviceTensor))
        if not takes_host and any(tensor.ndim for tensor in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got cuda:0 and cpu.")
        is_masked = kind in INDEXING and any(index.dtype == torch.bool for index in _tensors(args[1]))
        if kind in WAITING or is_masked or (takes_host and on_host and not kwargs.get("non_blocking")):
            self.synchronize()
        elif is_copy and on_host and self.capturing:
            raise RuntimeError("A replay would read host memory that has been reused.")

    def _download(self, values, kwargs):
        arrived = aten._to_copy(values, **kwargs)
        if not kwargs.get("non_blocking"):
            self.synchronize()
            return arrived
        copy = _spoil(torch.empty_like(arrived))
        self._copies.append((copy, arrived))
        return copy

    def synchronize(self, copies=None):
        if self.waits_are_errors:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.capturing:
            self.capture_is_broken = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        copies = list(self._copies) if copies is None else copies
        for copy, arrived in copies:
            copy.copy_(arrived)
        self._copies = [pair for pair in self._copies if not any(pair is done for done in copies)]

    def event(self):
        earlier = []
        record, wait = lambda: earlier.extend(self._copies), lambda: self.synchronize(earlier)
        return mock.NonCallableMock(["record", "synchronize"], record=record, synchronize=wait)

    @contextmanager
    def capture(self, graph, pool, stream, capture_error_mode):
        self.synchronize()
        peak, before = self.peak, self.used - pool.size
        pool.resize(0)  # The graphs of one pool reuse each other's working memory.
        self.capturing, self.capture_is_broken, self.peak, graph.pool = graph, False, self.used, pool
        try:
            if gc.isenabled():
                gc.collect()  # It may run at any time.
            yield
        finally:
            self.capturing = None
            with _disable_current_modes():
                for values, earlier in reversed(graph.overwritten):
                    values.copy_(earlier)
            graph.overwritten = []
            pool.needed = max(getattr(pool, "needed", 0), self.peak - before)
            self.peak = max(peak, self.peak)
            if self.capture_is_broken:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        pool.resize(pool.needed)

    def attention(self, attend, *args, **kwargs):
        """One fused kernel, as on a GPU. Choosing among torch's own would ask the driver."""
        if not isinstance(args[0], DeviceTensor):
            return attend(*args, **kwargs)
        self._check(aten.scaled_dot_product_attention.default, args, kwargs, _tensors((args, kwargs)))
        return self.kernel(attend, args, kwargs)

    def kernel(self, function, args, kwargs, written=()):
        with _disable_current_modes():
            return self.launch(function, args, kwargs, written)

    @contextmanager
    def limited(self, free):
        """Within this block another program leaves only `free` bytes."""
        usual, self.capacity = self.capacity, self.used + free
        try:
            yield
        finally:
            self.capacity = usual

    def move(self, model):
        """Put a model's weights on the device, keeping their ties."""
        moved = {}
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    if tensor is not None and tensor not in moved:
                        copy = tensor.detach().to(CUDA)
                        moved[tensor] = torch.nn.Parameter(copy, False) if tensors is module._parameters else copy
                    tensors[name] = moved.get(tensor)
        return model


@contextmanager
def simulated_gpu(capacity=1 << 34):
    """Within this block `cuda` is the simulated device. Nothing is compiled: other tests do that."""
    gpu = SimulatedGpu(capacity)
    cuda = {
        "_lazy_init": lambda: None,
        "device": lambda device: nullcontext(),
        "get_device_name": lambda device=None: "Simulated GPU",
        "get_device_capability": lambda device=None: (9, 0),
        "mem_get_info": lambda device=None: (gpu.capacity - gpu.used, gpu.capacity),
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: gpu.synchronize(),
        "get_sync_debug_mode": lambda: 2 * gpu.waits_are_errors,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "waits_are_errors", mode in ("error", 2)),
        "is_current_stream_capturing": lambda: gpu.capturing is not None,
        "Stream": object,
        "stream": lambda stream: nullcontext(),
        "default_stream": lambda device=None: mock.Mock(),
        "Event": gpu.event,
        "CUDAGraph": partial(Graph, gpu),
        "graph_pool_handle": partial(Block, gpu, 0),
        "graph": gpu.capture,
    }
    functional = torch.nn.functional
    attention = partial(gpu.attention, functional.scaled_dot_product_attention)
    # The two switches with which torch's own fake tensors claim to be on a GPU that is not there.
    torch._C._ensureCUDADeviceGuardSet()
    with ExitStack() as stack:
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.object(torch, "Stream", mock.MagicMock))
        stack.enter_context(mock.patch.object(torch, "compile", lambda function, **_: function))
        stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(mock.patch.object(functional, "scaled_dot_product_attention", attention))
        gpu.kernels = stack.enter_context(simulated_kernels.installed(gpu))
        yield stack.enter_context(gpu)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _contents(value):
    return value.contents if isinstance(value, DeviceTensor) else value


def _spoil(values):
    return values.fill_(torch.nan if values.is_floating_point() else RUBBISH)
