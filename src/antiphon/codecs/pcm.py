"""16-bit little-endian linear PCM."""

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

FULL_SCALE = 32768

# On 20 ms of audio, converting a Python number or a type's name takes NumPy as long as the arithmetic.
_INT16 = np.dtype("<i2")
_SCALE, _STEP, _LEAST, _MOST = (
    np.array(number, np.float32) for number in (FULL_SCALE, 1 / FULL_SCALE, -FULL_SCALE, FULL_SCALE - 1)
)


def quantise(samples: Samples) -> NDArray[np.int16]:
    """Round to 16 bits. What is too loud clips, and what is not a number is silent."""
    scaled = samples * _SCALE
    scaled.clip(_LEAST, _MOST, out=scaled)
    scaled[np.isnan(scaled)] = 0
    return np.rint(scaled, out=scaled).astype(_INT16)


def encode(samples: Samples) -> bytes:
    return quantise(samples).tobytes()


def decode(data: bytes) -> Samples:
    if len(data) % 2:
        raise ValueError(f"16-bit PCM has two bytes a sample, but got an odd byte count ({len(data)})")
    return np.frombuffer(data, _INT16) * _STEP
