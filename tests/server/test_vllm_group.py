"""vLLM's weight group. On a CPU, the store is real and a queue stands in for NCCL."""

import ctypes
import pickle
import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from importlib.util import find_spec

import httpx
import pytest
import torch
from torch.distributed import TCPStore

from rollout import TransferError, checksums
from rollout.server.vllm import packing
from tests.processes import Child
from tests.server.serving import serving
from tests.tiny import open_engine, probe, tiny_model

BUFFER = 10_000  # The embedding is 69,632 bytes, and a norm 64 or 256.
UNIQUE_ID = bytes(range(128))


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class Wire:
    """In place of the server's NCCL communicator."""

    def __init__(self):
        self.sent, self.events = queue.SimpleQueue(), []

    def open(self, setup, unique_id):
        self.events.append((unique_id, setup.rank, setup.world))
        return self

    def warm_up(self):
        self.events.append("all-reduce")

    def abort(self):
        self.events.append("abort")

    def broadcast(self, buffer, root):
        if self.sent.empty():
            raise TransferError("an NCCL broadcast did not finish")
        source, data = self.sent.get()
        assert (root, len(buffer)) == (source, len(data))
        return lambda: buffer.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))


def unpacked(tensors):
    return tensors


def before_0_35(tensors):
    chunks = [b""]
    for data in tensors:
        chunks[-1] += data
        chunks += [b""] * (len(chunks[-1]) > BUFFER)
    return list(filter(None, chunks))


def from_0_35(tensors):
    chunks = [b""]
    for data in tensors:
        while data:
            if (padded := len(chunks[-1]) + -len(chunks[-1]) % 16) == BUFFER:
                chunks.append(b"")
                continue
            chunks[-1] = chunks[-1].ljust(padded, b"\xff") + data[: BUFFER - padded]
            data = data[BUFFER - padded :]
    return chunks


def described(pairs):
    return {
        "names": [name for name, _ in pairs],
        "dtype_names": [str(each.dtype).removeprefix("torch.") for _, each in pairs],
        "shapes": [list(each.shape) for _, each in pairs],
    }


def pairs_of(model):
    """The first is not a weight. It leaves the others unaligned, unless they are padded."""
    odd = "model.rotary_emb.inv_freq", torch.ones(3, dtype=torch.bfloat16)
    return [odd, *model.state_dict().items()]


class Trainer:
    def __init__(self, http, engine, wire):
        self.http, self.engine, self.wire = http, engine, wire

    def join(self, stored=None, **info):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            (host, port), descriptor = listener.getsockname(), listener.detach()
        info = {"rank_offset": 1, "world_size": 2, "packed_buffer_size_bytes": BUFFER} | info
        self._store = TCPStore(
            host,
            port,
            2,
            True,
            wait_for_workers=False,
            master_listen_fd=descriptor,
            use_libuv=False,
        )
        stored = stored or pickle.dumps(UniqueId.from_buffer_copy(UNIQUE_ID))
        self._store.set("broadcast_from/0/0", stored)
        body = {"init_info": info | {"master_address": host, "master_port": port}}
        return self.http.post("/init_weight_transfer_engine", json=body)

    def broadcast(self, pairs, layout=unpacked, source=0):
        """Returns the update's `update_info`."""
        tensors = [each.flatten().view(torch.uint8).numpy().tobytes() for _, each in pairs]
        for chunk in layout(tensors):
            self.wire.sent.put((source, chunk))
        return described(pairs)

    def holds(self, model):
        return self.wire.sent.empty() and self.engine.checksums() == checksums(model, torch.float32)


@pytest.fixture
def start(w0, monkeypatch):
    wire = Wire()
    monkeypatch.setattr("rollout.server.group.communicator", wire.open)
    monkeypatch.setattr("rollout.server.vllm.group.nccl_device", lambda *_: torch.device("cpu"))
    with ExitStack() as stack:

        def start(**settings):
            engine = stack.enter_context(open_engine(w0))
            return Trainer(stack.enter_context(serving(engine, **settings)), engine, wire)

        yield start


def test_four_tensors_of_400_bytes_in_a_buffer_of_1024():
    layouts = packing.whole_tensors([400] * 4, 1024), packing.split_tensors([400] * 4, 1024)
    sizes = [[pieces[-1].offset + pieces[-1].size for pieces in each] for each in layouts]
    assert sizes == [[1200, 400], [1024, 576]]


@pytest.mark.parametrize(
    ("release", "layout"), [(None, unpacked), ("0.34.1", before_0_35), ("0.35", from_0_35)]
)
def test_w0_w1_w0_in_updates_larger_than_the_buffer(start, w0, w1, release, layout):
    trainer = start(vllm_version=release)
    http, first = trainer.http, probe(trainer.engine)
    assert trainer.join(packed=layout is not unpacked).status_code == 200
    assert trainer.wire.events == [(UNIQUE_ID, 1, 2), "all-reduce"]

    http.ok("/start_weight_update", is_checkpoint_format=True)
    http.ok("/update_weights", update_info=trainer.broadcast(pairs_of(w1), layout))
    http.ok("/finish_weight_update", weight_version="step-1")
    assert trainer.holds(w1)
    assert http.get("/weight_info").json() == {"weight_version": "step-1"}

    http.ok("/pause?mode=keep")
    trainer.broadcast(pairs_of(w0), layout)
    http.ok("/update_weights", update_info=described([]))  # As last time.
    http.ok("/resume")
    assert (trainer.holds(w0), probe(trainer.engine), trainer.engine.version) == (True, first, 2)
    http.ok("/shutdown_weight_transfer_engine")
    assert trainer.wire.events[2:] == ["abort"]


def test_skyrls_methods_and_packing_named_in_the_update(start, w1):
    trainer = start()
    trainer.join()
    info = trainer.broadcast(pairs_of(w1), before_0_35) | {"packed": True}
    for method, arguments in (
        ("skyrl_start_weight_update", {"is_checkpoint_format": True}),
        ("update_weights_nccl", {"update_info": info}),
        ("skyrl_finish_weight_update", None),
    ):
        trainer.http.ok("/collective_rpc", method=method, kwargs=arguments)
    assert trainer.holds(w1)


def test_several_trainer_ranks_send_one_update(start, w1):
    trainer, pairs = start(), pairs_of(w1)
    trainer.join(rank_offset=2, world_size=3)
    trainer.http.ok("/start_weight_update")
    for source in (0, 1):
        info = trainer.broadcast(pairs[source::2], source=source)
        trainer.http.ok("/update_weights", update_info=info | {"src": source})
    trainer.http.ok("/finish_weight_update")
    assert trainer.holds(w1)
    assert "src=2" in trainer.http.refused(400, "/update_weights", update_info={"src": 2})


def test_packing_needs_the_trainers_release(start):
    trainer = start()
    response = trainer.join(packed=True)
    assert (response.status_code, "--vllm-version" in response.text) == (400, True)
    assert trainer.wire.events[1:] == [
        "all-reduce",
        "abort",
    ]  # So the trainer was not left waiting.


def test_the_stored_pickle_is_never_run(start, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    trainer = start()
    for stored in (pickle.dumps(Touch()), b"no pickle", pickle.dumps([UNIQUE_ID, bytes(128)])):
        response = trainer.join(stored)
        assert (response.status_code, "joining" in response.text) == (502, True)
    assert trainer.join(pickle.dumps([Touch(), UNIQUE_ID])).status_code == 200
    assert not (tmp_path / "ran").exists()


def test_a_refused_update_is_received_whole_and_changes_nothing(start, w0, w1):
    trainer, pairs = start(vllm_version="0.35.0"), pairs_of(w1)
    http = trainer.http
    trainer.join(packed=True)
    info = trainer.broadcast(pairs, from_0_35)
    assert "/start_weight_update" in http.refused(400, "/update_weights", update_info=info)
    http.ok("/start_weight_update")
    for wrong, cause in (
        (("misspelt", torch.ones(4)), "misspelt"),
        ((pairs[-1][0], torch.ones(4)), "wrong shapes"),
        ((pairs[-1][0], pairs[-1][1].int()), "floats"),
    ):
        info = trainer.broadcast([*pairs[:-1], wrong], from_0_35)
        assert cause in http.refused(400, "/update_weights", update_info=info)
    http.ok("/finish_weight_update", weight_version="new")
    assert (trainer.holds(w0), http.get("/weight_info").json()["weight_version"]) == (True, "0")

    assert "novelty" in http.refused(400, "/update_weights", update_info=info | {"novelty": 1})
    assert "no weight group" in http.refused(400, "/update_weights", update_info=info)


def test_half_an_update_never_serves_and_a_retry_mends_it(start, w1):
    trainer, pairs = start(), pairs_of(w1)
    http = trainer.http
    trainer.join()
    http.ok("/start_weight_update")
    trainer.broadcast(pairs[:5])
    assert "broadcast" in http.refused(502, "/update_weights", update_info=described(pairs))
    assert trainer.wire.events[2:] == ["abort"]
    assert "incomplete" in http.refused(503, "/finish_weight_update")
    assert "incomplete" in http.refused(503, "/inference/v1/generate", token_ids=[1])

    trainer.join()
    http.ok("/start_weight_update")
    http.ok("/update_weights", update_info=trainer.broadcast(pairs[:5]))
    assert "missing" in http.refused(400, "/finish_weight_update")
    http.ok("/start_weight_update")
    http.ok("/update_weights", update_info=trainer.broadcast(pairs))
    http.ok("/finish_weight_update")
    assert trainer.holds(w1)


class VllmSender:
    """vLLM's own code, of release 0.28 or later, called as TRL calls it."""

    def __init__(self, url):
        self._http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def join(self):
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        with socket.create_server(("127.0.0.1", 0)) as free:
            host, port = free.getsockname()
        info = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": 2}
        info |= {"packed": True, "packed_buffer_size_bytes": BUFFER}
        with ThreadPoolExecutor(1) as pool:
            joined = pool.submit(self._post, "/init_weight_transfer_engine", init_info=info)
            self._group = trainer_init(info)
            joined.result()

    def send(self, seed):
        from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer

        pairs = list(tiny_model(seed).cuda().state_dict().items())
        self._post("/start_weight_update")
        with ThreadPoolExecutor(1) as pool:
            taken = pool.submit(self._post, "/update_weights", update_info=described(pairs))
            packed_nccl_broadcast_producer(iter(pairs), self._group, 0, lambda p: p[1], BUFFER)
            taken.result()
        self._post("/finish_weight_update")

    def _post(self, path, **body):
        self._http.post(path, json=body).raise_for_status()


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_vllms_own_sender_takes_the_server_through_w0_w1_w0(w0, monkeypatch):
    release = ".".join(version("vllm").split(".")[:2])
    if tuple(map(int, release.split("."))) < (0, 28):
        pytest.skip("needs vLLM 0.28 or later")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with (
        open_engine(w0, "cuda", cuda_graphs=False) as engine,
        serving(engine, vllm_version=release) as http,
        Child(VllmSender, str(http.base_url)) as sender,
    ):
        first = probe(engine)
        sender.call("join")
        for seed in (1, 0):
            sender.call("send", seed)
            assert engine.checksums() == checksums(tiny_model(seed), torch.bfloat16)
        assert probe(engine) == first
