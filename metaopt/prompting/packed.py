"""Runs the layers of BERT and its close relatives on texts laid end to end, without padding.

Everything but attention treats tokens one by one, so it takes them all in one matrix. Equally long
texts attend together. The last layer computes only what the masks' own rows need.
"""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from metaopt.ops.precision import no_autocast, working_dtype


class _Layer(NamedTuple):
    query: Callable[[Tensor], Tensor]
    key: Callable[[Tensor], Tensor]
    value: Callable[[Tensor], Tensor]
    merge: Callable[[Tensor], Tensor]
    attention_norm: Callable[[Tensor], Tensor]
    widen: Callable[[Tensor], Tensor]
    activate: Callable[[Tensor], Tensor]
    narrow: Callable[[Tensor], Tensor]
    output_norm: Callable[[Tensor], Tensor]


_BERT = (
    "encoder.layer",
    "attention.self.query attention.self.key attention.self.value "
    "attention.output.dense attention.output.LayerNorm "
    "intermediate.dense intermediate.intermediate_act_fn output.dense output.LayerNorm",
)
_DISTILBERT = (
    "transformer.layer",
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.activation ffn.lin2 output_layer_norm",
)
_LAYOUTS = {
    "bert": _BERT,
    "camembert": _BERT,
    "distilbert": _DISTILBERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
}
"""Where each type of model keeps its layers, and where a layer keeps the parts of `_Layer`."""


def can_pack(config: Any) -> bool:
    return (
        config.model_type in _LAYOUTS
        and not getattr(config, "is_decoder", False)
        and getattr(config, "position_embedding_type", "absolute") == "absolute"
    )


def packed_states(encoder: Any, embeddings: Tensor, lengths: Tensor, mask_at: Tensor) -> Tensor:
    """The last hidden state at each row's mask. It reads `lengths` on the host."""
    lengths, order = lengths.sort(stable=True)
    sizes = lengths.tolist()
    hidden = encoder.embeddings(input_ids=None, inputs_embeds=embeddings[order, : sizes[-1]])
    is_token = torch.arange(sizes[-1], device=lengths.device) < lengths[:, None]
    texts = [len(list(group)) for _, group in groupby(sizes)]
    tokens = [sum(group) for _, group in groupby(sizes)]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries = query.split(texts if len(query) == len(sizes) else tokens)
        groups = zip(texts, queries, key.split(tokens), value.split(tokens), strict=True)
        return torch.cat([_attend(encoder, count, *group) for count, *group in groups])

    mask_rows = lengths.cumsum(0) - lengths + mask_at[order]
    return _run_layers(encoder, hidden[is_token], mask_rows, attend)[order.argsort()]


def padded_states(encoder: Any, embeddings: Tensor, lengths: Tensor, mask_at: Tensor) -> Tensor:
    """The same with padding, so that no shape depends on a value."""
    count, longest = embeddings.shape[:2]
    hidden = encoder.embeddings(input_ids=None, inputs_embeds=embeddings)
    is_token = torch.arange(longest, device=lengths.device) < lengths[:, None, None, None]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _attend(encoder, count, query, key, value, is_token)

    mask_rows = torch.arange(count, device=lengths.device) * longest + mask_at
    is_batched = torch._C._are_functorch_transforms_active()  # not all fused attention allows that
    with sdpa_kernel(SDPBackend.MATH) if is_batched else nullcontext():
        return _run_layers(encoder, hidden.flatten(0, 1), mask_rows, attend)


def _run_layers(
    encoder: Any,
    hidden: Tensor,
    mask_rows: Tensor,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    where, parts = _LAYOUTS[encoder.config.model_type]
    layers = [_Layer(*attrgetter(*parts.split())(layer)) for layer in attrgetter(where)(encoder)]
    for remaining, layer in zip(reversed(range(len(layers))), layers, strict=True):
        key, value = layer.key(hidden), layer.value(hidden)
        if not remaining:
            hidden = hidden[mask_rows]
        hidden = layer.attention_norm(hidden + layer.merge(attend(layer.query(hidden), key, value)))
        hidden = layer.output_norm(hidden + layer.narrow(layer.activate(layer.widen(hidden))))
    return hidden


def _attend(
    encoder: Any, texts: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Attention within each of some equally long texts, whose tokens are the rows."""
    heads = encoder.config.num_attention_heads
    # On a CPU, attention's backward is four times slower in bfloat16 than in float32.
    dtype = working_dtype(query) if query.is_cpu else query.dtype
    queries, keys, values = (
        part.to(dtype).view(texts, -1, heads, part.shape[1] // heads).transpose(1, 2)
        for part in (query, key, value)
    )
    with no_autocast(query):
        mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
    return mixed.transpose(1, 2).reshape(query.shape).to(query.dtype)
