"""Random histories of every call, with injected failures, against a model of the state.

Whatever came before, each token must be the one that a new engine draws on the weights that its
version names. The pool holds a few requests, so preemption is routine. A hang is caught by the
test's timeout, which prints every thread's stack.
"""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rollout import EngineStateError, SamplingParams, WeightError, WeightSender
from rollout.engine.execution.model_runner import ModelRunner
from rollout.engine.execution.step_output import StepOutput
from tests.drafters import open_speculating
from tests.malformed import SEEDED
from tests.pool.replicas import open_pool, processes, wait_for
from tests.tiny import open_engine, random_ids, slow, trace
from tests.variants import variant_model

TAGS = {"weights", "kv_cache"}
PROMPTS = st.sampled_from([random_ids(200)[:length] for length in (3, 62, 64, 130)])
PARAMS = st.builds(
    SamplingParams,
    n=st.integers(1, 3),
    seed=st.integers(0, 2),
    max_tokens=st.sampled_from([1, 5, 25]),
)
WHICH = st.integers(0, 1)


class History(RuleBasedStateMachine):
    def __init__(self, models, references, start):
        super().__init__()
        self.models, self.references = models, references
        self.engine = start(models[0], kv_tokens=320, max_running=4, max_step_tokens=48)
        self.sender = None
        self.paused, self.asleep, self.whole = False, set(), True
        self.weights_of = [0]  # By version.
        self.requests, self.may_fail, self.kept_kv = [], set(), set()

    @property
    def unfinished(self):
        return {request for request, _ in self.requests if not request.done()}

    @rule(prompt=PROMPTS, params=PARAMS)
    def submit(self, prompt, params):
        self.requests.append((self.engine.submit(prompt, params), params))

    @rule(prompt=PROMPTS, params=PARAMS)
    def generate_and_score(self, prompt, params):
        if self.paused or self.asleep or not self.whole:
            with pytest.raises(EngineStateError):
                self.engine.generate([prompt], params)
            return
        rollouts = self.engine.generate([prompt], params)
        assert trace(rollouts) == trace(
            self.references[self.weights_of[-1]].generate([prompt], params)
        )
        assert (
            self.engine.logprob([prompt], [rollouts[0].token_ids])[0].logprobs
            == rollouts[0].logprobs
        )

    @rule(mode=st.sampled_from(["keep", "wait", "abort"]))
    def pause(self, mode):
        try:
            self.engine.pause(mode)
        except EngineStateError:
            assert mode == "wait"
            assert self.asleep or not self.whole
        else:
            self.paused = True
            assert mode != "abort" or not self.unfinished

    @rule()
    def resume(self):
        self.engine.resume()
        self.paused = False

    @precondition(lambda self: self.requests)
    @rule(pick=st.integers(0, 99), everything=st.booleans())
    def abort(self, pick, everything):
        request, _ = self.requests[pick % len(self.requests)]
        self.engine.abort() if everything else request.abort()
        request.exception(timeout=60)

    @rule(level=st.sampled_from([1, 1, 2]))
    def sleep(self, level):
        self.engine.sleep(level)
        self.asleep, self.whole = set(TAGS), self.whole and level == 1

    @rule(tags=st.sets(st.sampled_from(sorted(TAGS))))
    def wake(self, tags):
        self.engine.wake(*tags)
        self.asleep -= tags or TAGS

    @rule(
        which=WHICH,
        keep_kv=st.booleans(),
        remote=st.booleans(),
        fail_after=st.sampled_from([None, None, 0, 9]),
    )
    def update(self, which, keep_kv, remote, fail_after):
        def stream():
            for count, pair in enumerate(self.models[which].named_parameters()):
                if count == fail_after:
                    raise ZeroDivisionError
                yield pair

        if remote and not self.sender:
            self.sender = WeightSender(self.engine.listen(), transport="gloo", bucket_bytes=16384)
        send = self.sender.send if remote else self.engine.update_weights
        options = {"in_flight": "keep_kv" if keep_kv else "recompute"}
        if "weights" in self.asleep:
            with pytest.raises(EngineStateError, match="asleep"):
                send(stream(), **options)
        elif fail_after is None:
            self.kept_kv |= self.unfinished if keep_kv else set()
            assert send(stream(), **options) == len(self.weights_of)
            self.weights_of.append(which)
            self.whole = True
        else:
            with pytest.raises(ZeroDivisionError):
                send(stream(), **options)
            self.whole &= fail_after == 0

    @rule(which=WHICH)
    def refused_update(self, which):
        with pytest.raises(WeightError):
            self.engine.update_weights(self.models[which].state_dict() | {"lm_head.weight": None})

    @rule(which=WHICH)
    def mend(self, which):
        self.wake(set())
        self.resume()
        if not self.whole:
            self.update(which, keep_kv=False, remote=False, fail_after=None)

    @invariant()
    def the_state_is_as_modelled(self):
        stats = self.engine.stats()
        assert (stats["paused"], stats["asleep"]) == (self.paused, bool(self.asleep))
        assert (stats["missing_weights"] == 0) == self.whole
        assert stats["version"] == self.engine.version == len(self.weights_of) - 1

    def teardown(self):
        with self.engine:
            if self.sender:
                self.sender.close()
            self.mend(0)
            for request, params in self.requests:
                if request.exception(timeout=60):
                    assert request in self.may_fail
                elif request not in self.kept_kv:
                    for rollout in request.result():
                        self.check_each_version(rollout, params)
            assert self.engine.stats()["kv_tokens_used"] == 0
            self.generate_and_score(random_ids(200)[:130], SamplingParams(seed=0, max_tokens=5))

    def check_each_version(self, rollout, params):
        assert rollout.finish_reason == "abort" or len(rollout.token_ids) == params.max_tokens
        assert rollout.versions == sorted(rollout.versions)
        for version in set(rollout.versions):
            first, count = rollout.versions.index(version), rollout.versions.count(version)
            rest = replace(params, n=1, first_sample=rollout.sample_index, max_tokens=count)
            prompt, some = (
                rollout.prompt_ids + rollout.token_ids[:first],
                slice(first, first + count),
            )
            wanted = self.references[self.weights_of[version]].generate([prompt], rest)
            assert trace(wanted) == [(rollout.token_ids[some], rollout.logprobs[some])]


class EngineHistory(History):
    @precondition(lambda self: not self.paused and not self.asleep and self.whole)
    @rule(where=st.sampled_from([(ModelRunner, "forward"), (StepOutput, "wait")]))
    def fail_a_step(self, where):
        self.may_fail |= self.unfinished
        with mock.patch.object(*where, side_effect=MemoryError), pytest.raises(EngineStateError):
            self.engine.generate([random_ids(200)[:100]])


class PoolHistory(History):
    """A step that fails costs a pool a replica, and no request."""

    has_lost_one = False  # A request that sees several die is blamed for it.

    @precondition(lambda self: not self.has_lost_one)
    @rule()
    def lose_a_replica(self):
        self.has_lost_one = True
        processes(self.engine)[0].kill()
        wait_for(self.engine, lost_replicas=1)


def run_histories(kind, start, models, device, examples):
    options = {"prefix_cache": False, "cuda_graphs": False}
    with (
        open_engine(models[0], device, **options) as first,
        open_engine(models[1], device, **options) as second,
    ):
        run_state_machine_as_test(
            lambda: kind(models, (first, second), partial(start, device=device)),
            settings=settings(SEEDED, max_examples=examples, stateful_step_count=40),
        )


@pytest.mark.parametrize("speculation", [slow(None), "suffix", slow("model")])
def test_any_history_equals_a_new_engine(w0, w1, device, speculation, monkeypatch):
    drafter = w0 if speculation == "model" else speculation
    start = partial(open_speculating, drafter=drafter) if drafter else open_engine
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)  # A step stays in flight.
    run_histories(EngineHistory, start, (w0, w1), device, 10 if drafter else 20)


def test_any_history_with_recurrent_state(device, monkeypatch):
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)
    models = [variant_model("qwen3.5", seed) for seed in (0, 1)]
    run_histories(EngineHistory, open_speculating, models, device, 4)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("variant", "examples"), [("qwen3", 4), slow("qwen3.5", 3)])
def test_any_history_of_a_pool_equals_a_new_engine(variant, examples):
    models = [variant_model(variant, seed) for seed in (0, 1)]
    run_histories(PoolHistory, partial(open_pool, replicas=2), models, "cpu", examples)
