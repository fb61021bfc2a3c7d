"""Rank 0: the decoder that the thinker's stage sees."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from antiphon.checkpoints.shards import Shard, ShardWeights
from antiphon.checkpoints.weights import Weights
from antiphon.errors import RequestError
from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.kernels.graphs import Graphed
from antiphon.kernels.kv_cache import Layout
from antiphon.kernels.placement import Placement
from antiphon.layers.decoder import States
from antiphon.layers.decoder_memory import within_share
from antiphon.layers.parallel.followers import Followers
from antiphon.layers.parallel.group import Group
from antiphon.layers.parallel.rank import Assignment, RankDecoder, Step


class ParallelDecoder(RankDecoder):
    """A `Decoder` of the `whole` config, with a rank at each placement. Whoever makes it must `close` it.

    Every rank's pool has the same pages, so a step's layout is all that a follower needs: sharing a prefix
    or rewinding a cache sends nothing.
    """

    def __init__(
        self,
        whole: DecoderConfig,
        weights: Weights,
        placements: Sequence[Placement],
        *,
        pool_tokens: int,
        context: int,
        tap: int = 0,
    ) -> None:
        shards = [Shard(whole, rank, len(placements)) for rank in range(len(placements))]
        for shard, placement in zip(shards, placements, strict=True):
            pool_tokens = within_share(pool_tokens, context, shard.config, placement)
        placements = [replace(placement, memory_share=None) for placement in placements]
        source, threads = weights.source, max(1, torch.get_num_threads() // len(shards))
        theirs = bytes(source.get_state().tolist()) if isinstance(source, torch.Generator) else source.copy()
        common = placements, theirs, weights.prefix, pool_tokens, context, threads
        self._group = Group([placement.device for placement in placements], 0)
        self.followers = Followers(len(shards) - 1)
        try:
            self.followers.assign([Assignment(shard, *common) for shard in shards[1:]])
            ours = ShardWeights(placements[0], source, weights.prefix, shard=shards[0])
            super().__init__(ours, self._group, pool_tokens=pool_tokens, context=context, tap=tap)
            self.followers.await_loading()
            self._group.connect(self.followers.meeting_file)
        except BaseException:
            self.followers.close()
            raise

    @property
    def healthy(self) -> bool:
        return self.followers.healthy

    def close(self) -> None:
        """Call it when no step is running."""
        self.followers.abandon()
        self._step = Graphed(self.forward, self.placement.device, capture=False)  # NCCL outlives its graphs
        self._group.close()
        self.followers.close()

    def _run(self, layout: Layout, *inputs: Tensor) -> States:
        if self.healthy:
            arrays = {name: part.numpy() for name, part in vars(layout).items() if isinstance(part, Tensor)}
            try:
                self.followers.send(Step(arrays, [tuple(tensor.shape) for tensor in inputs]))
                return super()._run(layout, *map(self._group.broadcast, inputs))
            except Exception as error:  # even a passing one leaves the ranks out of step
                self.followers.abandon(repr(error))
        raise RequestError("The thinker has lost one of its devices.", "server_error")
