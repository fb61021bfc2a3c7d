"""Compiles the Triton kernels for a GPU that is not here, as the product's own code launches them.

`python -m tests.decoder.compiling gfx942` prints a line of JSON for each launch, and then the names of all
the kernels. It needs a process of its own, since the card is chosen before the kernels are imported.
With `sm90` and TRITON_DISABLE_LINE_INFO=1, the digests show whether a change has touched NVIDIA's binaries.
"""

import hashlib
import json
import pkgutil
import sys
from importlib import import_module
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

# What PyTorch reports of each. Its ROCm build has no shared_memory_per_block_optin.
CARDS = {
    "gfx942": (
        GPUTarget("hip", "gfx942", 64),
        SimpleNamespace(
            major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-", shared_memory_per_block=65536
        ),
    ),
    "sm90": (
        GPUTarget("cuda", 90, 32),
        SimpleNamespace(major=9, minor=0, shared_memory_per_block_optin=232448),
    ),
}


def pretend(target, properties):
    """Launches compile, and run nothing. Tensors are on PyTorch's meta device, which has no memory."""
    torch.version.hip = "7.0" if target.backend == "hip" else None
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    torch.cuda.get_device_properties = lambda _: properties
    torch.cuda.get_device_capability = lambda _: (properties.major, properties.minor)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )
    from antiphon.kernels.triton.tiles import Tile

    options, run = Tile.options, JITFunction.run

    def compile_only(function, *arguments, warmup, **keywords):
        kernel = run(function, *arguments, warmup=True, **keywords)
        launch = {
            "kernel": name_of(function),
            "types": sorted({str(one.dtype) for one in arguments if isinstance(one, torch.Tensor)}),
            "shared": kernel.metadata.shared,
            "threads": kernel.metadata.num_warps * target.warp_size,
            "binary": hashlib.sha256(kernel.kernel).hexdigest(),
        }
        print(json.dumps(launch), flush=True)

    Tile.options = lambda tile, _: options(tile, torch.device("cuda", 0))
    JITFunction.run = compile_only


def name_of(function):
    return f"{function.fn.__module__.rpartition('.')[2]}.{function.fn.__name__}"


def all_kernels():
    """The functions that no other one calls."""
    package = import_module("antiphon.kernels.triton")
    modules = [
        import_module(f"{package.__name__}.{one.name}") for one in pkgutil.iter_modules(package.__path__)
    ]
    functions = {
        one
        for module in modules
        for one in vars(module).values()
        if isinstance(one, JITFunction) and one.fn.__module__ == module.__name__
    }
    called = {name for one in functions for name in one.fn.__code__.co_names}
    return sorted(name_of(one) for one in functions if one.fn.__name__ not in called)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_linear_layers():
    """At the sizes of Qwen3-Omni's thinker, as are the next two. The rows choose each of the tiles."""
    from antiphon.kernels.norm import Norm
    from antiphon.kernels.triton.linear import FusedLinear

    norm = Norm(empty(2048), 1e-6)
    for rows in (1, 16, 32, 64, 96, 128):
        FusedLinear(empty(5120, 2048), empty(5120), norm, gated=True).folding_gains()(empty(rows, 2048))
    for rows, width in ((8, 2048), (16, 2048), (128, 6144), (256, 6144)):
        FusedLinear(empty(width, 512))(empty(rows, 512), empty(rows, width))


def launch_attention():
    from antiphon.kernels.kv_cache import PAGE, Layout
    from antiphon.kernels.norm import Norm
    from antiphon.kernels.triton.attention import FusedAttention
    from antiphon.kernels.triton.packed_attention import FusedPackedAttention

    config = SimpleNamespace(heads=32, kv_heads=4, head_size=128)
    for rows, context in ((2, 16), (1, 16), (1, 4096), (128, 4096), (256, 4096)):
        layout = Layout(empty(rows, 3 + context // PAGE, dtype=torch.int32), decoding=rows in (1, 256))
        attend = FusedAttention(config, layout, empty(context, 2, 128, dtype=torch.float32))
        attend(empty(rows, 40 * 128), Norm(empty(36, 128), 1e-6), empty(8, 65536, 128))
    rotary = empty(512, 2, 128, dtype=torch.float32)
    attend = FusedPackedAttention(config, empty(128, 4, dtype=torch.int32), rotary)
    attend(empty(128, 40 * 128), Norm(empty(36, 128), 1e-6))


def launch_experts():
    from antiphon.kernels.decoder_config import ExpertsConfig
    from antiphon.kernels.norm import Norm
    from antiphon.kernels.triton.experts import FusedExperts

    config, norm = ExpertsConfig(128, 8, 768, 0, True, frozenset()), Norm(empty(2048), 1e-6)
    for fp8, group in ((False, None), (True, None), (False, 128)):
        experts = FusedExperts(empty(128, 2048), norm, config, fp8=fp8, int4_group=group)
        for rows in (1, 8, 256):
            experts(empty(rows, 2048))


def launch_vocoder():
    from antiphon.kernels.triton import convolution, window_attention

    slots, fresh = empty(2, dtype=torch.int64), empty(2, dtype=torch.bool)
    for tile in convolution._TILES:
        convolution._tile_for = lambda *_, tile=tile: tile
        layer = empty(768, 7 * 768), empty(768), empty(3, 6, 768)
        convolution.convolve(empty(2, 32, 768), *layer, slots, fresh, snake=(empty(768), empty(768)))
    rates = empty(64, dtype=torch.float32)
    window_attention.attend_in_window(empty(8, 3072), empty(3, 71, 2048), slots, slots, rates)


def launch_flow():
    from antiphon.kernels.triton import streaming_flow

    slots, cells, gains = empty(2, dtype=torch.int64), empty(2, 654, dtype=torch.int64), empty(512)
    memory, hidden = empty(3, 655, 2, 16, 64), empty(2, 54, 2, 512)
    streaming_flow.attend_to_cells(empty(2, 54, 2, 1536), (gains,) * 4, 1e-5, memory, slots, cells)
    norm, tails = (gains, gains, 1e-5), empty(3, 2, 2, 512)
    streaming_flow.norm_to_windows(hidden, (hidden, gains), norm, tails, slots, slots, mish=True)


def launch_the_rest():
    from antiphon.kernels.triton import addressed_attention, diffusion, sampling, snake

    def floats(*shape):
        return empty(*shape, dtype=torch.float32)

    place = 8, empty(4, dtype=torch.int64), empty(3, 4, dtype=torch.int64)
    addressed_attention.append(empty(4, 3 * 512), *place)
    addressed_attention.attend(empty(4, 512), *place, 2.0)
    sampling.sample(empty(2, 4096), floats(2, 4), 64)
    snake.snake(empty(2, 64, 96), empty(96), empty(96))
    snake.oversampled_snake(floats(2, 96, 64), empty(2, 2, dtype=torch.int64), floats(12), *floats(2, 96))
    diffusion.add_and_norm(floats(48, 1024), empty(48, 1024), *floats(3, 1024), 1e-6, torch.bfloat16)
    diffusion.attend_within_blocks(empty(2, 24, 3, 16, 64), empty(2, 48, 64), empty(48))


if __name__ == "__main__":
    pretend(*CARDS[sys.argv[1]])
    for launch in (
        launch_linear_layers,
        launch_attention,
        launch_experts,
        launch_vocoder,
        launch_flow,
        launch_the_rest,
    ):
        launch()
    print(json.dumps(all_kernels()))
