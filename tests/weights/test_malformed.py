"""Whatever reaches the control socket gets an answer, and the engine goes on."""

import json
from contextlib import suppress

import pytest
import zmq
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollout import RolloutError, WeightSender
from tests.malformed import JSON, SEEDED, encoded, spliced, with_one_change
from tests.tiny import fresh_probe, open_engine, probe

NORM = "model.norm.weight"
PLACE = {"gpu": None, "process": "", "nccl_host": None}
HELLO = {"op": "hello", "protocol": 1, "transport": "gloo", "place": PLACE}
BEGIN = {"op": "begin", "manifest": None, "options": {"version": 3, "partial": True}}
# None of these is in order as it stands, and none names a host to connect to.
REFUSED = [
    {"op": "hello", "protocol": 0, "transport": "nccl", "place": PLACE},
    {"op": "join", "rank": 1, "world": 2, "bucket_bytes": 256, "timeout": 1, "transport": "none"},
    {"op": "call", "method": "close", "arguments": ["never"], "serial": 1},
    {"op": "bucket", "slot": 0, "pieces": [[NORM, [64], 0, 64]]},
    {"op": "commit", "version": 1},
    BEGIN,
]
FRAMES = st.sampled_from(REFUSED).flatmap(
    lambda message: encoded(with_one_change(message)) | spliced(json.dumps(message).encode())
)


@pytest.fixture(scope="module")
def listening(w0, w1):
    with open_engine(w0) as engine:
        yield engine, (address := engine.listen())
        with WeightSender(address, transport="gloo") as sender:
            sender.send(w1)
        assert probe(engine) == fresh_probe(w1)


@pytest.fixture(scope="module")
def client(listening):
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.connect(listening[1])
        assert not refuses(client, [json.dumps(HELLO).encode()])
        yield client


def refuses(client, frames):
    client.send_multipart(frames)
    return client.poll(20_000) and "error" in json.loads(client.recv())


@settings(SEEDED, max_examples=300)
@given(st.lists(FRAMES | encoded(JSON) | st.binary(), min_size=1, max_size=2))
@example([b"\x80\x04."])
@example([b"[" * 10**5])
def test_a_stranger_is_refused(listening, client, frames):
    assert refuses(client, frames)
    assert listening[0].version == 0


def test_a_serial_at_the_limit_of_nesting_is_not_sent_back(client):
    for depth in range(900, 1000):
        assert refuses(client, [b'{"serial": ' + b"[" * depth + b"]" * depth + b"}"])


@pytest.fixture(scope="module")
def sender(listening):
    with WeightSender(listening[1], transport="gloo", bucket_bytes=1024, timeout=20) as sender:
        yield sender


@settings(SEEDED, max_examples=150)
@given(
    with_one_change(BEGIN | {"manifest": [[NORM, [64]]]}),
    with_one_change({"op": "bucket", "slot": 0, "pieces": [[NORM, [65], 1, 99]]}),
)
def test_a_sender_that_has_joined_changes_nothing(listening, sender, begin, bucket):
    (engine, _), clients = listening, sender._link.clients

    def ask(op, message):
        clients.ask((message if isinstance(message, dict) else {}) | {"op": op})

    with suppress(RolloutError):  # Some changes leave it in order.
        ask("begin", begin)
    with pytest.raises(RolloutError) as refusal:
        ask("bucket", bucket)
    assert "did not answer" not in str(refusal.value)
    assert (engine.version, engine.stats()["missing_weights"]) == (0, 0)
