"""When each word was said. A few of the decoder's heads look at the sound of the word being written."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from antiphon.engine.pauses import frame_power
from antiphon.engine.prompt import INPUT_RATE, Samples
from antiphon.engine.transcript import Passage, TimedWord
from antiphon.models.whisper.attention import Cache
from antiphon.models.whisper.model import Decoder
from antiphon.models.whisper.vocabulary import Vocabulary
from antiphon.stages.recognition.transcription import Reading

Heads = Sequence[Sequence[int]]  # pairs of a layer and a head

_POSITION_SECONDS = 0.02
_SMOOTHING = 7  # positions
_QUIET = 1e-3  # of the loudest position's power
_UNSPACED = {"zh", "yue", "ja", "th", "lo", "my", "km", "bo"}


def time_words(
    decoder: Decoder, heads: Heads, vocabulary: Vocabulary, cache: Cache, reading: Reading, samples: Samples
) -> Passage:
    """Reads the finished text once more, over the cache's audio."""
    opening, tokens = vocabulary.opening(reading.language), reading.tokens
    cache.length, cache.queries = 0, []
    (rows,) = decoder([[*opening, *tokens]], [cache])
    writing = slice(len(opening) - 1, None)  # the rows that write each token, and the end mark
    chances = decoder.head(torch.cat([rows[:1], rows[writing]])).float().log_softmax(1).cpu()
    logprobs = chances[range(1, len(tokens) + 1), list(tokens)].tolist()

    power = frame_power(np.pad(samples, (0, INPUT_RATE // 50 - 1)))
    bounds = align(_attention(cache, heads, len(power))[writing].cpu().numpy())
    words = []
    for first, last in pairwise(_word_bounds(vocabulary, reading)):
        voiced = [n for n in range(first, last) if _has_letters(vocabulary.text([tokens[n]]))]
        start, end = _trim(power, bounds[first], bounds[voiced[-1] + 1 if voiced else last])
        times = start * _POSITION_SECONDS, min(end * _POSITION_SECONDS, len(samples) / INPUT_RATE)
        own = tokens[first:last]
        words.append(TimedWord(vocabulary.text(own), *times, own, sum(logprobs[first:last])))
    doubt = float(chances[0, vocabulary.no_speech].exp())
    text = vocabulary.text(tokens)
    return Passage(text, words[0].start, words[-1].end, reading.language, tuple(words), doubt)


def align(scores: NDArray[np.float32]) -> list[int]:
    """Each row's first column, on the best path that only goes right and down (dynamic time warping)."""
    sums = np.cumsum(scores, axis=1, dtype=np.float64)
    best, steps = sums[0], []
    for row, total in zip(scores[1:], sums[1:], strict=True):
        # The worth of stepping into this row at each column, from above or from above left.
        left = np.concatenate([best[:1], best[:-1]])
        entry = np.maximum(best, left) + row - total
        steps.append((entry, left > best))
        best = np.maximum.accumulate(entry) + total
    starts, column = [], scores.shape[1] - 1
    for entry, diagonal in reversed(steps):
        starts.append(int(entry[: column + 1].argmax()))
        column = starts[-1] - int(diagonal[starts[-1]])
    return [0, *reversed(starts)]


def _attention(cache: Cache, heads: Heads, positions: int) -> Tensor:
    """How much more each token looks at each position than the other tokens do."""
    assert cache.queries
    queries = torch.stack([cache.queries[layer][0, head] for layer, head in heads]).float()
    keys = torch.stack([cache.audio[layer][0, 0, head, :positions] for layer, head in heads]).float()
    weights = (queries @ keys.mT / queries.shape[-1] ** 0.5).softmax(-1)
    spread, mean = torch.std_mean(weights, 1, correction=0, keepdim=True)
    padded = functional.pad((weights - mean) / (spread + 1e-12), (_SMOOTHING // 2,) * 2, "replicate")
    return padded.unfold(2, _SMOOTHING, 1).median(-1).values.mean(0)


def _word_bounds(vocabulary: Vocabulary, reading: Reading) -> list[int]:
    """Indices of tokens. A word starts at a space; in a script without spaces, at any whole letter."""
    tokens, bounds = reading.tokens, [0]
    for index in range(1, len(tokens)):
        text = vocabulary.text(tokens[index : index + 3])
        unspaced = reading.language in _UNSPACED and text[:1].isalpha() and not text[:1].isascii()
        before = tokens[bounds[-1] : index]
        if (text[:1] == " " or unspaced) and vocabulary.is_whole(before) and vocabulary.text(before).strip():
            bounds.append(index)
    return [*bounds, len(tokens)]


def _has_letters(text: str) -> bool:
    return not text.strip() or any(map(str.isalnum, text))  # a part of a letter decodes to nothing


def _trim(power: Samples, start: int, end: int) -> tuple[int, int]:
    """The path gives every pause to some word, so take it away again."""
    loud = np.flatnonzero(power[start:end] > _QUIET * power.max())
    return (start + int(loud[0]), start + int(loud[-1]) + 1) if len(loud) else (start, end)
