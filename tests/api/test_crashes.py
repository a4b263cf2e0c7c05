"""Whatever goes wrong on the engine's thread, everyone who waits is told the cause."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollout import EngineStateError, RolloutError, SamplingParams
from rollout.engine.core import Core
from rollout.engine.execution.model_runner import ModelRunner
from rollout.engine.execution.step_output import StepOutput
from rollout.engine.execution.worker import Worker
from tests.tiny import probe, slow, tiny_config


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(engine, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "forward", raising(torch.OutOfMemoryError("no room")))
        with pytest.raises(RolloutError, match="OutOfMemoryError: no room"):
            probe(engine)
        assert isinstance(engine.submit([1]).exception().__cause__, torch.OutOfMemoryError)
    assert probe(engine) == expected[0]


@pytest.mark.parametrize(
    "places", [[(Core, "step")], [(StepOutput, "wait"), (Worker, "synchronize")]], ids=str
)
def test_a_crash_or_a_dead_device_fails_every_kind_of_waiter(engine, w0, monkeypatch, places):
    params = SamplingParams(n=999)
    running = engine.submit([1], params)
    next(stream := running.stream())
    with ThreadPoolExecutor() as threads:
        blocked = [threads.submit(engine.generate, [[2]], params)]
        while engine.stats()["waiting"] < 1500:
            pass
        blocked.append(threads.submit(engine.pause, "wait"))
        while not engine.stats()["paused"]:
            pass
        held = engine.submit([3])

        def plant(core):
            for place in places:
                monkeypatch.setattr(*place, raising(RuntimeError("planted")))

        engine._loop.call(plant)
        calls = [
            running.result,
            held.result,
            lambda: list(stream),
            *(each.result for each in blocked),
        ]
        calls += [engine.stats, engine.resume, engine.wake, lambda: engine.update_weights(w0)]
        for call in (*calls, lambda: engine.submit([1]), lambda: probe(engine)):
            with pytest.raises(EngineStateError, match="planted"):
                call()
    engine.close()
    assert not engine._loop.commands.thread.is_alive()


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError, KeyError])
def test_what_a_callback_raises_touches_no_request(engine, error, caplog):
    engine.pause()
    first, second = (engine.submit([token], SamplingParams(max_tokens=2)) for token in (1, 2))
    later = []
    first.add_done_callback(raising(error))
    first.add_done_callback(later.append)
    engine.submit([3], SamplingParams(max_tokens=1)).set_result([])  # Not the caller's to do.
    engine.resume()
    assert len(second.result()[0].token_ids) == 2
    assert later == [first]
    assert "a request's callback failed" in caplog.text


@pytest.mark.parametrize("ending", [slow("engine.close()"), ""])
def test_the_program_exits_cleanly_afterwards(tmp_path, device, ending):
    """On a GPU the error is real: a kernel reads past its tensor, which ruins the context."""
    tiny_config().save_pretrained(tmp_path)
    program = f"""if True:
        import rollout, torch
        engine = rollout.Engine({str(tmp_path)!r}, device={device!r}, load="random", kv_tokens=4096)
        engine.listen()
        request = engine.submit([1], rollout.SamplingParams(n=9999))
        next(request.stream())
        if {device!r} == "cuda":
            ids = torch.tensor([9], device="cuda")
            engine._loop.post(lambda core: ids[ids])
        else:
            engine._loop.post(lambda core: setattr(core, "step", None))
        print(request.exception())
        try:
            engine.generate([[1]])
        except rollout.EngineStateError as error:
            print(error)
        {ending}
    """
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=200
    )
    assert (run.returncode, "Traceback" in run.stderr) == (0, False), run.stderr
    assert run.stdout.count("device-side assert" if device == "cuda" else "TypeError") >= 2
    assert "create a new Engine" in run.stdout
