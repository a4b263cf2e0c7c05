"""Pools of real processes on Ray."""

import itertools
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import rollout
from rollout import ModelError, SamplingParams
from rollout.weights.transfer.transports import gloo
from tests.pool.replicas import columns, open_pool, processes, streamed, wait_for
from tests.tiny import fresh_probe, ids_of, open_engine, probe, random_ids, slow, tiny_model, trace

ray = pytest.importorskip("ray")
from rollout.pool.cluster import start_local  # noqa: E402

PROMPTS = [random_ids(length) for length in (3, 70, 130, 64, 9, 200)]


@pytest.fixture(scope="class")
def cluster():
    start_local()
    yield
    assert ray.is_initialized()  # No pool shuts down what it did not start.
    ray.shutdown()


def doom(process, how):
    """The replica signals itself in mid-batch, once it has streamed 60 pieces."""

    def arm(replica):
        reporter, count = replica._reporter, itertools.count()

        def progressed(job, news, real=reporter.progressed):
            real(job, news)
            if next(count) == 60:
                while not replica._events.empty():
                    time.sleep(0.01)
                os.kill(os.getpid(), how)

        reporter.progressed = progressed

    ray.get(process._actor.__ray_call__.remote(arm))


def sample(engine):
    """Groups that are seeded and not, eight unseeded copies, a submission, and scores."""
    rollouts = engine.generate(PROMPTS, SamplingParams(n=8, max_tokens=6, seed=1, top_p=0.9))
    unseeded = engine.generate(PROMPTS[:1], SamplingParams(n=8, max_tokens=6))
    unseeded += engine.generate(PROMPTS[:1] * 8, SamplingParams(max_tokens=6))
    unseeded += engine.submit(PROMPTS[0], SamplingParams(max_tokens=6)).result()
    assert len({tuple(each.token_ids) for each in unseeded}) == 17
    scores = engine.logprob(*ids_of(rollouts))
    assert [each.logprobs for each in scores] == [each.logprobs for each in rollouts]
    return rollouts, unseeded, scores


def check_updates(pool, w0, w1, device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    for version, model in enumerate((w1, w0), pool.version + 1):
        assert pool.update_weights(model) == pool.version == version
        assert pool.checksums() == rollout.checksums(model, dtype)
        assert probe(pool) == fresh_probe(model, device)


def check_a_kill(pool, device, how=signal.SIGKILL):
    """One of two replicas dies, after an update from a model that has moved on since."""
    trainer, params = tiny_model(1), SamplingParams(n=2, seed=0, max_tokens=100)
    with open_engine(trainer, device) as engine:
        engine.update_weights(trainer, version=pool.update_weights(trainer))
        wanted = [engine.submit(prompt, params) for prompt in PROMPTS]
        wanted, digests = [each.result() for each in wanted], engine.checksums()
    for parameter in trainer.parameters():
        parameter.data.fill_(torch.nan)

    doom(processes(pool)[0], how)
    pool.pause()
    requests = [pool.submit(prompt, params) for prompt in PROMPTS]
    streams = [each.stream() for each in requests]
    pool.resume()
    assert [streamed(each) for each in streams] == [columns(each) for each in wanted]
    assert [each.result() for each in requests] == wanted

    wait_for(pool, replicas=2, lost_replicas=1)
    assert pool.checksums() == digests
    assert trace(pool.generate(PROMPTS, params)) == trace(itertools.chain(*wanted))
    assert all(steps(pool))


def steps(pool):
    pool.stats()
    return [each.stats["steps"] for each in pool._loop.batcher.replicas]


@pytest.mark.usefixtures("cluster")
class TestOnTheUsersCluster:
    @pytest.mark.parametrize("replicas", [slow(1), 2, slow(3)])
    def test_replicas_give_one_engines_bits(self, replicas, w0, w1):
        with open_pool(w0, replicas, seed=4) as pool, open_engine(w0, seed=4) as engine:
            assert sample(pool) == sample(engine)
            check_updates(pool, w0, w1, "cpu")
            assert all(steps(pool))
            if replicas == 2:
                check_a_kill(pool, "cpu")

    @pytest.mark.slow
    def test_a_replica_that_hangs_is_replaced(self, w0):
        with open_pool(w0, 2, timeout=40) as pool:
            check_a_kill(pool, "cpu", signal.SIGSTOP)

    @pytest.mark.slow
    def test_a_replica_that_is_killed_in_a_collective(self, w0, w1):
        def arm(_):
            gloo.Consumer.receive = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

        with open_pool(w0, 3) as pool:
            ray.get(processes(pool)[0]._actor.__ray_call__.remote(arm))
            assert pool.update_weights(w1.named_parameters()) == 1
            wait_for(pool, replicas=3, lost_replicas=1)
            assert pool.checksums() == rollout.checksums(w1, torch.float32)
            assert probe(pool) == fresh_probe(w1)

    @pytest.mark.slow
    def test_a_tensor_parallel_replica_is_replaced_when_a_rank_dies(self, w0, w1):
        with open_pool(w0, 1, tensor_parallel=2) as pool:
            check_updates(pool, w0, w1, "cpu")
            pool.update_weights(w1)
            pid = ray.get(processes(pool)[0]._actor.__ray_call__.remote(lambda _: os.getpid()))
            (rank,) = psutil.Process(pid).children()
            rank.kill()
            assert probe(pool) == fresh_probe(w1)
            assert pool.stats()["lost_replicas"] == 1

    @pytest.mark.slow
    def test_a_placement_group(self, w0):
        group = ray.util.placement_group([{"CPU": 0.25}, {"CPU": 0.5}])
        options = {"placement_group": group, "cpus_per_replica": 0.5}
        for bundle, cause in ((0, r"bundle 0 has 0\.25 CPUs"), (2, "no bundle 2")):
            with pytest.raises(ModelError, match=cause):
                open_pool(w0, 1, bundles=[bundle], **options)
        with pytest.raises(ModelError, match="cannot place replica 0"):
            open_pool(w0, 1, placement_group=group, cpus_per_replica=1)
        with open_pool(w0, 1, bundles=[1], **options) as pool:
            assert probe(pool) == fresh_probe(w0)
            where = processes(pool)[0]._actor.__ray_call__.remote(
                lambda _: ray.get_runtime_context().get_placement_group_id()
            )
            assert ray.get(where) == group.id.hex()
        ray.util.remove_placement_group(group)

    def test_a_replica_that_finds_no_room(self, w0):
        with pytest.raises(ModelError, match="no room"):
            open_pool(w0, 1, cpus_per_replica=10_000, timeout=1)


@pytest.mark.slow
def test_a_local_cluster_is_private_and_ends_with_its_last_pool(w0):
    with pytest.raises(ModelError, match="lower replicas"):
        open_pool(w0, 2, cpus_per_replica=10_000)
    assert not ray.is_initialized()
    before = set(psutil.Process().children(recursive=True))
    environment, first = dict(os.environ), open_pool(w0, 1)
    assert os.environ == environment
    with open_pool(w0, 1) as second:
        started = set(psutil.Process().children(recursive=True)) - before
        hosts = {link.laddr.ip for each in started for link in each.net_connections()}
        own = psutil.Process().net_connections()
        hosts |= {link.laddr.ip for link in own if link.status == psutil.CONN_LISTEN}
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
        first.close()
        assert probe(second) == fresh_probe(w0)
    assert not ray.is_initialized()
    alive = psutil.wait_procs(started, timeout=10)[1]
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_a_program_that_forgets_to_close_ends_cleanly():
    program = """
import sys, rollout
assert "ray" not in sys.modules
from tests.tiny import tiny_model
pool = rollout.EnginePool(tiny_model(), device="cpu")
request = pool.submit([1])
request.add_done_callback(lambda done: print(done.result()[0].finish_reason))
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "abort\n"), ended.stderr


@pytest.mark.gpu
def test_two_replicas_on_one_gpu(w0, w1):
    """The weights go by IPC, and the replicas split the share of memory."""
    options = {"gpus_per_replica": 0.5, "kv_tokens": None, "memory": 0.2, "timeout": 300}
    with open_pool(w0, 2, "cuda", seed=4, **options) as pool:
        with open_engine(w0, "cuda", seed=4) as engine:
            assert pool.fingerprint == engine.fingerprint
            assert sample(pool) == sample(engine)
        check_updates(pool, w0, w1, "cuda")
        pool.sleep(level=2), pool.wake("weights"), pool.update_weights(w1), pool.wake()
        assert probe(pool) == fresh_probe(w1, "cuda")
        check_a_kill(pool, "cuda")
