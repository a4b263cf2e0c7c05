"""Samples, scores and trains on one case. It uses the released API only, so any tree can run it."""

import copy
import math
from dataclasses import replace

import numpy as np

from rollout import Engine, SamplingParams, train
from tests.golden.cases import CASES
from tests.golden.weights import portable_ids, with_portable_weights
from tests.variants import variant_model

# Eight tokens after these cross the end of a page (64), a sliding window (70) and a chunk (512).
LENGTHS = (1, 60, 66, 507)
# More siblings than a narrow item of decode attention holds, on two whole chunks and a part.
SHARED_LENGTH, SIBLINGS = 1030, 18
PLAIN = SamplingParams(n=2, seed=1, max_tokens=8)
FILTERS = [
    {"temperature": 0},
    {"temperature": 1.5, "top_k": 20},
    {"temperature": 0.6, "top_p": 0.9},
    {"min_p": 0.05},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "min_p": 0.01},
]
PENALTIES = [
    {"repetition_penalty": 1.3},
    {"frequency_penalty": 0.7, "presence_penalty": -4.1},
    {"logit_bias": {3: 4.5, 7: -math.inf}},
    {"logit_bias": {3: 9.0}, "stop_token_ids": [3], "min_tokens": 3},
    {"thinking_budget": 3, "thinking_tokens": (None, 9)},
]
REPORTS = {"top_logprobs": 5, "logprob_token_ids": [200, 0, 7]}
# Not the text, which is no part of the promise, nor `cached_tokens`, which depends on timing.
FIELDS = (
    "token_ids", "logprobs", "seed", "finish_reason", "top_ids", "top_logprobs", "chosen_logprobs",
    "mask", "forced", "experts", "entropy",
)  # fmt: skip
ADAPTERS = {
    "all": {"r": 4, "lora_alpha": 3, "target_modules": "all-linear"},
    "some": {"r": 16, "lora_alpha": 2, "target_modules": ["v_proj", "up_proj"], "use_rslora": True},
}


def run(name, device):
    """Returns the engine's fingerprint, and for each part of the workload its values by field."""
    case = CASES[name]
    base = with_portable_weights(variant_model(case.variant, **case.config)).to(device)
    adapters = {each: with_adapter(base, each) for each in ADAPTERS} if case.lora else {}
    policy, is_separate = adapters.get("all", base), case.lora == "adapter"
    options = {"kv_tokens": 8192, "max_running": 32, "max_adapters": 2 * is_separate}
    served = base if is_separate else policy
    with Engine(served, device=device, **options, **case.arithmetic) as engine:
        if is_separate:
            for each, model in adapters.items():
                engine.load_adapter(each, model)
        params = replace(
            PLAIN,
            adapter="all" if is_separate else None,
            return_experts="moe" in case.variant or case.variant == "mixtral",
        )
        rollouts = sample(engine, params)
        parts = {"weights": {"checksums": sorted(engine.checksums().items())}}
        parts |= {part: columns(some) for part, some in rollouts.items()}
        parts["scored"] = columns(score(engine, rollouts["plain"], params.adapter))
        fingerprint = engine.fingerprint
    train.align(policy, lora=case.lora or "merged", **case.arithmetic)
    return fingerprint, parts | {"trainer": trainer_logprobs(policy, rollouts)}


def with_adapter(base, name):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(copy.deepcopy(base), LoraConfig(**ADAPTERS[name]))
    return with_portable_weights(model, name)


def sample(engine, plain):
    shared = portable_ids("shared", SHARED_LENGTH, 256)
    prompts = [portable_ids(f"prompt {length}", length, 256) for length in LENGTHS]
    short = [portable_ids(f"short {nth}", 5 + nth, 256) for nth in range(5)]
    filtered = replace(plain, logprob_mode="filtered")
    requests = {
        "plain": (prompts, plain),
        "shared prefix": (
            [shared, shared[:600] + prompts[1]],
            [replace(plain, n=SIBLINGS, max_tokens=3), replace(plain, max_tokens=3)],
        ),
        "cached prefix": ([shared[:128], shared[:513]], replace(plain, seed=None, max_tokens=3)),
        "filters": (short, [replace(filtered, return_mask=True, **each) for each in FILTERS]),
        "penalties": (short, [replace(filtered, **each) for each in PENALTIES]),
        "reports": (
            short[:3],
            [
                replace(plain, logprob_mode=mode, temperature=0.7, top_k=4, **REPORTS)
                for mode in ("tempered", "raw", "filtered")
            ],
        ),
    }
    if engine.adapters:
        mixed = [replace(plain, adapter=name) for name in (None, *ADAPTERS)]
        requests["mixed adapters"] = prompts[:3], mixed
    return {part: engine.generate(*each, progress=False) for part, each in requests.items()}


def score(engine, rollouts, adapter):
    prompts, completions = ids_of(rollouts[::2])
    prompts, completions = [*prompts, [5]], [*completions, portable_ids("scored", 80, 256)]
    settings = {"temperature": 0.9, "entropy": True, "adapter": adapter, **REPORTS}
    return engine.logprob(prompts, completions, **settings)


def trainer_logprobs(model, rollouts):
    plain, filtered = rollouts["plain"][::2], rollouts["filters"]
    logprobs, entropies = train.logprob(model, *ids_of(plain), temperature=0.9, entropy=True)
    values = {"logprobs": logprobs, "entropy": entropies}
    values["masked"] = train.logprob(model, *ids_of(filtered), masks=[r.mask for r in filtered])
    if filtered[0].experts is not None:  # Each sibling's route, forced on the other's tokens.
        swapped = [filtered[nth ^ 1].experts for nth in range(len(filtered))]
        values["replayed"] = train.logprob(model, *ids_of(filtered), experts=swapped)
    return {name: [each.tolist() for each in tensors] for name, tensors in values.items()}


def ids_of(rollouts):
    return [each.prompt_ids for each in rollouts], [each.token_ids for each in rollouts]


def columns(results):
    """Each field that some result has, as plain lists. A Python float holds a float32 exactly."""
    found = {name: [getattr(each, name, None) for each in results] for name in FIELDS}
    return {
        name: [plain_value(each) for each in values]
        for name, values in found.items()
        if any(each is not None for each in values)
    }


def plain_value(value):
    if value is None or isinstance(value, str | int):
        return value
    return [np.asarray(each).tolist() for each in value]
