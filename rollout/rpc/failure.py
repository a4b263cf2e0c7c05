"""An error as a message."""

from dataclasses import dataclass

from rollout.errors import RolloutError


@dataclass(frozen=True)
class Failure:
    error: str  # The name of one of the library's classes, or else empty.
    cause: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        for kind in RolloutError.__subclasses__():
            if isinstance(error, kind):
                return cls(kind.__name__, str(error))
        return cls("", f"{type(error).__name__}: {error}")

    def to_error(self, otherwise: type[RolloutError], prefix: str = "") -> RolloutError:
        kinds = {kind.__name__: kind for kind in RolloutError.__subclasses__()}
        return kinds.get(self.error, otherwise)(prefix + self.cause)
