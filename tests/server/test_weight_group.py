"""Weights from a trainer in another process, one call for each bucket."""

import socket
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

from rollout import WeightError, checksums
from rollout.server.updates import Updates
from tests.processes import Child
from tests.server.serving import sampling, serving, traced, until
from tests.server.trainer import Trainer, described
from tests.tiny import PROBE, open_engine, tiny_model, trace

BUCKET = "/update_weights_from_distributed"
DONE = (200, "done")
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@dataclass
class Weights:
    tensors: dict
    path: str
    probe: list  # On a new engine.

    @property
    def buckets(self):
        """The tied head comes last, in a bucket of its own."""
        names = [name for name in self.tensors if name != HEAD]
        return [names[:8], names[8:16], names[16:], [HEAD]]


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "nccl" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"{request.param.upper()}_SOCKET_IFNAME", "lo")
        yield request.param


def tied_engine(seed, backend):
    model = tiny_model(seed, tie_word_embeddings=True)
    return open_engine(model, "cpu" if backend == "gloo" else "cuda", cuda_graphs=False)


@pytest.fixture(scope="module")
def weights(backend, tmp_path_factory):
    sets = []
    for seed in (0, 1):
        state = tiny_model(seed, tie_word_embeddings=True).state_dict()
        tensors, path = {k: v.clone() for k, v in state.items()}, tmp_path_factory.mktemp("w") / "w"
        save_file(tensors, path)
        with tied_engine(seed, backend) as engine:
            sets.append(Weights(tensors, str(path), trace(engine.generate(*PROBE))[::2]))
    assert sets[0].probe != sets[1].probe
    return sets


@pytest.fixture(scope="module")
def trainers(backend):
    """They all start at once. The first lives on, and the others are there to be killed."""
    with ExitStack() as stack:
        yield [stack.enter_context(Child(Trainer, backend)) for _ in range(3)]


@pytest.fixture
def start(backend):
    with ExitStack() as stack:

        def start(**settings):
            engine = stack.enter_context(tied_engine(0, backend))
            return engine, stack.enter_context(serving(engine, **settings))

        yield start


def join(trainer, http, name="trainer"):
    assert trainer.call("join", str(http.base_url), name) == DONE


def send(trainer, weights, buckets=None, group="trainer", **fields):
    for names in weights.buckets if buckets is None else buckets:
        assert trainer.call("send", weights.path, names, fields, group) == DONE


def probe(http):
    """The probe's result, and the version that drew it."""
    calls = (sampling(prompt, sampling_seed=1, max_new_tokens=6) for prompt in PROBE[0])
    replies = [http.ok("/generate", **call) for call in calls]
    (version,) = {each["meta_info"]["weight_version"] for each in replies}
    assert http.get("/get_weight_version").json() == {"weight_version": version}
    return [traced(each) for each in replies], version


def test_w0_w1_w0_as_each_kind_of_trainer_sends_them(trainers, weights, start):
    (w0, w1), trainer, (_, http) = weights, trainers[0], start()
    join(trainer, http, "pp_0"), join(trainer, http, "pp_1")
    assert probe(http) == (w0.probe, "0")

    http.ok("/pause_generation")  # slime, with a group for each stage of a pipeline.
    assert http.get("/flush_cache").status_code == 200
    send(trainer, w1, w1.buckets[:2], "pp_0", weight_version="7", flush_cache=False)
    send(trainer, w1, w1.buckets[2:], "pp_1", weight_version="7", flush_cache=False)
    http.ok("/continue_generation")
    assert probe(http) == (w1.probe, "7")

    http.ok("/pause_generation")  # AReaL, which sends no version and no tied head.
    send(trainer, w0, w0.buckets[:-1], "pp_0", abort_all_requests=True)
    http.ok("/continue_generation")
    assert probe(http) == (w0.probe, "8")

    http.ok("/begin_weight_update", selector="all")
    send(trainer, w1, w1.buckets[:0:-1], "pp_0", load_format="flattened_bucket")
    send(trainer, w1, w1.buckets[:1], "pp_0", weight_version="20")
    http.ok("/end_weight_update")
    assert probe(http) == (w1.probe, "20")
    http.ok("/update_weight_version", new_version="21")
    assert probe(http) == (w1.probe, "21")

    send(trainer, w0, [list(w0.tensors)], "pp_1")  # One call is a whole update.
    assert probe(http) == (w0.probe, "22")
    assert trainer.call("leave", "pp_0") == trainer.call("leave", "pp_1") == DONE
    assert "no group" in http.refused(400, BUCKET, group_name="pp_0", **described([], []))


def test_buckets_that_do_not_make_one_whole_never_serve(trainers, weights, start, background):
    (w0, w1), trainer, (engine, http) = weights, trainers[0], start()
    join(trainer, http)
    status, message = trainer.call("send", w1.path, w1.buckets[0], {})
    assert (status, "/pause_generation" in message) == (400, True)
    http.ok("/pause_generation")
    status, message = trainer.call("send", w1.path, [HEAD], {"names": ["misspelt"]})
    assert (status, "misspelt" in message) == (400, True)
    http.ok("/continue_generation")
    assert probe(http) == (w0.probe, "0")

    http.ok("/pause_generation")
    call = sampling(PROBE[0][0], sampling_seed=1, max_new_tokens=6)
    waiting = background(http.ok, "/generate", **call)
    until(lambda: engine.stats()["waiting"])
    send(trainer, w1, w1.buckets[1:3])
    assert EMBEDDING in http.refused(400, "/continue_generation")
    assert "incomplete" in http.refused(503, "/continue_generation")
    assert "incomplete" in http.refused(503, "/generate", **call)
    assert [http.get(path).status_code for path in ("/health", "/health_generate")] == [200, 503]

    send(trainer, w1, w1.buckets[:1], weight_version="1")
    send(trainer, w0, w0.buckets[1:3], weight_version="2")
    assert EMBEDDING in http.refused(400, "/continue_generation")

    send(trainer, w1, w1.buckets[:3])
    status, message = trainer.call("send", w0.path, [HEAD], {})
    assert (status, "tied" in message) == (400, True)
    assert not waiting.done()

    send(trainer, w0, w0.buckets[:2])  # The trainer starts again from here.
    http.ok("/pause_generation", mode="retract")
    send(trainer, w1)
    http.ok("/continue_generation")
    assert traced(waiting.result()) == w1.probe[0]
    assert probe(http) == (w1.probe, "1")

    bucket = {"group_name": "trainer", "names": ["a"], "dtypes": ["float32"], "shapes": [[1]]}
    assert "novelty" in http.refused(400, BUCKET, novelty=1, **bucket)
    assert "no group" in http.refused(400, BUCKET, **bucket)
    assert trainer.call("leave", "trainer") == DONE


def test_a_trainer_that_dies_or_hangs_gives_an_error_and_a_retry_works(
    backend, trainers, weights, start
):
    (w0, w1), (survivor, *doomed) = weights, trainers
    engine, http = start(transfer_timeout=3 if backend == "gloo" else 20)
    first, second = w1.buckets[:2]
    bucket = described(second, [w1.tensors[name] for name in second])
    for trainer, signal_name in zip(doomed, ("SIGKILL", "SIGSTOP"), strict=True):
        join(trainer, http)
        http.ok("/pause_generation")
        send(trainer, w1, [first])
        trainer.start("broadcast_and_fail", w1.path, second[:2], signal_name)
        assert "'trainer' failed" in http.refused(502, BUCKET, group_name="trainer", **bucket)
        trainer.kill()
        assert "incomplete" in http.refused(503, "/continue_generation")
        assert http.get("/health").status_code == 200
        assert engine.stats()["missing_weights"]

    join(survivor, http)
    for version, each in (("1", w1), ("2", w0)):
        http.ok("/pause_generation")
        send(survivor, each)
        http.ok("/continue_generation")
        assert probe(http) == (each.probe, version)
    assert survivor.call("leave", "trainer") == DONE


def test_a_bucket_is_read_at_any_alignment_but_not_if_it_is_short(
    backend, trainers, weights, start, tmp_path
):
    (w0, _), trainer, (_, http), path = weights, trainers[0], start(), str(tmp_path / "odd")
    save_file({"odd": torch.ones(1, dtype=torch.bfloat16), "short": torch.ones(32)}, path)
    join(trainer, http)
    http.ok("/pause_generation")
    flat = {"load_format": "flattened_bucket"}
    assert "unknown names: odd" in trainer.call("send", path, ["odd", "short"], flat)[1]
    claim = {"names": ["model.norm.weight"], "shapes": [[64]]}
    if backend == "gloo":  # NCCL's behaviour is undefined.
        assert "fewer bytes" in trainer.call("send", path, ["short"], claim)[1]
    http.ok("/continue_generation")
    assert probe(http) == (w0.probe, "0")
    assert trainer.call("leave", "trainer") == DONE


def test_a_store_that_never_answers_is_given_up(served):
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        serving(served, transfer_timeout=0.2) as http,
    ):
        host, port = mute.getsockname()
        call = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": 2}
        assert "joining" in http.refused(502, "/init_weights_update_group", **call, backend="gloo")


def test_an_update_that_nobody_ends_is_given_up(w0, w1):
    pairs = list(w1.named_parameters())
    with open_engine(w0) as engine:
        updates = Updates(engine, timeout=0.5)
        updates.add(pairs[:3], None)
        until(lambda: updates.failure)
        with pytest.raises(WeightError, match="missing"):
            updates.add(pairs[3:], None)
        updates.add(pairs, None)
        updates.close()
        assert (updates.failure, engine.version) == (None, 1)
        assert engine.checksums() == checksums(w1, torch.float32)
