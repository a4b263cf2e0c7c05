"""Transfers between real processes, and the death of either."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import torch

import rollout
from rollout import EngineStateError, SamplingParams, TransferError, WeightError, WeightSender
from tests.processes import Child
from tests.tiny import fresh_probe, open_engine, probe
from tests.weights.actors import BUCKET, EngineProcess, Rank, TrainerProcess, lora_model

DEADLINE = 5


@pytest.fixture(params=["gloo", *(pytest.param(t, marks=pytest.mark.gpu) for t in ("nccl", "ipc"))])
def transport(request, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    return request.param


@pytest.fixture
def place(transport):
    return "cpu" if transport == "gloo" else "cuda"


@pytest.fixture
def children():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(Child(*arguments))


@pytest.mark.slow
def test_one_sender_feeds_two_engines_and_survives_the_death_of_one(
    transport, place, children, w0, w1
):
    first, second, replacement = (children(EngineProcess, place) for _ in range(3))
    expected = fresh_probe(w0, place), fresh_probe(w1, place)
    addresses = [each.call("listen") for each in (first, second)]
    dtype = torch.float32 if place == "cpu" else torch.bfloat16

    def dying():
        for count, pair in enumerate(w1.named_parameters()):
            if count == 12:
                second.kill()
                killed.append(time.monotonic())
            yield pair

    with WeightSender(addresses, transport=transport, bucket_bytes=BUCKET, timeout=60) as sender:
        for version, which in ((1, 1), (2, 0)):
            assert sender.send((w0, w1)[which]) == version
            for each in (first, second):
                assert each.call("probe") == expected[which]
                assert each.call("checksums") == rollout.checksums((w0, w1)[which], dtype)

        killed = []
        with pytest.raises(TransferError):
            sender.send(dying())
        assert time.monotonic() - killed[0] < 60
        with pytest.raises(TransferError, match="incomplete"):
            first.call("probe")

        replacement.call("listen", addresses[1])
        assert sender.send(w1) == 3
        assert first.call("probe") == replacement.call("probe") == expected[1]

        sender.pause(), sender.sleep(2), sender.wake("weights")
        sender.send(w0)
        sender.wake(), sender.resume()
        assert first.call("probe") == replacement.call("probe") == expected[0]

        first.kill()  # Before the first bucket.
        with pytest.raises(TransferError, match=addresses[0]):
            sender.send(w1)
        assert replacement.call("probe") == expected[0]


@pytest.mark.slow
def test_a_sender_that_dies_or_hangs_never_leaves_mixed_weights(transport, place, children, w0, w1):
    failures = [("before the first bucket", "SIGKILL"), ("half-way", "SIGKILL")]
    failures += [("in a collective", "SIGKILL"), ("in a collective", "SIGSTOP")]
    survivor, *trainers = (children(TrainerProcess) for _ in range(1 + len(failures)))
    expected = fresh_probe(w0, place), fresh_probe(w1, place)
    with open_engine(w0, place) as engine, ThreadPoolExecutor(1) as pool:
        address = engine.listen()
        survivor.call("connect", address, transport, 60)
        for count, (trainer, failure) in enumerate(zip(trainers, failures, strict=True), 1):
            trainer.call("connect", address, transport, DEADLINE)
            blocked = pool.submit(engine.generate, [[1]], SamplingParams(n=3000))
            while not engine.stats()["running"]:
                time.sleep(0.01)
            queued = engine.submit([1], SamplingParams(max_tokens=2))
            trainer.start("send_and_fail", *failure)
            give_up = time.monotonic() + 6 * DEADLINE
            while engine.stats()["failed_transfers"] < count:
                assert time.monotonic() < give_up
                time.sleep(0.01)

            # On a busy machine, a sender may also die before the engine has read its first bucket.
            if failure[0] == "before the first bucket" or not engine.stats()["missing_weights"]:
                assert failure[1] == "SIGKILL"
                engine.abort()
                assert blocked.result()[-1].finish_reason == "abort"
                assert probe(engine) == expected[0]
                continue
            assert isinstance(blocked.exception(timeout=DEADLINE), TransferError), failure
            with pytest.raises(EngineStateError, match=r"incomplete.*transfer broke off"):
                probe(engine)
            assert not queued.done()
            version = survivor.call("send", 1)
            assert probe(engine) == expected[1]
            assert queued.result()[0].versions == [version] * 2
            survivor.call("send", 0)


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_200_ipc_updates_leak_nothing(children, w0, w1):
    def usage():
        processes = psutil.Process(), psutil.Process(trainer.process.pid)
        host = sum(each.memory_info().rss for each in processes)
        return -torch.cuda.mem_get_info()[0], host, sum(each.num_fds() for each in processes)

    trainer = children(TrainerProcess)
    with open_engine(w0, "cuda") as engine:
        trainer.call("connect", engine.listen(), "ipc", 60)
        trainer.call("send", 1, 5)
        driver, host, descriptors = usage()
        assert trainer.call("send", 1, 200) == 205
        after = usage()
        assert (after[0], after[2]) == (driver, descriptors)
        assert after[1] < host + (16 << 20)
        assert probe(engine) == fresh_probe(w1, "cuda")


@pytest.mark.slow
def test_a_trainer_on_three_ranks(children, w0, w1, tmp_path):
    ranks = [children(Rank, rank, 3, tmp_path) for rank in range(3)]

    def on_all(*call):
        for rank in ranks:
            rank.start(*call)
        return [rank.finish() for rank in ranks]

    expected = {
        "fsdp2": fresh_probe(w1),
        "ddp": fresh_probe(w1),
        "fsdp2-lora": fresh_probe(lora_model(1)),
    }
    with open_engine(w0) as engine:
        on_all("connect", engine.listen())
        for wrapping, wanted in expected.items():
            assert on_all("send", wrapping, 1) == [engine.version] * 3
            assert probe(engine) == wanted
            assert on_all("update_own_engine", wrapping, 1) == [wanted] * 3
            assert on_all("send_gathered", 0) == [list(w0.state_dict())] * 3
            assert probe(engine) == fresh_probe(w0)

        # When the engine refuses part-way, the sending rank still joins the other ranks' gathers.
        for rank in ranks:
            rank.start("send_gathered", 1, "model.layers.0.mlp.up_proj.weight")
        with pytest.raises(WeightError, match="weightx"):
            ranks[0].finish()
        assert [len(rank.finish()) for rank in ranks[1:]] == [len(w0.state_dict())] * 2
        on_all("send", "fsdp2", 1)
        assert probe(engine) == expected["fsdp2"]
