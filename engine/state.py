"""The engine's state. Its parts are independent: no call changes a part that it does not name."""

from dataclasses import dataclass

from rollout.engine.execution.memory import WEIGHTS
from rollout.errors import EngineStateError, TransferError
from rollout.weights.entry import name_list


class InterruptedTransferError(EngineStateError, TransferError):
    """The weights are incomplete because a transfer from another process broke off."""


@dataclass(frozen=True)
class State:
    version: int = 0
    paused: bool = False
    asleep: frozenset[str] = frozenset()  # The tags whose memory is released.
    missing: frozenset[str] = frozenset()  # The weights that hold no valid values.
    draining: bool = False  # Though paused, it lets the running requests finish.
    frozen: bool = False  # It stands still while its weights, adapters or memory change.
    failed_transfers: int = 0
    broken_transfer: str | None = None  # Why weights are missing, if a sender is to blame.

    @property
    def may_launch(self) -> bool:
        is_paused = self.paused and not self.draining
        return not (is_paused or self.asleep or self.missing or self.frozen)

    @property
    def incomplete(self) -> str:
        return f"the weights are incomplete ({name_list(self.missing)}): call update_weights()"

    def require_weights_awake(self) -> None:
        if WEIGHTS in self.asleep:
            raise EngineStateError('the weights are asleep: call wake("weights") first')

    def refusal(self, *, counting_pause: bool = True) -> EngineStateError | None:
        """Why a call that waits for tokens would wait for ever, if it would."""
        causes = []
        if self.paused and counting_pause:
            causes.append("the engine is paused: call resume()")
        if self.asleep:
            causes.append(f"the engine is asleep ({name_list(self.asleep)}): call wake()")
        if self.missing:
            causes.append(self.incomplete)
            if self.broken_transfer:
                causes.append(f"a weight transfer broke off: {self.broken_transfer}")
                return InterruptedTransferError("; ".join(causes))
        return EngineStateError("; ".join(causes)) if causes else None
