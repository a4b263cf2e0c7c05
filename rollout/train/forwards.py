"""The `forward` methods of an aligned model's modules.

Each module is still called as a module, so the hooks of DDP, FSDP and checkpointing all run.
"""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.models.layers import AnyBlock
from rollout.engine.models.layers.block import scaled, summed
from rollout.errors import ModelError, RequestError
from rollout.kernels.cuda.copies import upload
from rollout.kernels.tree import PrefixTree
from rollout.sampling.logprobs import head_values
from rollout.train.arguments import check_arguments, check_boundaries
from rollout.train.arithmetic import Arithmetic
from rollout.train.forward_context import TrainingContext, as_on_the_engine
from rollout.train.fusion import ModuleWeights, Unfused, embedding_table
from rollout.train.gradients import Exact
from rollout.train.head import Scored, head_report
from rollout.train.packing import find_sequences
from rollout.weights.names import plain_name

MARK = "_rollout_aligned"


@dataclass(frozen=True)
class Aligned:
    """What each aligned module holds under the name `MARK`."""

    arithmetic: Arithmetic
    weights: ModuleWeights  # The block's; the decoder's last norm's; the whole model's head's.
    block: AnyBlock | None
    replaced: Any  # The `forward` that the instance had of its own, if any.


def embedding_and_norm(text: Any) -> tuple[Any, Any]:
    """A decoder's first and last module, whatever its family calls them. Either may be None."""
    by_name = {plain_name(f"model.{name}"): each for name, each in text.named_children()}
    return by_name.get("model.embed_tokens"), by_name.get("model.norm")


def causal_lm(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    labels: Tensor | None = None,
    *,
    logits_to_keep: int | Tensor = 0,
    scored: Scored | None = None,
    **options: Any,
) -> Any:
    """With `scored`, it returns a `Report` and the hidden states that it is of."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    aligned = getattr(self, MARK)
    head, scale = (
        partial(_call_as, self.lm_head, _head, aligned),
        aligned.arithmetic.model.logit_scale,
    )
    as_tuple = options.pop("return_dict", True) is False
    if labels is not None and getattr(self.config, "output_router_logits", False):
        options.setdefault("output_router_logits", True)  # The loss would have a term from them.
    inputs = (input_ids, attention_mask, position_ids, past_key_values, inputs_embeds)
    named_by_loss = () if labels is None else inspect.signature(self.loss_function).parameters
    for_loss = {name: options.pop(name) for name in named_by_loss if name in options}
    hidden = self.model(*inputs, **options).last_hidden_state
    if scored is not None:
        hidden = hidden[0].index_select(0, upload(scored.rows, hidden.device))
        return head(scaled(hidden, scale), scored), hidden
    kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    logits, loss = head(scaled(hidden[:, kept], scale), None), None
    if labels is not None:
        loss = self.loss_function(logits, labels, logits.shape[-1], **for_loss)
    output = CausalLMOutputWithPast(loss=loss, logits=logits)
    return output.to_tuple() if as_tuple else output


def value_model(
    self: Any, *inputs: Any, rows: NDArray[np.int64] | None = None, **options: Any
) -> Any:
    """The scalar head's output at each of the `rows`."""
    if rows is None:
        raise RequestError("an aligned reward or value model runs by train.value alone")
    hidden = self.model(*inputs, **options).last_hidden_state[0]
    chosen = hidden.index_select(0, upload(rows, hidden.device))
    return _call_as(self.score, _scalar_head, getattr(self, MARK), chosen)


def multimodal(self: Any, *inputs: Any, **options: Any) -> Any:
    """The towers are left out, so the text model refuses their inputs by name."""
    return self.language_model(*inputs, **options)


def decoder(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    *,
    tree: PrefixTree | None = None,
    experts: NDArray[np.int32] | None = None,
    **options: Any,
) -> Any:
    """The hidden state of a padding token is zero. With a `tree`, the inputs are its rows."""
    from transformers.modeling_outputs import BaseModelOutputWithPast

    as_tuple = options.pop("return_dict", True) is False
    check_arguments(self, options | {"past_key_values": past_key_values})
    if (input_ids is None) == (inputs_embeds is None):
        raise RequestError("pass exactly one of input_ids and inputs_embeds")

    # Gemma's embedding module has a factor inside, which we apply after the rounding instead.
    # Embeddings that a caller made with that module have it already.
    embedding, norm = embedding_and_norm(self)
    has_factor = any(hasattr(each, "embed_scale") for each in embedding.modules())
    aligned, embedded = getattr(self, MARK), inputs_embeds
    if embedded is None:
        embedded = _call_as(embedding, _embed, aligned, input_ids)
    (rows, length, width), device = embedded.shape, embedded.device
    real = None
    if tree is None:
        indices, lengths = find_sequences((rows, length), attention_mask, position_ids)
        check_boundaries(options, lengths)
        real = upload(indices, device) if len(indices) < rows * length else None
        tree = PrefixTree.packed(lengths)
    hidden = embedded.flatten(0, 1) if real is None else embedded.flatten(0, 1)[real]
    arithmetic = aligned.arithmetic
    with as_on_the_engine(device):
        context = arithmetic.context(tree, device, experts)
    hidden = hidden.to(arithmetic.dtype(device))
    if inputs_embeds is None or not has_factor:
        hidden = arithmetic.model.scaled_embeddings(hidden)
    for layer in self.layers:
        hidden = layer(hidden, context=context, stored=_adapter_dtypes(layer))
    hidden = _call_as(norm, _norm, aligned, hidden)
    if real is not None:
        hidden = hidden.new_zeros(rows * length, width).index_copy(0, real, hidden)
    output = BaseModelOutputWithPast(last_hidden_state=hidden.view(rows, length, width))
    return output.to_tuple() if as_tuple else output


def block(self: Any, hidden: Tensor, *, context: Callable[..., Any], stored: set[str]) -> Tensor:
    """`stored` is what `_adapter_dtypes` gave before the module's hooks ran."""
    aligned = getattr(self, MARK)
    if aligned.arithmetic.merges and stored != _adapter_dtypes(self):
        warnings.warn(
            "mixed precision rounds this LoRA adapter before it is merged, and the engine merges "
            "it unrounded, so their logprobs differ; store the model in that precision instead",
            stacklevel=1,
        )

    def run(hidden: Tensor) -> Tensor:
        with as_on_the_engine(hidden.device):
            weights, rows = _inputs(self, aligned, hidden)
            return summed(*aligned.block(rows, None, context(weights)))

    # Earlier releases of transformers checkpoint in `__call__`, and later ones in the `forward`
    # that this one stands in for.
    is_wanted = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
    if is_wanted and type(self).__call__ is torch.nn.Module.__call__:
        checkpointed: Tensor = self._gradient_checkpointing_func(run, hidden)
        return checkpointed
    return run(hidden)


def _adapter_dtypes(layer: Any) -> set[str]:
    return {str(each.dtype) for name, each in layer.named_parameters() if "lora_" in name}


def _call_as(module: Any, forward: Callable[..., Any], aligned: Aligned, *inputs: Any) -> Any:
    """Calls the module, hooks and all, with this `forward` set for the one call. It cannot stay
    set: transformers resets every norm's `forward` whenever it looks for faster kernels."""
    own = vars(module).get("forward")
    vars(module)["forward"] = partial(forward, module, aligned)
    try:
        return module(*inputs)
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def _embed(module: Any, aligned: Aligned, ids: Tensor) -> Tensor:
    table = embedding_table(module, merge=aligned.arithmetic.merges)
    inner = next(each for each in module.modules() if isinstance(each, torch.nn.Embedding))
    return torch.nn.functional.embedding(ids.to(table.device), table, inner.padding_idx)


def _norm(module: Any, aligned: Aligned, hidden: Tensor) -> Tensor:
    with as_on_the_engine(hidden.device):
        weights, rows = _inputs(module, aligned, hidden)
        context = TrainingContext(aligned.arithmetic.backend(rows.device), weights)
        return context.add_rms_norm(rows, None, aligned.arithmetic.model.norm)[0]


def _head(module: Any, aligned: Aligned, hidden: Tensor, scored: Scored | None) -> Any:
    with as_on_the_engine(hidden.device):
        backend, head = aligned.arithmetic.backend(hidden.device), aligned.arithmetic.model.head
        weights, rows = _inputs(module, aligned, hidden)
        cap, limit = aligned.arithmetic.model.logit_cap, aligned.arithmetic.vocab_limit
        if scored is not None:
            (parameter,) = weights[head.name].parameters
            return head_report(backend, scored, cap, limit, rows, head, parameter)
        logits = TrainingContext(backend, weights).logits(rows, head)
        if cap is not None:
            logits = Exact.apply(
                lambda x: backend.soft_cap(x.clone(), cap), lambda x: (x / cap).tanh() * cap, logits
            )
        if limit is not None:
            is_padding = torch.arange(logits.shape[1], device=logits.device) >= limit
            logits = logits.masked_fill(is_padding, -torch.inf)
        return logits.unflatten(0, hidden.shape[:-1])


def _scalar_head(module: Any, aligned: Aligned, hidden: Tensor) -> Any:
    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        backend = aligned.arithmetic.backend(x.device)
        return head_values(
            backend, x, weight.to(x.dtype), bias if bias is None else bias.to(x.dtype)
        )

    def formula(x: Tensor, *weights: Tensor) -> Tensor:
        return torch.nn.functional.linear(x.float(), *(each.float() for each in weights))[:, 0]

    with as_on_the_engine(hidden.device):
        weights, rows = _inputs(module, aligned, hidden)
        return Exact.apply(kernel, formula, rows, *(x.parameters[0] for x in weights.values()))


def _inputs(module: Any, aligned: Aligned, hidden: Tensor) -> tuple[dict[str, Unfused], Tensor]:
    """The module's weights, and `hidden` as rows that the kernels take."""
    dtype = aligned.arithmetic.dtype(hidden.device)
    if hidden.dtype not in (dtype, torch.float32):
        raise ModelError(
            f"the model is aligned for {dtype}, but {aligned.weights.name} was given "
            f"{hidden.dtype}; let mixed precision, train.align and the Engine have one dtype"
        )
    rows = hidden.flatten(0, -2).to(dtype).contiguous()
    return aligned.weights.bind(module, rows, merge=aligned.arithmetic.merges), rows
