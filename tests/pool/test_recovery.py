"""Replicas that die at the worst moments."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rollout import EngineStateError, SamplingParams, TransferError
from rollout.engine.core import Core
from rollout.pool.replica import Replica
from rollout.weights.transfer.transports import gloo
from tests.api.test_adapters import adapted
from tests.pool.replicas import columns, open_pool, processes, streamed, wait_for
from tests.tiny import advance, fresh_probe, open_engine, probe, random_ids
from tests.variants import variant_model

pytestmark = pytest.mark.usefixtures("threads")


def kill_all(pool):
    lost = pool.stats()["lost_replicas"] + len(doomed := processes(pool))
    for each in doomed:
        each.kill()
    wait_for(pool, lost_replicas=lost)


def stand_still(pool):
    """The only replica stops, unknown to the pool. Returns its process."""
    (process,) = processes(pool)
    process.replica._engine.pause()
    return process


@pytest.mark.parametrize("dies", ["streaming, as the update begins", "after the update"])
def test_a_rollout_that_spans_an_update_survives_the_last_replica(dies):
    old, new = variant_model("qwen3-moe", 0), variant_model("qwen3-moe", 1)
    params = SamplingParams(
        n=2, seed=0, max_tokens=40, top_k=9, presence_penalty=0.5,
        top_logprobs=2, return_mask=True, return_experts=True,
    )  # fmt: skip
    with open_engine(old) as engine:
        engine.pause()
        wanted = engine.submit(random_ids(9), params)
        advance(engine, 5)
        engine.update_weights(new)
        engine.resume()
        assert set(wanted.result()[0].versions) == {0, 1}

    with open_pool(old, 1) as pool:
        process = stand_still(pool)
        request = pool.submit(random_ids(9), params)
        if dies != "after the update":
            request.stream()
            process.replica.freeze = process.kill
        pool.stats(), pool.stats()  # The replica has it.
        advance(process.replica._engine, 5)
        pool.stats()
        pool.update_weights(new)
        process.kill()
        assert request.result() == wanted.result()
        assert streamed(request.stream()) == columns(wanted.result())


def test_a_death_in_mid_broadcast(w0, w1, monkeypatch):
    def send(self, slot, size, real=gloo.Producer.send):
        if doomed not in processes(pool):
            return real(self, slot, size)
        doomed.kill()
        raise RuntimeError("connection reset")

    with open_pool(w0, 2) as pool:
        survivor, doomed = processes(pool)
        monkeypatch.setattr(gloo.Producer, "send", send)
        assert pool.update_weights(w1.named_parameters()) == 1  # It can be read only once.
        assert probe(survivor.replica._engine) == fresh_probe(w1)
        wait_for(pool, replicas=2, lost_replicas=1)
        assert probe(processes(pool)[1].replica._engine) == fresh_probe(w1)


def test_a_broadcast_that_fails_with_nobody_dead_leaves_nothing_mixed(w0, w1, monkeypatch):
    def send(self, slot, size):
        raise RuntimeError("the network is down")

    with open_pool(w0, 1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(gloo.Producer, "send", send)
            with pytest.raises(TransferError, match="network is down"):
                pool.update_weights(w1)
        with pytest.raises(EngineStateError, match="incomplete"):
            probe(pool)
        assert pool.update_weights(w1) == 1
        assert probe(pool) == fresh_probe(w1)


def test_a_replacement_catches_up_on_adapters_pause_and_sleep(w0, w1):
    work = [random_ids(5)], SamplingParams(seed=0, max_tokens=5, adapter="a")

    def prepare(engine):
        engine.update_weights(w1)
        for name, seed in (("gone", 0), ("a", 1), ("a", 2)):
            engine.load_adapter(name, adapted(w1, seed, r=4))
        engine.unload_adapter("gone")

    with open_pool(w0, 1, max_adapters=2) as pool, open_engine(w0, max_adapters=2) as engine:
        prepare(pool), prepare(engine)
        pool.pause(), pool.sleep()
        request = pool.submit(work[0][0], work[1])
        with pytest.raises(EngineStateError, match="1 unfinished"):
            pool.unload_adapter("a")
        kill_all(pool)
        pool.wake("weights")
        assert pool.checksums() == engine.checksums()
        assert pool.stats()["replicas"] == 0  # The memory is still the trainer's.
        pool.wake()
        wait_for(pool, replicas=1, waiting=1, paused=True)
        pool.resume()
        assert request.result() == engine.generate(*work)
        assert pool.adapters == engine.adapters == {"a": 1}


def test_a_drain_and_an_abort_outlive_the_last_replica(w0):
    with open_pool(w0, 1) as pool, ThreadPoolExecutor(1) as caller:
        process = stand_still(pool)
        process.replica.abort = process.replica.call = lambda *_: None
        aborted, drained = (pool.submit([1], SamplingParams(max_tokens=3)) for _ in range(2))
        pool.stats()
        aborted.abort()
        pausing = caller.submit(pool.pause, "wait")
        wait_for(pool, paused=True)
        process.kill()
        pausing.result()
        assert [each.result(0)[0].finish_reason for each in (aborted, drained)] == [
            "abort",
            "length",
        ]


def test_a_request_that_kills_every_replica_is_the_only_one_to_fail(w0, monkeypatch):
    prompts = [random_ids(4, seed) for seed in range(9)]
    params = SamplingParams(n=2, seed=0, max_tokens=3)
    with open_engine(w0) as engine:
        wanted = engine.generate(prompts, params)

    def plan(self, real=Core._schedule):
        planned = real(self)
        if any(job.prompt.tolist() == prompts[4] for job in self.scheduler.running):
            raise RuntimeError("an illegal memory access")
        return planned

    monkeypatch.setattr(Core, "_schedule", plan)
    with open_pool(w0, 2) as pool:
        rollouts = pool.generate(prompts, params)
        assert rollouts[:8] + rollouts[10:] == wanted[:8] + wanted[10:]
        for each in rollouts[8:10]:
            assert (each.finish_reason, each.token_ids) == ("error", [])
            assert "replicas died" in each.error
            assert "illegal memory access" in each.error
        with pytest.raises(EngineStateError, match="replicas died"):
            pool.logprob([prompts[4]], [[1]])


def test_requests_fail_while_no_replica_can_start(w0, monkeypatch):
    def unlike(self, spec, real=Replica.open):
        return replace(real(self, spec), fingerprint="another GPU")

    monkeypatch.setattr("rollout.pool.supervisor._LONGEST_BACKOFF_SECONDS", 0.01)
    with open_pool(w0, 1) as pool:
        wanted = probe(pool)
        with monkeypatch.context() as patch:
            patch.setattr(Replica, "open", unlike)
            kill_all(pool)
            with pytest.raises(EngineStateError, match=r"no replica is left.*different bits"):
                probe(pool)
        wait_for(pool, replicas=1)
        assert probe(pool) == wanted
