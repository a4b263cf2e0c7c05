"""One update, as the engine receives it."""

from dataclasses import dataclass

from rollout.errors import TransferError
from rollout.weights.store import WeightStore
from rollout.weights.transfer import buckets
from rollout.weights.transfer.channel import Message
from rollout.weights.transfer.control_server import ControlServer, Letter
from rollout.weights.transfer.transports.base import SLOTS, Inlet, Setup
from rollout.weights.update import Update


@dataclass(frozen=True)
class Session:
    """A sender that has joined."""

    setup: Setup
    inlet: Inlet


class Transfer:
    """The messages of one update, from the answer to "begin" until "commit"."""

    def __init__(
        self,
        mailbox: ControlServer,
        session: Session,
        update: Update,
        store: WeightStore,
        begin: Letter,
    ) -> None:
        self._mailbox, self._session, self._update, self._store = mailbox, session, update, store
        self._caller = begin.caller
        self.has_moved_data = False
        self._unanswered: Letter | None = begin

    def run(self) -> None:
        """Leaves "commit" unanswered, as the sender must not go on before the engine serves."""
        self.answer({"version": self._update.version})
        while True:
            self._unanswered = self._mailbox.next_from(self._caller, self._session.setup.timeout)
            match self._unanswered.message:
                case {"op": "bucket", "slot": int(slot), "pieces": list(items)} if (
                    0 <= slot < SLOTS
                ):
                    self._take_bucket(slot, [buckets.Piece.parse(item) for item in items])
                case {"op": "check"}:
                    self._update.check_complete()
                    self.answer({})
                case {"op": "commit", "version": int(version)} if 0 <= version < 2**63:
                    self._update.version = version
                    return
                case {"op": "cancel", "cause": cause}:
                    raise TransferError(f"the sender gave up: {cause}")
                case _:
                    raise TransferError("the sender's message does not belong in an update")

    def answer(self, answer: Message) -> None:
        if self._unanswered is not None:
            self._mailbox.answer(self._unanswered, answer)
            self._unanswered = None

    def _take_bucket(self, slot: int, pieces: list[buckets.Piece]) -> None:
        buckets.check_pieces(pieces, self._update)
        size = sum(piece.elements for piece in pieces) * self._store.dtype.itemsize
        if not 0 < size <= self._session.setup.bucket_bytes:
            raise TransferError(f"{size} bytes are not the contents of one bucket")
        self.answer({})
        self.has_moved_data = True
        bucket = self._session.inlet.receive(slot, size)
        buckets.unpack(bucket.view(self._store.dtype), pieces, self._update)
        self._store.wait_for_copies()
