"""What every rank runs, and what a follower is told."""

from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from antiphon.checkpoints.shards import Shard, ShardWeights
from antiphon.checkpoints.weights import Files
from antiphon.errors import SetupError
from antiphon.kernels.graphs import Graphed
from antiphon.kernels.kv_cache import Layout
from antiphon.kernels.placement import Placement
from antiphon.layers.backends.plain import Block
from antiphon.layers.decoder import Decoder, Layer
from antiphon.layers.parallel.group import Group


@dataclass(frozen=True)
class Assignment:
    """A follower's first message. It answers None when it has loaded, and a string when it has failed."""

    shard: Shard
    placements: Sequence[Placement]  # of every rank
    source: Files | bytes  # or the state of the generator of random weights
    prefix: str
    pool_tokens: int
    context: int
    threads: int


class Step(NamedTuple):
    """A follower's later messages. The tensors of these shapes follow by broadcast."""

    layout: dict[str, NDArray[Any]]
    shapes: list[tuple[int, ...]]


class RankDecoder(Decoder):
    """A shard of the layers and of the KV cache. Every rank ends a step with the same states."""

    def __init__(self, weights: ShardWeights, group: Group, **sizes: int) -> None:
        self._group = group
        super().__init__(weights.shard.config, weights, **sizes)
        if not group.uses_nccl:
            self._step = Graphed(self.forward, self.placement.device, capture=False)

    def follow(self, step: Step) -> None:
        tensors = {name: torch.from_numpy(array) for name, array in step.layout.items()}
        layout = Layout(tensors["index"], tensors.get("places"))
        self._run(layout, *(self._group.broadcast(self.pool.memory.new_empty(one)) for one in step.shapes))

    def _load_layers(self, weights: Any) -> tuple[Sequence[Layer], Block]:
        layers, normalise = super()._load_layers(weights)
        for layer in layers:
            _sum_over_ranks(layer, self._group)
        return layers, normalise


def _sum_over_ranks(layer: Any, group: Group) -> None:
    """The kernels add each update to a residual. They are given zeros, and the true one joins the sum."""
    output, mlp = layer.output, layer.mlp

    def summed_output(inputs: Tensor, state: Tensor) -> Tensor:
        return state + group.sum(output(inputs, torch.zeros_like(state)))

    def summed_mlp(state: Tensor) -> Tensor:
        return state + group.sum(mlp(state, torch.zeros_like(state)))

    layer.output, layer.mlp = summed_output, summed_mlp


@torch.inference_mode()
def serve(leader: Connection, meeting_file: str) -> None:
    """The life of a follower, which ends with an exception."""
    task: Assignment = leader.recv()
    placement = task.placements[task.shard.rank]
    torch.set_num_threads(task.threads)
    if placement.cuda:
        torch.cuda.set_device(placement.device)
    source: Any = task.source
    if isinstance(source, bytes):
        source = torch.Generator(placement.device).set_state(torch.tensor(list(source), dtype=torch.uint8))
    group = Group([one.device for one in task.placements], task.shard.rank)
    weights = ShardWeights(placement, source, task.prefix, shard=task.shard)
    try:
        decoder = RankDecoder(weights, group, pool_tokens=task.pool_tokens, context=task.context)
    except torch.OutOfMemoryError:
        raise SetupError(f"too little memory on {placement.device} to load its shard") from None
    del task, source, weights  # which closes the checkpoint's files
    leader.send(None)
    leader.recv()  # all have loaded
    group.connect(meeting_file)
    while True:
        decoder.follow(leader.recv())
