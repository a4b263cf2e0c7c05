"""Senders that are interrupted, forked, dropped or closed at a bad moment."""

import gc
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
import zmq

from rollout import TransferError, WeightSender
from rollout.weights.transfer import link, link_thread
from rollout.weights.transfer.transports import gloo, ipc
from tests.processes import Child
from tests.tiny import fresh_probe, open_engine, probe, tiny_model
from tests.weights.actors import EngineProcess
from tests.weights.test_malformed import HELLO
from tests.weights.test_sender import connect


def wait_for(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.005)


def sender_threads():
    return {each for each in threading.enumerate() if each.name == "rollout-sender"}


def run_until(moment, call):
    """Raises KeyboardInterrupt at this one of the moments when Python runs signal handlers: as a
    function starts, after a C call, and in a wait. Returns how many there were, or None if so."""
    count = itertools.count()

    def profile(frame, event, function):
        is_wait = event == "c_call" and function.__name__ == "get"
        is_ours = frame.f_code.co_filename != threading.__file__  # Its locks are not safe.
        if is_ours and (is_wait or event in ("call", "c_return")) and next(count) == moment:
            raise KeyboardInterrupt

    gc.disable()  # A collection would run finalizers, which swallow exceptions.
    try:
        sys.setprofile(profile)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return None
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(count)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_any_call_can_be_interrupted_at_any_moment_and_repeated():
    models = [tiny_model(seed, num_hidden_layers=1) for seed in (0, 1)]
    expected, chance, others = [*map(fresh_probe, models)], random.Random(0), sender_threads()
    with open_engine(models[0]) as first, open_engine(models[0]) as second:
        addresses, senders = [first.listen(), second.listen()], []
        calls = {
            "connect": lambda: senders.append(connect(addresses, bucket_bytes=65536)),
            "pause": lambda: senders[-1].pause(),
            "sleep": lambda: senders[-1].sleep(2),
            "wake": lambda: senders[-1].wake(),
            "send": lambda: senders[-1].send(iter(tensors) if turn % 4 else tensors),
            "resume": lambda: senders[-1].resume(),
            "close": lambda: senders[-1].close(),
        }
        moments, interrupted = {}, dict.fromkeys(calls, 0)
        for turn in range(25):
            tensors = list(models[turn % 2].named_parameters())
            for name, call in calls.items():
                if not turn:
                    moments[name] = run_until(None, call)
                elif run_until(chance.randrange(moments[name]), call) is None:
                    interrupted[name] += 1
                    call()
            assert torch.is_grad_enabled()
            assert first.version == second.version > turn
            assert first.checksums() == second.checksums()
            assert probe((first, second)[turn // 2 % 2]) == expected[turn % 2]
        assert min(interrupted.values()) >= 12, interrupted
        senders.clear()
        gc.collect()
        wait_for(lambda: sender_threads() <= others)


def test_an_interrupted_send_does_not_hold_the_engine(w0, w1):
    def stream():
        raise KeyboardInterrupt
        yield

    with open_engine(w0) as engine, connect(engine.listen(), timeout=3600) as sender:
        with pytest.raises(KeyboardInterrupt):
            sender.send(stream())
        assert probe(engine) == fresh_probe(w0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_nothing(w0, w1):
    def in_the_child(senders):
        sender = senders.pop()
        for call in (
            sender.pause,
            sender.resume,
            sender.sleep,
            sender.wake,
            lambda: sender.send(w1),
        ):
            with pytest.raises(TransferError, match="forked child"):
                call()
        sender.close()
        call = sender = None
        gc.collect()

    with open_engine(w0) as engine:
        senders = [connect(engine.listen())]
        senders[0].send(w0)
        connection = id(senders[0]._link)
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
                in_the_child(senders)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        with senders[0] as sender:
            assert sender.send(w1) == 2
            assert id(sender._link) == connection
        assert probe(engine) == fresh_probe(w1)


@contextmanager
def busy_receiver(engine, address, monkeypatch):
    """Within it, the engine reads no message."""
    entered, may_go_on = threading.Event(), threading.Event()
    with monkeypatch.context() as patch, connect(address) as sender:
        patch.setattr(engine._lifecycle, "resume", lambda: (entered.set(), may_go_on.wait()))
        (caller := threading.Thread(target=sender.resume)).start()
        entered.wait()
        try:
            yield
        finally:
            may_go_on.set()
            caller.join()


@pytest.mark.parametrize("greeting", ["answered", "unread", "left out"])
def test_what_a_sender_said_before_it_left_is_dropped(w0, w1, greeting, monkeypatch):
    join = {"op": "join", "rank": 1, "world": 2, "bucket_bytes": 256, "timeout": 3600}
    late = [
        join | {"transport": "gloo", "invitation": "late"},
        {"op": "call", "method": "sleep", "arguments": [2]},
    ]
    rendezvouss, real = [], gloo.Consumer.__init__

    def join_group(self, setup, rendezvous):
        rendezvouss.append(rendezvous)
        real(self, setup, rendezvous)

    monkeypatch.setattr(gloo.Consumer, "__init__", join_group)
    with open_engine(w0) as engine, zmq.Context() as context:
        client = context.socket(zmq.DEALER)
        client.connect(address := engine.listen())
        if greeting == "answered":
            client.send_json(HELLO)
            assert "error" not in json.loads(client.recv())
        with busy_receiver(engine, address, monkeypatch):
            for message in [HELLO] * (greeting == "unread") + late:
                client.send_json(message)
            client.close(linger=-1)
            context.term()
            time.sleep(0.2)  # For the hang-up to arrive.
        with connect(address) as sender:
            sender.send(w1)
        assert "late" not in rendezvouss
        assert probe(engine) == fresh_probe(w1)


def test_a_sender_that_leaves_while_the_engine_joins_frees_it(w0, w1, monkeypatch):
    def never_join(self):
        held.append(self._store)  # So the engine goes on waiting in the rendezvous.
        raise RuntimeError("no route")

    held = []
    monkeypatch.setattr(link, "_SHUTDOWN_SECONDS", 0.1)
    with open_engine(w0) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(gloo.Producer, "join", never_join)
            with pytest.raises(TransferError, match="no route"):
                connect(address := engine.listen(), timeout=3600)
        with connect(address) as sender:
            sender.send(w1)
        assert probe(engine) == fresh_probe(w1)
    held.clear()


def record_closing(kind, closed, monkeypatch):
    real = kind.close
    monkeypatch.setattr(kind, "close", lambda self: (real(self), closed.append(self)))


def test_shared_buckets_outlive_a_busy_engines_hold_on_them(w0, monkeypatch):
    """gloo stands in for the transport whose buckets the engines map."""
    closed, shared = [], link.TRANSPORTS["gloo"]._replace(shares_memory=True)
    monkeypatch.setattr(link, "TRANSPORTS", {"gloo": shared})
    for kind in (gloo.Consumer, gloo.Producer):
        record_closing(kind, closed, monkeypatch)
    with open_engine(w0) as engine:
        sender = connect(address := engine.listen())
        producer = sender._link._producer
        with busy_receiver(engine, address, monkeypatch), monkeypatch.context() as patch:
            patch.setattr(link_thread, "_CLOSE_SECONDS", 2.5)
            sender.close()
            assert closed == []
        wait_for(lambda: producer in closed)
        assert isinstance(closed[0], gloo.Consumer)


@pytest.mark.gpu
@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL], ids=["resumes", "dies"])
def test_ipc_buckets_are_kept_until_a_hung_engine_lets_go(w1, ending, monkeypatch):
    record_closing(ipc.Producer, closed := [], monkeypatch)
    with Child(EngineProcess, "cuda") as engine:
        sender = WeightSender(engine.call("listen"), transport="ipc", bucket_bytes=8192)
        sender.send(w1)
        producer = sender._link._producer
        os.kill(engine.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, engine.process.pid, os.WSTOPPED)  # Its threads stop one by one.
        sender.close()
        assert producer not in closed
        os.kill(engine.process.pid, ending)
        wait_for(lambda: producer in closed)
        if ending == signal.SIGCONT:
            assert engine.call("probe") == fresh_probe(w1, "cuda")
