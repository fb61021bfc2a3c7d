"""Each kernel against its plain twin in float32: in bfloat16 on a GPU, else in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from antiphon.checkpoints.weights import Weights
from antiphon.engine.prompt import Sampling
from antiphon.kernels.decoder_config import DecoderConfig, ExpertsConfig
from antiphon.kernels.kv_cache import PAGE, Cache, Grid, Layout, Pool, grid_places
from antiphon.kernels.norm import Norm
from antiphon.kernels.placement import CPU, Placement
from antiphon.kernels.rotary import rotary_table
from antiphon.kernels.sampling import CANDIDATES, controls, sample
from antiphon.layers.backends.plain import Backend
from antiphon.layers.causal import Snake
from antiphon.models.qwen2_5_omni import bigvgan, flow

triton = pytest.importorskip("triton")

from antiphon.kernels.triton import diffusion, linear, sampling, snake  # noqa: E402
from antiphon.layers.backends.triton import TritonBackend  # noqa: E402

GPU = Placement(torch.device("cuda", 0), torch.bfloat16)
PLAIN, FUSED = Backend(), TritonBackend()


@pytest.fixture(
    params=[pytest.param("interpreter", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def place(request, monkeypatch):
    if request.param == "gpu":
        return GPU
    interpret(monkeypatch)
    return CPU


def interpret(monkeypatch):
    if not triton.knobs.runtime.interpret:
        pytest.skip("needs TRITON_INTERPRET=1")
    from triton.runtime import interpreter

    # It takes loop bounds by int(array), which NumPy 2.4 refuses.
    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)


def noise(*shape, seed=0):
    """Exact in bfloat16, so that both sides start from the same numbers."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def moved(tensor, place):
    return tensor.to(place.device, place.dtype, copy=True)


class NamedNoise(Weights):
    """The same tensors on any device, in whatever order they are read."""

    def tensor(self, name, *shape, fill=None):
        values = noise(*shape, seed=int.from_bytes((self.prefix + name).encode()) % 1_000_003)
        return moved(values / 8 if fill is None else values, self.placement)


def errors(actual, expected):
    """Relative, for each row."""
    return (actual.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_close(actual, expected):
    assert errors(actual, expected).max() < (1e-5 if actual.dtype == torch.float32 else 0.015)


def run_both(place, build, *inputs):
    """What `build(backend, weights, norm)` makes of the inputs: fused, then plain."""
    for backend, where in ((FUSED, place), (PLAIN, CPU)):
        weights = NamedNoise(where, torch.Generator())
        block = build(backend, weights, Norm(weights.tensor("norm", inputs[0].shape[1], fill=1.0), 0.1))
        block(*(moved(tensor.flip(1), where) for tensor in inputs))  # must leave nothing behind
        yield block(*(moved(tensor, where) for tensor in inputs))


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("bias", [False, True])
def test_dense_layers(place, rows, bias):
    def projection(backend, weights, norm):
        return backend.after_norm(weights.linear("qkv", 272, 48, bias=bias), norm)

    def mlp(backend, weights, norm):
        return backend.mlp(weights, norm, 272, 48, bias=bias)

    assert_close(*run_both(place, projection, noise(rows, 272)))
    assert_close(*run_both(place, mlp, noise(rows, 272)))


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("by_library", [False, True])
def test_dense_layers_as_if_they_were_large(place, monkeypatch, rows, by_library):
    """With the norm inside the product, or with the product by cuBLAS."""
    monkeypatch.setattr(linear, "_ENOUGH_PROGRAMS", 1)
    monkeypatch.setattr(linear, "_ONE_WAVE", 2)
    if by_library:
        monkeypatch.setattr(linear, "_LIBRARY_ROWS", 1)
        monkeypatch.setattr(linear, "_LIBRARY_PRODUCTS", 1)
    test_dense_layers(place, rows, True)


def test_norm(place):
    assert_close(
        *run_both(place, lambda backend, _, norm: lambda x: backend.normalise(x, norm), noise(3, 960))
    )


@pytest.mark.parametrize("rows", [1, 2, 40, 130])
@pytest.mark.parametrize(("shared_width", "normalise"), [(0, True), (48, False)])
def test_experts(place, rows, shared_width, normalise):
    config = ExpertsConfig(11, 3, 32, shared_width, normalise, frozenset())
    state = noise(rows, 80, seed=1)
    assert_close(
        *run_both(place, lambda backend, weights, norm: backend.experts(weights, norm, 80, config), state)
    )


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("group", [None, 64])
def test_experts_add_to_another_residual_for_tensor_parallel_ranks(place, rows, group):
    config = ExpertsConfig(3, 2, 64, 0, True, frozenset())

    def experts(backend, weights, norm):
        return backend.experts(weights.on(replace(weights.placement, int4_group=group)), norm, 64, config)

    assert_close(*run_both(place, experts, noise(rows, 64, seed=1), noise(rows, 64, seed=2)))


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize(("group", "inner", "shared_width"), [(32, 96, 128), (128, 128, 0)])
def test_int4_experts(place, rows, group, inner, shared_width):
    config = ExpertsConfig(5, 2, inner, shared_width, True, frozenset())

    def experts(backend, weights, norm):
        return backend.experts(weights.on(replace(weights.placement, int4_group=group)), norm, 128, config)

    assert_close(*run_both(place, experts, noise(rows, 128, seed=1)))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40])
def test_fp8_experts_stay_within_six_percent(rows):
    config = ExpertsConfig(11, 3, 384, 768, True, frozenset())

    def update(backend, weights, norm):
        experts = backend.experts(weights, norm, 256, config)
        return lambda state: experts(state) - state

    error = errors(*run_both(replace(GPU, fp8=True), update, noise(rows, 256, seed=1)))
    assert 0.02 < error.median() < 0.06


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "context"), [(6, 2, 64, 512), (8, 1, 128, 4096), (2, 2, 32, 32)]
)
@pytest.mark.parametrize("prefill", [9, 21])
def test_attention_over_mixed_and_padded_rows(place, heads, kv_heads, size, context, prefill):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    rest = {"vocab_size": 1, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = DecoderConfig.from_json(shape | rest, "qwen3")
    pool, rotary = Pool(config, CPU, context + 256, context), rotary_table(config.rope, size, context + 32)
    memory, caches = noise(*pool.memory.shape[1:]), [Cache(pool) for _ in range(4)]
    for _ in range(5):  # in turns, so that pages interleave
        Layout.append(pool, [(caches[0], context // 5 - 1), (caches[1], min(25, context // 16))])
    caches[2].adopt(caches[0], PAGE)
    if prefill > PAGE:  # so that rotary rows are not positions
        caches[1].grids = [Grid(caches[1].length + 1, grid_places(3, 4))]
    rows = prefill + 6  # two are padding
    index = Layout.append(pool, list(zip(caches, (1, prefill, 2, 1), strict=True)), rows).index
    qkv, weight = noise(rows, (heads + 2 * kv_heads) * size, seed=1), noise(heads + kv_heads, size, seed=2)

    def attend(backend, where):
        written, layout = moved(memory, where), Layout(index.to(where.device))
        norm = Norm(moved(weight, where), 0.1) if size != 64 else None
        attended = backend.attention(config, layout, rotary.to(where.device))(
            moved(qkv, where), norm, written
        )
        assert attended.isfinite().all()
        return attended[:-2], written[:, :-PAGE]

    for actual, expected in zip(attend(FUSED, place), attend(PLAIN, CPU), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 2, 128), (3, 1, 64)])
def test_attention_for_a_code_predictors_rows(place, heads, kv_heads, size):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    rest = {"vocab_size": 1, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = DecoderConfig.from_json(shape | rest, "qwen3")
    pool, rotary = Pool(config, CPU, 4 * PAGE, PAGE), rotary_table(config.rope, size, PAGE)
    memory, caches = noise(*pool.memory.shape[1:]), [Cache(pool) for _ in range(3)]
    Layout.append(pool, list(zip(caches, (PAGE - 1, 0, 6), strict=True)))
    index = Layout.append(pool, [(cache, 1) for cache in caches]).index
    qkv, weight = noise(3, (heads + 2 * kv_heads) * size, seed=1), noise(heads + kv_heads, size, seed=2)

    def attend(backend, where):
        written, layout = moved(memory, where), Layout(index.to(where.device), decoding=True)
        norm = Norm(moved(weight, where), 0.1) if size != 64 else None
        attention = backend.attention(config, layout, rotary.to(where.device))
        return attention(moved(qkv, where), norm, written), written

    for actual, expected in zip(attend(FUSED, place), attend(PLAIN, CPU), strict=True):
        assert_close(actual, expected)


def test_a_dense_layer_in_the_largest_step(place):
    """Wide enough for the tallest tile, whose last rows are spare."""
    assert_close(
        *run_both(
            place,
            lambda backend, weights, _: backend.with_residual(weights.linear("o_proj", 64, 1728)),
            noise(320, 64),
            noise(320, 1728, seed=1),
        )
    )


@pytest.mark.parametrize(
    ("context", "counts"),
    [(512, [1] * 250 + [66]), (16, [2] * 256), (1024, [1] * 512)],
    ids=["talker", "predictor", "decoding"],
)
def test_attention_for_the_largest_batch(place, context, counts):
    if sum(counts) > 320 and not place.cuda:
        pytest.skip("too slow to interpret")
    shape = {"num_attention_heads": 1, "head_dim": 16, "num_hidden_layers": 1}
    config = DecoderConfig.from_json(
        shape | {"vocab_size": 1, "hidden_size": 16, "intermediate_size": 16}, "qwen3"
    )
    pool, rotary = Pool(config, CPU, 30_000, context), rotary_table(config.rope, 16, context)
    memory, caches = noise(*pool.memory.shape[1:]), [Cache(pool) for _ in counts]
    Layout.append(pool, [(cache, n % (context // 16)) for n, cache in enumerate(caches)])
    index = Layout.append(pool, list(zip(caches, counts, strict=True))).index

    def attend(backend, where):
        layout = Layout(index.to(where.device), decoding=max(counts) == 1)
        attention = backend.attention(config, layout, rotary.to(where.device))
        return attention(moved(noise(len(index), 48, seed=1), where), None, moved(memory, where))

    assert_close(attend(FUSED, place), attend(PLAIN, CPU))


@pytest.mark.parametrize("vocabulary", [5, 600, 152_064])
def test_sampling(place, vocabulary):
    if vocabulary > 600 and not place.cuda:
        pytest.skip("too slow to interpret")
    settings = [Sampling(temperature=0), Sampling(), Sampling(temperature=2, top_k=9), Sampling(top_p=0.6)]
    rows = torch.tensor(
        [controls(one, draw) for one, draw in zip(settings, (0.9, 0.99, 0.7, 0.8), strict=True)]
    )
    logits = torch.randn(4, vocabulary, generator=torch.Generator().manual_seed(0)) - 3
    logits[:, 1] = -torch.inf
    tokens = sampling.sample(logits.to(place.device), rows.to(place.device), CANDIDATES)
    assert tokens.tolist() == sample(logits, rows).tolist()


def test_snake(place):
    twin, signal = Snake(Weights(CPU, torch.Generator()), 24), noise(3, 50, 24)
    given = (tensor.to(place.device, place.dtype) for tensor in (signal, twin.frequency, twin.gain))
    torch.testing.assert_close(snake.snake(*given).float().cpu(), twin(signal, None), atol=0.03, rtol=0.01)


def test_oversampled_snake(place):
    twin, signal = bigvgan._Activation(NamedNoise(CPU, torch.Generator()), 3), noise(3, 3, 300)
    bounds = torch.tensor([[0, 300], [24, 281], [7, 8]])
    given = (
        tensor.to(place.device) for tensor in (signal, bounds, twin._down[0, 0], twin._frequency, twin._gain)
    )
    torch.testing.assert_close(
        snake.oversampled_snake(*given).cpu(), twin(signal, bigvgan._Span(bounds, 300))
    )


@pytest.mark.parametrize("updated", [False, True])
def test_add_and_norm(place, updated):
    start, update = noise(2, 5, 40) + 3, noise(2, 5, 40, seed=1)
    gate, scale, shift = noise(3, 40, seed=2)
    twin, hidden = flow._Hidden(start.clone()), start.to(place.device, copy=True)
    if updated:
        twin.add(update, gate)
    added = (moved(update, place), gate.to(place.device)) if updated else (None, None)
    norm = scale.to(place.device), shift.to(place.device), 1e-6, place.dtype
    assert_close(diffusion.add_and_norm(hidden, *added, *norm), twin.normed(scale, shift, torch.float32))
    assert_close(hidden, twin._sum)


@pytest.mark.parametrize(("frames", "size"), [(24, 64), (4, 16)])
def test_attention_within_blocks(place, frames, size):
    shape = {"hidden_size": 8, "num_attention_heads": 3, "head_dim": size, "ff_mult": 1, "block_size": frames}
    shape |= {"look_backward_layers": [], "look_ahead_layers": []}
    twin, qkv = flow._Layer(NamedNoise(CPU, None), shape, 0, noise(1, 8)), noise(2, 3 * frames, 9 * size)
    twin._qkv = torch.clone
    angles = noise(2, 3, frames, 1, size // 2, 1) * torch.tensor([-1, 1])
    turns, bias = torch.stack([angles.cos(), angles.sin()]), torch.zeros(6, 1, 1, frames)
    bias[2, ..., 3:] = -1e4
    given = (moved(tensor, place) for tensor in (qkv.view(6, frames, 3, 3, size), turns, bias))
    assert_close(diffusion.attend_within_blocks(*given), twin._attend(qkv, turns, bias, None))
