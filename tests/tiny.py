"""Tiny models and a tiny tokenizer, and the comparisons that most tests make."""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rollout import Engine, SamplingParams

VOCAB = 272
BOS, EOS = 256, 257
WORDS = ["</", "an", "s>", "s>!"]  # Ids from 258 up. Below 256 there is one id per byte.
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny_config(family="qwen3", **settings):
    defaults = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    return AutoConfig.for_model(family, **defaults | settings)


def tiny_model(seed=0, family="qwen3", **settings):
    """No norm weight is 1 and no bias is 0, so that a mistake in any tensor shows."""
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(tiny_config(family, **settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5, generator=generator)
        else:
            parameter.data.normal_(0, 1.5 * parameter.shape[-1] ** -0.5, generator=generator)
    return model.eval()


def tiny_tokenizer():
    vocab = {symbol: at for at, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    vocab |= {symbol: 256 + at for at, symbol in enumerate(["<s>", "<e>", *WORDS])}
    inner = Tokenizer(models.BPE(vocab, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    template = "<s>{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    template += "{% if add_generation_prompt %}bot:{% endif %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="<e>", chat_template=template
    )


def scripted_model(successors, **settings):
    """After token `a` the likeliest, by far, is `successors[a]`."""
    model = tiny_model(hidden_size=VOCAB, num_hidden_layers=1, **settings)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.model.embed_tokens.weight.data.copy_(torch.eye(VOCAB))
    model.model.norm.weight.data.fill_(1)
    for token, successor in successors.items():
        model.lm_head.weight.data[successor, token] = 2
    return model


def open_engine(model, device="cpu", **options):
    return Engine(model, device=device, **{"kv_tokens": 8192, "max_running": 32} | options)


def random_ids(length, seed=0, vocab=VOCAB):
    return np.random.default_rng([length, seed]).integers(vocab, size=length).tolist()


def trace(rollouts):
    """Ids and logprobs. Python floats hold float32 exactly, so `==` compares every bit."""
    return [(each.token_ids, each.logprobs) for each in rollouts]


PROBE = [random_ids(5), random_ids(70), random_ids(130)], SamplingParams(n=2, seed=1, max_tokens=6)


def probe(engine):
    return trace(engine.generate(*PROBE))


def fresh_probe(model, device="cpu", **options):
    """What a new engine on these weights gives."""
    with open_engine(model, device, **{"cuda_graphs": False} | options) as engine:
        return probe(engine)


def exact_logprobs(model, prompt, completion, temperature=1.0):
    """transformers' log-softmax at each position of the completion, [tokens, vocabulary]."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + completion], device=model.device)).logits
    return (logits[0, len(prompt) - 1 : -1].float() / (temperature or 1)).log_softmax(-1).cpu()


def picked(logprobs, tokens):
    return logprobs[range(len(tokens)), tokens]


def advance(engine, steps):
    """Lets a paused engine take exactly this many steps, for a test that needs a known moment."""

    def run(core):
        core.resume()
        for _ in range(steps):
            core.step()
        core.pause("keep")

    engine._loop.call(run)
