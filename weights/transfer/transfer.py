"""One update, as the engine receives it."""

from dataclasses import dataclass

from rollout.errors import TransferError
from rollout.weights.store import WeightStore
from rollout.weights.transfer import buckets
from rollout.weights.transfer.channel import Message
from rollout.weights.transfer.control_server import ControlRequest, ControlServer
from rollout.weights.transfer.transports.base import SLOTS, Consumer, Setup
from rollout.weights.update import Update


@dataclass(frozen=True)
class Session:
    """A sender that has joined."""

    setup: Setup
    consumer: Consumer


class Transfer:
    """The messages of one update, from the answer to "begin" until "commit"."""

    def __init__(
        self,
        server: ControlServer,
        session: Session,
        update: Update,
        store: WeightStore,
        begin: ControlRequest,
    ) -> None:
        self._server, self._session, self._update, self._store = server, session, update, store
        self._client = begin.client
        self.has_moved_data = False
        self._unanswered: ControlRequest | None = begin

    def run(self) -> None:
        """Leaves "commit" unanswered, as the sender must not go on before the engine serves."""
        self.answer({"version": self._update.version})
        while True:
            self._unanswered = self._server.next_from(self._client, self._session.setup.timeout)
            match self._unanswered.message:
                case {"op": "bucket", "slot": int(slot), "pieces": list(items)} if (
                    0 <= slot < SLOTS
                ):
                    self._take_bucket(slot, [buckets.Segment.parse(item) for item in items])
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
            self._server.answer(self._unanswered, answer)
            self._unanswered = None

    def _take_bucket(self, slot: int, segments: list[buckets.Segment]) -> None:
        buckets.check_segments(segments, self._update)
        size = sum(segment.elements for segment in segments) * self._store.dtype.itemsize
        if not 0 < size <= self._session.setup.bucket_bytes:
            raise TransferError(f"{size} bytes are not the contents of one bucket")
        self.answer({})
        self.has_moved_data = True
        bucket = self._session.consumer.receive(slot, size)
        buckets.unpack(bucket.view(self._store.dtype), segments, self._update)
        self._store.wait_for_copies()
