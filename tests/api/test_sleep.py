import itertools
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from rollout import EngineStateError, SamplingParams, WeightError
from rollout.engine.execution import regions
from rollout.engine.execution.regions import GpuRegion, HostRegion
from rollout.kernels.cuda import driver
from tests.tiny import advance, open_engine, probe, random_ids, tiny_config, trace

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def poisoned_wakes(monkeypatch):
    """Memory comes back full of NaN, as it may after another program has used it."""
    for kind in (GpuRegion, HostRegion):

        def restore(region, restore=kind.restore):
            restore(region)
            if hasattr(region, "data"):
                region.data.fill_(255)

        monkeypatch.setattr(kind, "restore", restore)


@pytest.mark.gate
@pytest.mark.parametrize("order", [("weights", "kv_cache"), ("kv_cache", "weights")])
def test_level_2_then_parameters_only(engine, w1, expected, order, poisoned_wakes):
    probe(engine)
    engine.sleep(level=2)
    with pytest.raises(EngineStateError, match=r'wake\("weights"\)'):
        engine.update_weights(w1)
    for tag in order:
        with pytest.raises(EngineStateError, match=rf"asleep.*{tag}.*wake\(\)"):
            probe(engine)
        engine.wake(tag)
    with pytest.raises(EngineStateError, match=r"update_weights\(\)"):
        probe(engine)
    engine.update_weights(w1.named_parameters())
    engine.wake()
    assert probe(engine) == expected[1]


@pytest.mark.gate
def test_level_1_keeps_the_latest_weights(engine, w0, w1, expected, tmp_path):
    engine.sleep(), engine.wake()
    w1.save_pretrained(tmp_path / "w1")
    engine.update_weights(tmp_path / "w1")
    shutil.rmtree(tmp_path / "w1")
    engine.sleep(), engine.sleep(), engine.wake(), engine.wake()
    assert probe(engine) == expected[1]

    engine.sleep(), engine.wake("weights")
    engine.update_weights(w0)
    engine.sleep(), engine.wake("kv_cache"), engine.sleep(), engine.wake()
    assert probe(engine) == expected[0]

    engine.sleep(1), engine.sleep(2), engine.sleep(1), engine.wake()
    assert engine.stats()["missing_weights"] == len(w0.state_dict())


@pytest.mark.parametrize("lazy", [False, True])
def test_level_2_then_every_tensor_but_one(engine, w1, expected, lazy):
    engine.sleep(2), engine.wake()
    most = {name: tensor for name, tensor in w1.state_dict().items() if name != K_PROJ}
    with pytest.raises(WeightError, match=K_PROJ):
        engine.update_weights(iter(most.items()) if lazy else most)
    if not lazy:
        engine.update_weights(most, partial=True)
    request = engine.submit([1], SamplingParams(max_tokens=2))
    for call in (lambda: probe(engine), engine.checksums):
        with pytest.raises(EngineStateError, match=rf"\({K_PROJ}\)"):
            call()
    assert not request.done()
    engine.update_weights({K_PROJ: w1.state_dict()[K_PROJ]}, partial=True)
    assert probe(engine) == expected[1]
    assert request.result()[0].versions == [engine.version] * 2


@pytest.mark.gate
def test_nothing_is_cached_across_a_sleep(engine):
    prompt, params = random_ids(1000), SamplingParams(seed=0, max_tokens=4)
    (first,) = engine.generate([prompt], params)
    assert engine.generate([prompt], params)[0].cached_tokens == 999
    engine.sleep(), engine.wake()
    (again,) = engine.generate([prompt], params)
    assert (again, again.cached_tokens) == (first, 0)


@pytest.mark.gate
@pytest.mark.parametrize("steps", [2, 9], ids=["in-prefill", "in-decode"])
@pytest.mark.parametrize("level", [1, 2])
def test_unfinished_requests_survive(w0, device, steps, level):
    prompt, params = random_ids(300), SamplingParams(n=3, seed=0, max_tokens=20, top_logprobs=2)
    with open_engine(w0, device, max_step_tokens=64) as engine:
        engine.pause()
        request = engine.submit(prompt, params)
        advance(engine, steps)
        engine.sleep(level), engine.resume(), engine.wake()
        if level == 2:
            engine.update_weights(w0, version=0)
        assert request.result() == engine.generate([prompt], params)


@pytest.mark.gate
def test_sleep_from_another_thread_at_any_moment(w0, device):
    prompts, params = [random_ids(600, k) for k in range(6)], SamplingParams(seed=0, max_tokens=60)
    with open_engine(w0, device, max_step_tokens=128) as engine, ThreadPoolExecutor(1) as pool:
        whole = engine.generate(prompts, params)
        engine.sleep(), engine.wake()
        steps = engine.stats()["steps"]
        call = pool.submit(engine.generate, prompts, params)
        for ahead in (1, 3, 10, 35, 40):
            while engine.stats()["steps"] < steps + ahead and not call.done():
                time.sleep(0.0005)
            engine.sleep()
            steps = engine.stats()["steps"]
            engine.wake()
        assert call.result() == whole


def test_a_cpu_engine_gives_memory_back(tmp_path):
    def resident_mib():
        return psutil.Process().memory_info().rss >> 20

    tiny_config(vocab_size=400_000, head_dim=128, num_hidden_layers=8).save_pretrained(tmp_path)
    with open_engine(tmp_path, load="random", kv_tokens=16_000) as engine:  # 195 and 250 MiB.
        engine._loop.call(lambda core: core.worker.policy._scratch.pool.kv.fill_(1))
        awake = resident_mib()
        engine.sleep(1)
        assert awake - resident_mib() > 240
        engine.sleep(2)
        assert awake - resident_mib() > 430


@pytest.mark.gate
@pytest.mark.gpu
def test_graphs_outlive_updates_and_sleeps(w0, w1, monkeypatch):
    options = {"max_running": 300, "kv_tokens": 300 * 64}
    with open_engine(w0, "cuda", **options) as engine:
        monkeypatch.delattr(torch.cuda, "CUDAGraph")
        engine.update_weights(w1)
        engine.sleep(), engine.wake()
        others = [torch.full((1 << 18,), torch.nan, device="cuda") for _ in range(200)]
        with open_engine(w1, "cuda", cuda_graphs=False, **options) as eager:
            for rows in engine._loop.call(lambda core: core.worker.policy._graphs.sizes):
                params = SamplingParams(n=rows, seed=rows, max_tokens=4)
                replayed, launched = (each.generate([[1, 2]], params) for each in (engine, eager))
                assert trace(replayed) == trace(launched)
    assert all(each.isnan().all() for each in others)


@pytest.mark.gate
@pytest.mark.gpu
def test_every_piece_comes_back_after_a_wake_that_ran_out_part_way(tmp_path, monkeypatch):
    """Another program may take the room between the check and the mapping."""
    call, created = driver.call, itertools.count()

    def failing_once(name, *arguments):
        if name == "cuMemCreate" and next(created) == 3:
            raise torch.OutOfMemoryError
        return call(name, *arguments)

    monkeypatch.setattr(regions, "_PIECE_BYTES", 2 << 20)
    tiny_config(vocab_size=2**16).save_pretrained(tmp_path)  # Nine pieces.
    with open_engine(tmp_path, "cuda", load="random") as engine:
        before = engine.checksums(), probe(engine)
        engine.sleep()
        monkeypatch.setattr(driver, "call", failing_once)
        with pytest.raises(EngineStateError, match="too little free memory"):
            engine.wake()
        assert not engine._loop.call(lambda core: core.worker.memory.weights._backed)
        engine.wake()
        assert (engine.checksums(), probe(engine)) == before


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("level", [1, 2])
def test_the_driver_gets_memory_back_and_a_wake_without_room_is_refused(tmp_path, level):
    def free_gib():
        return torch.cuda.mem_get_info()[0] / 2**30

    # 1 GiB of weights. Millions of ids would make the top-k kernel spill its registers, and the
    # driver never gives back the memory that it sets aside for that.
    tiny_config(vocab_size=2**18, hidden_size=1024).save_pretrained(tmp_path)
    torch.cuda.empty_cache()
    before = free_gib()
    with open_engine(tmp_path, "cuda", load="random", kv_tokens=2**24) as engine:  # 4 GiB.
        expected = probe(engine)
        assert before - free_gib() > 5
        engine.sleep(level)
        assert before - free_gib() < 0.5

        hog = torch.empty(int((free_gib() - 2) * 2**30), dtype=torch.uint8, device="cuda")
        asleep = free_gib()
        with pytest.raises(EngineStateError, match="too little free memory"):
            engine.wake()
        assert free_gib() == pytest.approx(asleep, abs=0.01)
        del hog  # Torch keeps the block, and the engine has to ask for it.
        engine.wake()
        if level == 1:
            assert probe(engine) == expected
    assert before - free_gib() < 0.5
