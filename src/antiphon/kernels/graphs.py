"""CUDA graphs as a wrapper around an ordinary function of tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

R = TypeVar("R")

SIZE_STEP = 64
_LOW_MEMORY = 1 << 30
_LARGE_COPY = 1 << 16  # bytes. From ordinary memory, a larger copy waits for the work before it


def bucket(size: int, sizes: Sequence[int]) -> int:
    """The first of a few captured sizes that fits, or the size itself beyond them."""
    return next((candidate for candidate in sizes if candidate >= size), size)


def extended(sizes: Sequence[int], most: int) -> tuple[int, ...]:
    """The captured sizes, and further ones at even steps until `most` fits."""
    return (*sizes, *range(sizes[-1] + SIZE_STEP, most + SIZE_STEP, SIZE_STEP))


def pad_rows(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


def _staged(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or tensor.nbytes <= _LARGE_COPY or not tensor.is_contiguous():
        return tensor
    pinned = torch.empty_like(tensor, pin_memory=True)
    pinned.view(torch.uint8).numpy()[...] = tensor.view(torch.uint8).numpy()  # PyTorch would wake its threads
    return pinned


def to_host(tensor: Tensor) -> Tensor:
    """Waits first, since a copy that waits inside the driver can hold up other threads' launches."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor.cpu()


@dataclass(frozen=True)
class _Capture(Generic[R]):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: R


class Graphed(Generic[R]):
    """Captures once for each set of input shapes, then replays. Elsewhere it is the plain call.

    Inputs may be on the host. The result's tensors are reused by the next call, so copy what must last.
    The first call with new shapes runs the function twice: if it updates state, make that call during
    warm-up, aimed at a scratch slot.
    """

    def __init__(self, function: Callable[..., R], device: torch.device, *, capture: bool = True) -> None:
        self.captures = capture and device.type == "cuda"
        self._function = function
        self._device = device
        self._captured: dict[tuple[torch.Size, ...], _Capture[R]] = {}
        self._memory = torch.cuda.graph_pool_handle() if self.captures else None
        self._stream = torch.cuda.Stream(device) if self.captures else None  # memory is reused per stream

    def __call__(self, *inputs: Tensor) -> R:
        if not self.captures:
            return self._function(*(tensor.to(self._device) for tensor in inputs))
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._captured:
            self._captured[shapes] = self._capture(inputs)
        capture = self._captured[shapes]
        for buffer, tensor in zip(capture.inputs, inputs, strict=True):
            buffer.copy_(_staged(tensor), non_blocking=True)
        capture.graph.replay()
        return capture.result

    def padded(self, sizes: Sequence[int], *inputs: Tensor) -> R:
        """Call it with rows of zeros added to each input, up to one of the captured `sizes`."""
        rows = self.size_for(len(inputs[0]), sizes)
        return self(*(pad_rows(tensor, rows) for tensor in inputs))

    def size_for(self, count: int, sizes: Sequence[int]) -> int:
        """What to pad `count` to: one of the captured `sizes`, or itself where nothing is captured."""
        return bucket(count, sizes) if self.captures else count

    def _capture(self, inputs: Sequence[Tensor]) -> _Capture[R]:
        buffers = [tensor.to(self._device, copy=True) for tensor in inputs]
        graph = torch.cuda.CUDAGraph()
        self._function(*buffers)  # compiles kernels and picks algorithms, which a capture cannot do
        torch.cuda.synchronize(self._device)
        if torch.cuda.mem_get_info(self._device)[0] < _LOW_MEMORY:
            torch.cuda.empty_cache()  # which the allocator cannot do for itself during a capture
        with torch.cuda.stream(self._stream):  # not torch.cuda.graph, which empties the allocator's cache
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                result = self._function(*buffers)
            finally:
                graph.capture_end()
        return _Capture(graph, buffers, result)
