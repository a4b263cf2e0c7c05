"""What every size of engine must answer alike."""

from rollout import SamplingParams
from tests.tiny import ids_of, random_ids
from tests.variants import variant_model

PROMPTS = [random_ids(5), random_ids(600), random_ids(600)[:530]]
OPTIONS = {"max_running": 16, "max_step_tokens": 512, "max_model_len": 1024}


def shardable(variant, seed=0, **more):
    if variant.startswith("qwen3-moe"):
        more = {"moe_intermediate_size": 32} | more
    return variant_model(variant, seed, **more)


def answers(engine, **settings):
    params = SamplingParams(**{"n": 3, "seed": 1, "max_tokens": 6, "top_logprobs": 2} | settings)
    rollouts = engine.generate(PROMPTS, params)
    reports = {"entropy": True, "logprob_token_ids": [each.top_ids for each in rollouts[:4]]}
    scores = engine.logprob(*ids_of(rollouts[:4]), adapter=params.adapter, **reports)
    assert scores[3].chosen_logprobs.tolist() == rollouts[3].top_logprobs.tolist()
    assert [each.logprobs for each in scores] == [each.logprobs for each in rollouts[:4]]
    return rollouts, scores
