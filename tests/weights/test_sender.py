"""The sender and the control channel, against engines in this process."""

import socket
import time

import pytest
import torch

from rollout import (
    EngineStateError,
    RequestError,
    SamplingParams,
    TransferError,
    WeightError,
    WeightSender,
)
from rollout.weights.transfer import buckets
from tests.tiny import fresh_probe, open_engine, probe, tiny_model
from tests.weights.test_updates import HEAD, NORM, SOURCES

SECRET = "sixteen characters"


def connect(addresses, **options):
    return WeightSender(addresses, **{"transport": "gloo", "bucket_bytes": 8192} | options)


@pytest.mark.parametrize("source", ["module", "iterator", "folder", "strided-float64"])
def test_w0_w1_w0(engine, w0, w1, expected, source, tmp_path):
    with connect(engine.listen()) as sender:
        for version, which in ((1, 1), (2, 0)):
            assert sender.send(SOURCES[source]((w0, w1)[which], tmp_path / str(version))) == version
            assert (probe(engine), engine.version) == (expected[which], version)


def test_a_slow_engine_and_a_sender_that_reuses_its_memory(w0, w1, monkeypatch):
    def slowly(bucket, pieces, update, unpack=buckets.unpack):
        if update._store is slow._lifecycle.store:
            time.sleep(0.02)
        unpack(bucket, pieces, update)

    monkeypatch.setattr(buckets, "unpack", slowly)
    with open_engine(w0) as quick, open_engine(w0) as slow:
        slow.update_weights(w0, version=5)
        with connect([quick.listen(), slow.listen()]) as sender:
            assert sender.send(SOURCES["iterator"](w1, None)) == quick.version == slow.version == 6
        assert probe(quick) == probe(slow) == fresh_probe(w1)


def test_generation_goes_on_across_a_transfer(engine, w1):
    with connect(engine.listen()) as sender:
        request = engine.submit([1], SamplingParams())
        stream = request.stream()
        next(stream)
        sender.send(w1, version=9)
        next(delta for delta in stream if 9 in delta.versions)
    request.abort()
    (rollout,) = request.result()
    cut = rollout.versions.index(9)
    assert set(rollout.versions[:cut]) == {0}
    assert (
        engine.logprob([[1, *rollout.token_ids[:cut]]], [rollout.token_ids[cut:]])[0].logprobs
        == rollout.logprobs[cut:]
    )


def test_one_engine_refusing_leaves_all_as_they_were(w0, w1):
    with (
        open_engine(w0) as first,
        open_engine(w0) as second,
        connect([first.listen(), second.listen()]) as sender,
    ):
        with pytest.raises(WeightError, match=f"{NORM} is"):
            sender.send(w1.state_dict() | {NORM: torch.ones(3)})
        with pytest.raises(WeightError, match="unknown names: oops"):
            sender.send(iter([("oops", torch.ones(3))]))
        second.sleep()
        with pytest.raises(EngineStateError, match="asleep"):
            sender.send(w1)
        with pytest.raises(RequestError, match="level"):
            sender.sleep(3)
        sender.wake()
        assert probe(first) == probe(second) == fresh_probe(w0)
        assert sender.send({NORM: torch.ones(64)}, partial=True) == 1
    with pytest.raises(TransferError, match="closed"):
        sender.send(w1)


def test_tied_copies_that_differ_are_refused():
    model = tiny_model(tie_word_embeddings=True)
    differing = model.state_dict() | {HEAD: model.lm_head.weight + 1}
    with open_engine(model) as engine, connect(engine.listen()) as sender:
        with pytest.raises(WeightError, match="tied"):
            sender.send(differing)
        assert probe(engine) == fresh_probe(model)
        with pytest.raises(WeightError, match="tied"):
            sender.send(iter(differing.items()))
        assert engine.stats()["missing_weights"]
        sender.send(model.state_dict())
        assert probe(engine) == fresh_probe(model)


def test_any_address_but_loopback_needs_a_secret(w0):
    """These are refused before any socket is opened."""
    with open_engine(w0) as engine:
        for address in ("tcp://0.0.0.0:*", "tcp://*:*", "tcp://[::]:*"):
            with pytest.raises(RequestError, match="secret"):
                engine.listen(address)
        with pytest.raises(RequestError, match="16 or more"):
            engine.listen(secret="short")
        with pytest.raises(RequestError, match="tcp://host:port"):
            engine.listen("127.0.0.1:80")
        address = engine.listen()
        assert address.startswith("tcp://127.0.0.1:")
        with pytest.raises(RequestError, match="cannot listen"):
            engine.listen(address)


def test_only_the_right_secret_is_let_in(w0, w1):
    with open_engine(w0) as engine:
        address = engine.listen(secret=SECRET)
        for wrong in (None, SECRET + "!"):
            with pytest.raises(TransferError):
                connect(address, secret=wrong, timeout=2)
        with connect(address, secret=SECRET) as sender:
            sender.send(w1)
        assert probe(engine) == fresh_probe(w1)


def test_an_address_where_no_engine_answers_has_a_deadline():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(TransferError, match="did not answer"):
            connect(address, timeout=0.2)


@pytest.mark.gpu
@pytest.mark.parametrize(("transport", "mend"), [("nccl", '"ipc"'), ("ipc", "update_weights")])
def test_a_transport_that_cannot_reach_names_one_that_can(w0, transport, mend):
    with open_engine(w0, "cuda") as on_gpu, open_engine(w0) as on_cpu:
        for engine, named in ((on_gpu, mend), (on_cpu, '"gloo"')):
            with pytest.raises(TransferError, match=named):
                connect(engine.listen(), transport=transport)


def test_a_rank_that_only_gathers_needs_no_gpu(w0):
    assert WeightSender([]).send(w0) == 1
