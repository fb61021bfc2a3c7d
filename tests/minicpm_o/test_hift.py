"""HiFT in a padded batch. The reference tests compare a row of it with the makers' code."""

import torch
from torch.nn.utils.rnn import pad_sequence

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.placement import CPU
from antiphon.models.minicpm_o.token2wav.hift import FRAME, HiFT
from tests.support.families import relative_error


@torch.inference_mode()
def test_a_padded_row_sounds_as_it_does_alone():
    random = torch.Generator().manual_seed(0)
    hift = HiFT(Weights(CPU, random), 8, 16)
    mels = [300 * torch.randn(count, 8, generator=random) for count in (3, 9, 5)]  # loud, so as to be voiced
    frames, led = torch.tensor([3, 9, 5]), torch.tensor([True, False, False])
    leads = torch.randn(3, FRAME, generator=random)
    batch = hift(pad_sequence(mels, batch_first=True), frames, leads, led)
    for row, own in enumerate(mels):
        alone = hift(own[None], frames[row, None], leads[row, None], led[row, None])
        for together, expected in zip(batch, alone, strict=True):
            assert relative_error(together[row, : len(own) * FRAME], expected[0]) < 1e-3
    assert [
        torch.equal(source[:FRAME], lead) for source, lead in zip(batch[1], leads, strict=True)
    ] == led.tolist()
