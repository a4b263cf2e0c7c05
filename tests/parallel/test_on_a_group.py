"""Tensor parallelism on the two processes of an FSDP2 trainer."""

import pytest

from rollout import EngineStateError, ModelError, RequestError
from tests.parallel.ranks import Rank
from tests.parallel.workload import OPTIONS, answers
from tests.processes import Child
from tests.tiny import classifier, open_engine, tiny_tokenizer
from tests.weights.actors import lora_model


def test_every_rank_makes_the_calls_and_gets_one_devices_answers(w0, w1, device, tmp_path):
    store, settings = tmp_path / "store", {"top_k": 9, "return_mask": True}
    with (
        Child(Rank, store, 0, device) as first,
        Child(Rank, store, 1, device) as second,
        open_engine(w0, device, tokenizer=tiny_tokenizer(), max_adapters=1, **OPTIONS) as alone,
    ):

        def both(*call):
            first.start(*call), second.start(*call)
            return [first.finish(), second.finish()]

        def refused(error, cause, call, seconds_call=None):
            first.start(*call), second.start(*seconds_call or call)
            for rank in (first, second):
                with pytest.raises(error, match=cause):
                    rank.finish()

        refused(ModelError, "max_running", ("open", {"max_running": 0}))
        assert both("open", {}) == [(True, "<e>")] * 2
        assert both("answers", settings) == [answers(alone, **settings)] * 2
        for version, (seed, model) in enumerate([(1, w1), (0, w0)], 1):
            both("call", "sleep", 2), both("call", "wake")
            assert both("update", seed, seed == 0) == [(version, version)] * 2
            alone.update_weights(model)
            assert both("answers", {}) == [answers(alone)] * 2
        # GPUs can hang if ranks launch the engine's collectives and the trainer's out of order.
        assert (both("broadcasts_amid_gathers"), both("steps_after_generate")) == ([0, 0], [0, 0])
        assert both("diagnose", 0) == [[]] * 2
        with open_engine(classifier("Token"), device) as critic:
            assert both("values", [1, 2], [3]) == [critic.value([1, 2], [3])] * 2
        assert both("load_adapter") == [{"a": alone.load_adapter("a", lora_model(0))}] * 2
        assert both("answers", {"adapter": "a"}) == [answers(alone, adapter="a")] * 2

        refused(RequestError, "outside the vocabulary", ("call", "generate", [[999]]))
        calls = [("call", "generate", [[token]]) for token in (1, 2)]
        refused(RequestError, "with other arguments", *calls)
        refused(
            RequestError, r"sleep\(\) and rank 1 called wake", ("call", "sleep"), ("call", "wake")
        )
        with pytest.raises(EngineStateError, match="rank 0 of the group alone"):
            second.call("call", "listen")

        second.start("answers", {})
        first.kill()
        with pytest.raises(EngineStateError, match="rank 0 has died"):
            second.finish()
        second.call("call", "close")
