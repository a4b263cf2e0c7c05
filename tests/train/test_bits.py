"""An aligned model gives the sampler's bits, whatever the batch looks like."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollout import SamplingParams, to_batch, train
from tests.tiny import SMOL, open_engine, random_ids, slow, tiny_model
from tests.variants import VARIANTS
from tests.weights.actors import lora_model

PROMPTS = [random_ids(length) for length in (1, 15, 64, 65, 509)]
FAMILIES = {
    "qwen3": {},
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 70},
    "qwen2": {},
    **dict(VARIANTS[each] for each in ("qwen3-moe", "mixtral", "granitemoe", "gemma3", "phi3")),
    **dict([VARIANTS["qwen3.5-moe"]]),
}


def trainer_bits(model, rollouts, size, temperature=1.0):
    groups = (rollouts[start : start + size] for start in range(0, len(rollouts), size))
    return [
        each
        for some in groups
        for each in train.logprob(
            model,
            [r.prompt_ids for r in some],
            [r.token_ids for r in some],
            temperature=temperature,
        )
    ]


def assert_equal_through_training(model, engine, prompts, temperatures=(1.0, 0.7, 0.0)):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, seen = torch.optim.AdamW(trained, lr=1e-4), []
    for temperature in temperatures:
        params = SamplingParams(n=2, seed=0, max_tokens=7, temperature=temperature)
        rollouts = engine.generate(prompts, params)
        for size in (1, 3, len(rollouts)):
            logprobs = trainer_bits(model, rollouts, size, temperature)
            assert [each.tolist() for each in logprobs] == [each.logprobs for each in rollouts]
        seen.append(engine.logprob([[5]], [[6]])[0].logprobs[0])
        torch.cat(logprobs).mean().backward()
        optimizer.step(), optimizer.zero_grad()
        engine.update_weights(model)
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    "dtype", [slow("float32"), pytest.param("bfloat16", marks=pytest.mark.gate)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_before_and_after_optimiser_steps(family, dtype, device):
    model = train.align(tiny_model(0, family, **FAMILIES[family]), dtype=dtype).to(device)
    with open_engine(model, device, dtype=dtype, cuda_graphs=dtype == "bfloat16") as engine:
        assert_equal_through_training(model, engine, PROMPTS)


@pytest.mark.gate
def test_with_lora_and_under_autocast(device):
    model = train.align(lora_model(0).to(device))
    with open_engine(model, device) as engine, torch.autocast(device, torch.bfloat16):
        assert_equal_through_training(model, engine, PROMPTS[:3])


@pytest.mark.slow
@pytest.mark.hub
def test_the_real_model(device):
    model = train.align(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(device))
    with open_engine(SMOL, device) as engine:
        prompts = ["Once", "Explain photosynthesis. " * 17]
        assert_equal_through_training(model, engine, prompts, (1.0, 0.6))


@pytest.mark.gate
def test_entropy_and_odd_lengths(engine, device):
    model = train.align(tiny_model().to(device))
    prompts, completions = [[3], [4], [5, 6], PROMPTS[3]], [[7], [], [8], random_ids(300)]
    scores = engine.logprob(prompts, completions, temperature=1.3, entropy=True)
    with torch.inference_mode():
        results = train.logprob(model, prompts, completions, temperature=1.3, entropy=True)
    assert [each.tolist() for each in results[0]] == [each.logprobs for each in scores]
    assert [each.tolist() for each in results[1]] == [each.entropy for each in scores]
    assert train.logprob(model, [], []) == []
    train.logprob(model, [[1]], [[]])[0].sum().backward()
    assert all(not each.grad.any() for each in model.parameters())


@pytest.mark.gate
def test_padded_and_packed_batches_give_the_same_logits(engine, device):
    model = train.align(tiny_model().to(device))
    rollouts = engine.generate(PROMPTS[:4], SamplingParams(seed=0, max_tokens=5))
    right = to_batch(rollouts, pad_id=0).to(device)
    lengths, mask = right.attention_mask.sum(1).tolist(), right.attention_mask.bool()
    alone = [model(right.input_ids[row, None, :n]).logits[0] for row, n in enumerate(lengths)]
    expected = torch.cat(alone)
    assert expected.dtype == torch.float32
    assert torch.equal(model(right.input_ids, right.attention_mask).logits[mask], expected)
    assert torch.equal(model(right.input_ids).logits[mask], expected)

    left = torch.zeros_like(right.input_ids).masked_scatter(mask.flip(1), right.input_ids[mask])
    for positions in (None, mask.flip(1).cumsum(1) - 1):
        logits = model(left, mask.flip(1), positions).logits
        assert torch.equal(logits[mask.flip(1)], expected)
    last = model(left, mask.flip(1), logits_to_keep=2).logits
    assert torch.equal(last, logits[:, -2:])

    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    assert torch.equal(model(right.input_ids[mask][None], None, positions).logits[0], expected)
