"""Tiny draft heads, saved as they are published, each with a plain reference of its definition."""

import copy
import json
import random
from unittest.mock import patch

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from rollout import train
from rollout.engine.drafting.head import DraftLengths
from rollout.engine.models.registry import build_model
from rollout.weights.sources import read_source
from tests.tiny import VOCAB, randomised
from tests.variants import variant_model


def widths(*choices):
    """Within it, each batch that is staged has one of these numbers of entries to a row."""
    rng = random.Random(0)

    def width(lengths, plan):
        return min(rng.choice(choices), lengths._most_entries // len(plan.rows))

    return patch.object(DraftLengths, "width", width)


def guessable_model(variant, seed=0, **settings):
    """Its logits follow mostly from the last token, as those of an untrained head do."""
    model = variant_model(variant, seed, **settings)
    model.get_input_embeddings().weight.data *= 1 if model.config.tie_word_embeddings else 100
    return model


def good_head(model, spread=0.02, state_share=0.1):
    """It mostly passes the next token's embedding on to the policy's own last norm."""
    head, decoder = train.DraftHead(model), build_model(model.config.get_text_config())
    weights, generator = head.checkpoint(), torch.Generator().manual_seed(0)
    for name in ("layers.0.self_attn.o_proj.weight", "layers.0.mlp.down_proj.weight"):
        weights[name].copy_(torch.randn(weights[name].shape, generator=generator) * spread)
    same = torch.eye(decoder.width) / 2
    weights["fc.weight"].copy_(torch.cat((same, same * state_share), 1))
    (gain,) = (each.load() for each in read_source(model) if each.name == decoder.norm.weight.name)
    weights["norm.weight"].copy_((gain + decoder.norm.offset) * decoder.logit_scale)
    return head


class Mtp:
    """A Qwen3.5 checkpoint with the layer, which is transformers' own decoder layer."""

    def __init__(self, folder, variant):
        self.policy, self.folder = variant_model(variant), folder
        self.speculation, self.ids = "mtp", torch.arange(VOCAB)
        inner, width = self.policy.model, self.policy.config.hidden_size
        self.own = own = torch.nn.Module()
        own.layers = torch.nn.ModuleList([copy.deepcopy(inner.layers[1])])
        own.fc = torch.nn.Linear(2 * width, width, bias=False)
        own.norm, own.pre_fc_norm_embedding, own.pre_fc_norm_hidden = (
            copy.deepcopy(inner.norm) for _ in range(3)
        )
        randomised(own, 5)
        self.policy.save_pretrained(folder)
        tensors = {f"mtp.{name}": each for name, each in own.state_dict().items()}
        save_file(load_file(path := folder / "model.safetensors") | tensors, path)

    def first_states(self, ids):
        return self.policy.model(ids[None]).last_hidden_state[0]

    def run(self, states, next_ids):
        """Returns the last state, and its logits."""
        own, inner, count = self.own, self.policy.model, len(states)
        embeddings = own.pre_fc_norm_embedding(inner.embed_tokens(next_ids))
        x = own.fc(torch.cat((embeddings, own.pre_fc_norm_hidden(states)), 1))[None]
        angles = inner.rotary_emb(x, torch.arange(count).expand(3, 1, -1))
        mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
        x = own.norm(own.layers[0](x, position_embeddings=angles, attention_mask=mask))[0, -1]
        return x, self.policy.lm_head(x)


class Eagle3:
    """As the authors save one, or as the Speculators library does."""

    def __init__(self, folder, is_speculators):
        self.policy, self.speculation = variant_model("llama", num_hidden_layers=8), folder
        self.folder, self.norms_residual = self.policy, is_speculators
        generator, self.taps = torch.Generator().manual_seed(0), [2, 4, 5]
        self.ids = torch.randperm(VOCAB, generator=generator)[:100].sort().values
        layer = "layers.0" if is_speculators else "midlayer"
        shapes = {
            "fc": (64, 192), "lm_head": (100, 64), "norm": (64,), "embed_tokens": (VOCAB, 64),
            "@.hidden_norm": (64,), "@.input_layernorm": (64,), "@.post_attention_layernorm": (64,),
            "@.self_attn.q_proj": (64, 128), "@.self_attn.k_proj": (32, 128),
            "@.self_attn.v_proj": (32, 128), "@.self_attn.o_proj": (64, 64),
            "@.mlp.gate_proj": (80, 64), "@.mlp.up_proj": (80, 64), "@.mlp.down_proj": (64, 80),
        }  # fmt: skip
        self.weights = {
            name: torch.randn(shape, generator=generator) * shape[-1] ** -0.5 + (len(shape) == 1)
            for name, shape in shapes.items()
        }
        tensors = {f"{n.replace('@', layer)}.weight": each for n, each in self.weights.items()}
        tensors["d2t"] = self.ids - torch.arange(100)
        tensors["t2d"] = torch.isin(torch.arange(VOCAB), self.ids)
        config = {
            "model_type": "llama", "hidden_size": 64, "intermediate_size": 80, "rms_norm_eps": 1e-5,
            "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1,
            "vocab_size": VOCAB, "rope_theta": 500.0, "max_position_embeddings": 16,
        }  # fmt: skip
        if is_speculators:
            self.taps = [0, 3, 7]
            config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
            config["eagle_aux_hidden_state_layer_ids"] = self.taps
            save_file(tensors, folder / "model.safetensors")
        else:
            config["architectures"] = ["LlamaForCausalLM"]
            del tensors["embed_tokens.weight"]
            self.weights["embed_tokens"] = self.policy.model.embed_tokens.weight
            torch.save(tensors, folder / "pytorch_model.bin")
        (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": 100}))

    def first_states(self, ids):
        streams = self.policy(ids[None], output_hidden_states=True).hidden_states
        return torch.cat([streams[tap][0] for tap in self.taps], 1) @ self.weights["fc"].T

    def run(self, states, next_ids):
        def norm(x, name):
            return F.rms_norm(x, [64], self.weights[name], 1e-5)

        def linear(x, name):
            return x @ self.weights[name].T

        def rotated(x):
            angles = torch.arange(len(states))[:, None] / 500 ** (torch.arange(16) / 16)
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(1), angles)
            return torch.cat((turned.real, turned.imag), -1)

        normed = norm(states, "@.hidden_norm")
        both = torch.cat(
            (norm(self.weights["embed_tokens"][next_ids], "@.input_layernorm"), normed), 1
        )
        query, key, value = (linear(both, f"@.self_attn.{each}_proj") for each in "qkv")
        scores = rotated(query.view(-1, 2, 32).transpose(0, 1))[:, -1] @ rotated(key).T / 32**0.5
        x = linear((scores.softmax(-1) @ value).flatten(), "@.self_attn.o_proj")
        x = x + (normed if self.norms_residual else states)[-1]
        inner = norm(x, "@.post_attention_layernorm")
        inner = F.silu(linear(inner, "@.mlp.gate_proj")) * linear(inner, "@.mlp.up_proj")
        x = x + linear(inner, "@.mlp.down_proj")
        return x, linear(norm(x, "norm"), "lm_head")


@torch.no_grad()
def reference_logits(head, ids, drafts):
    """[len(drafts) + 1, the head's vocabulary]: after these ids, and then after each draft."""
    states, logits = head.first_states(torch.tensor(ids[:-1])), []
    for depth in range(len(drafts) + 1):
        state, own = head.run(states, torch.tensor([*ids[1:], *drafts[:depth]]))
        states = torch.cat((states, state[None]))
        logits.append(own)
    return torch.stack(logits)
