"""What a model is asked: the conversation so far, and how to answer it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from antiphon.codecs import pcm
from antiphon.engine.streams import Stream
from antiphon.errors import RequestError

Samples = NDArray[np.float32]  # mono, between -1 and 1
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # of reasoning

INPUT_RATE = 16_000
OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "marin", "sage", "shimmer", "verse"),
    *("fable", "nova", "onyx"),  # of the speech route alone
)
CLIP_SECONDS = 0.25, 30

_PCM = "_pcm"


@dataclass(eq=False)
class Speech:
    """A caller's finished clip, from `Listener.take`. Any dialogue of the same recipe accepts it."""

    samples: Samples  # at INPUT_RATE
    transcript: Stream[str]  # pieces that only append; no pieces when there are no words
    # If it is wanted, a reply whose thinker can tell sets it. Its one item is how likely the turn ends here.
    wants_completeness: bool = field(default=False, init=False)
    completeness: Stream[float] | None = field(default=None, init=False)

    @property
    def text(self) -> str:
        return "".join(self.transcript.items).strip()

    if not TYPE_CHECKING:  # or any attribute would pass as valid

        def __getattr__(self, name: str) -> Samples:
            if name != "samples" or _PCM not in vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return pcm.decode(vars(self)[_PCM])


def compact(speech: Speech) -> None:
    """Keep the audio in 16 bits, at half the size. Its `samples` are decoded whenever they are read."""
    if "samples" in vars(speech):
        vars(speech)[_PCM] = pcm.encode(speech.samples)
        del speech.samples


def join_finite(earlier: Samples, pieces: Sequence[Samples]) -> Samples:
    """Append pieces, with any NaN or infinity replaced. Doing that piece by piece costs far more."""
    joined = np.concatenate([earlier, *pieces], dtype=np.float32)
    if not np.isfinite(new := joined[len(earlier) :]).all():
        np.nan_to_num(new, copy=False, posinf=1.0, neginf=-1.0)
    return joined


def sample_count(speech: Speech) -> int:
    """Without decoding."""
    return len(vars(speech)[_PCM]) // 2 if _PCM in vars(speech) else len(speech.samples)


@dataclass(frozen=True, eq=False)
class Image:
    """A picture or a video in a user's message, from `Recipe.see` or `watch`. Its dialogues accept it."""

    tokens: int  # its share of the context, and the measure of the memory that it holds


@dataclass(frozen=True)
class VideoOptions:
    max_seconds: float
    max_tokens: int  # for all the videos of the prompt
    videos: int = 1  # how many those are. Each gets an equal share
    sound: bool = True


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # a JSON schema
    strict: bool = False  # a remote model is asked to keep to it, as a local one always does


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON
    # What a remote model gave with the call and wants back, as JSON: its own id, signatures of its reasoning.
    provider_fields: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    parts: tuple[str | Speech | Image, ...] = ()
    calls: tuple[ToolCall, ...] = ()  # made by the assistant
    call_id: str | None = None  # the call that a tool message answers

    @property
    def text(self) -> str:
        worded = (part for part in self.parts if not isinstance(part, Image))
        texts = (part if isinstance(part, str) else part.text for part in worded)
        return " ".join(text for text in texts if text)


@dataclass(frozen=True)
class Truncation:
    """What happens when the conversation outgrows the context. The instructions always stay."""

    enabled: bool = True  # otherwise the reply fails
    retention: float = 0.5  # old turns leave until this share of the limit is in use
    token_limit: int | None = None  # for what follows the instructions


@dataclass(frozen=True)
class Prompt:
    instructions: str = ""
    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    truncation: Truncation = Truncation()
    effort: Effort | None = None  # None leaves it to the operator's `thinking`

    @property
    def last_speech(self) -> Speech | None:
        """What the caller has just said, if the prompt ends with it."""
        parts = self.messages[-1].parts if self.messages else ()
        return parts[-1] if parts and isinstance(parts[-1], Speech) else None

    @property
    def thinking(self) -> bool | None:
        """The effort, for a model that can only think or not. Thinking takes seconds, so `low` is off."""
        return None if self.effort is None else self.effort not in ("none", "minimal", "low")


@dataclass(frozen=True)
class Sampling:
    """None leaves a setting to the model's default."""

    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def over(self, defaults: "Sampling") -> "Sampling":
        given = {name: value for name, value in vars(self).items() if value is not None}
        return Sampling(**vars(defaults) | given)

    @property
    def variation(self) -> float:
        """The temperature, for a model that draws noise and not tokens: from 0 to 1, which is the default."""
        return 1.0 if self.temperature is None else min(self.temperature, 1.0)

    def generator(self) -> np.random.Generator:
        """A new one. A client's seed may be negative, which NumPy refuses."""
        return np.random.default_rng(None if self.seed is None else self.seed % 2**64)


@dataclass(frozen=True, eq=False)
class VoiceClip:
    """A recording of the voice to imitate."""

    samples: Samples
    rate: int
    transcript: str = ""

    def __post_init__(self) -> None:
        shortest, longest = CLIP_SECONDS
        if not shortest <= (seconds := len(self.samples) / self.rate) <= longest:
            message = f"A voice clip must last {shortest} to {longest} seconds, not {seconds:.2f}."
            raise RequestError(message, param="clip")

    @cached_property
    def digest(self) -> bytes:
        """Stands for the sound in caches."""
        return hashlib.sha256(self.rate.to_bytes(4) + self.samples.tobytes()).digest()


@dataclass(frozen=True)
class Voicing:
    voice: str | None = None  # one of `Recipe.voices`; None is the first
    speed: float = 1.0
    sampling: Sampling = Sampling()
    # Each of these is refused unless its name is among `Recipe.abilities`.
    description: str = ""  # the voice or the manner, in words
    language: str | None = None  # an English name or ISO 639-1; None leaves it to the model
    clip: VoiceClip | None = None  # takes the place of `voice`
    layout: Literal["streaming", "whole"] | None = None  # "whole" reads all the text before it speaks
    max_frames: int | None = None  # of the model's codec
    # Respellings, over the operator's. A model without this ability reads the text as it is written.
    pronounce: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class ReplyOptions:
    voicing: Voicing | None = Voicing()  # None asks for text alone
    max_tokens: int | None = None
    sampling: Sampling = Sampling()
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True


@dataclass(frozen=True)
class ListenOptions:
    language: str | None = None  # ISO 639-1; None leaves it to the recipe
    hint: str = ""  # words that the recogniser should expect
    transcript: bool = True  # False lets a recipe that hears audio directly skip recognition
    vocabulary: tuple[str, ...] = ()  # names and terms, spelled as they should be written
    question: str = ""  # what the agent last said, which this utterance probably answers
    earlier: str = ""  # the caller's last few turns, which show the call's language
