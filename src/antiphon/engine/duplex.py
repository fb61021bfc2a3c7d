"""The contract with a model that hears the caller all the time, and decides by itself when to speak."""

from abc import ABC, abstractmethod

from antiphon.engine.prompt import Prompt, ReplyOptions, Samples
from antiphon.engine.reply import Reply
from antiphon.engine.streams import Watchable
from antiphon.engine.tickets import Ticket


class Duplex(Watchable, ABC):
    """One call. Its time is the audio that it is given: without more, it neither listens nor speaks.

    Watchers are told when `has_begun` or `error` changes.
    """

    error: Exception | None = None  # why the latest audio was lost. Later audio is tried afresh

    @property
    @abstractmethod
    def backlog(self) -> float:
        """Seconds of audio that the model has yet to hear."""

    @property
    @abstractmethod
    def has_begun(self) -> bool:
        """Whether a reply waits to be taken. The model goes no further than its end until it is."""

    @abstractmethod
    def configure(self, prompt: Prompt, options: ReplyOptions) -> None:
        """Applies to the audio that is still to be heard. The prompt's messages and tools are not read."""

    @abstractmethod
    def append(self, samples: Samples) -> None:
        """More of the call, at INPUT_RATE."""

    @abstractmethod
    def clear(self) -> None:
        """Drop the backlog."""

    @abstractmethod
    def reply(self, ticket: Ticket) -> Reply:
        """Take the reply that has begun. Cancelling the ticket sends the model back to listening."""

    @abstractmethod
    def close(self) -> None:
        """Stop all work and free the caches."""
