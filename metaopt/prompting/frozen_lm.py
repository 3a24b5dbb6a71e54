"""A masked language model, reduced to what prompting reads: one state and a few logits a text."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metaopt.ops.frozen_linear import FrozenLinear
from metaopt.ops.precision import no_autocast
from metaopt.prompting.packed import can_pack, packed_states, padded_states
from metaopt.prompting.template import Tokens

_Copied = TypeVar("_Copied")
_CALL_TOKENS = 100
"""About how many tokens cost as much as one more call of a model on a CPU."""


def copy_sharing(value: _Copied, weights: nn.Module, memo: dict[int, Any]) -> _Copied:
    """A deep copy, in which the parameters of `weights` are frozen views of the same memory."""
    for param in weights.parameters():
        memo.setdefault(id(param), nn.Parameter(param.detach(), requires_grad=False))
    return copy.deepcopy(value, memo)


class FrozenLM(nn.Module):
    """Shares the weights of `masked_lm`, and leaves that model as it is.

    Each shortcut is taken only if it reproduces the model's own results on `sample`.

    Args:
        masked_lm: What `AutoModelForMaskedLM` loads.
        sample: One sequence.
        words: The tokens whose logits are needed.
    """

    words: Tensor

    def __init__(self, masked_lm: Any, sample: Tokens, words: Sequence[int]) -> None:
        super().__init__()
        model = copy_sharing(masked_lm, masked_lm, {}).eval()
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = FrozenLinear
        self.encoder = model.base_model
        self.register_buffer("words", sample.ids.new_tensor(words))

        sample = sample._replace(ids=sample.ids[:, : int(sample.lengths)])
        with torch.no_grad(), no_autocast(sample.ids):
            inputs = {"input_ids": sample.ids, "attention_mask": torch.ones_like(sample.ids)}
            output = self.encoder(**inputs, return_dict=True)
            state = output[0][0, sample.mask_at]
            self.width: int = state.shape[1]
            self._choose_encoding(sample, state)
            if words:
                logits = model(**inputs, return_dict=True).logits[0, sample.mask_at]
                self._choose_head(model, type(output), state, logits[:, self.words])

    @property
    def embedding(self) -> Any:
        return self.encoder.get_input_embeddings()

    def states(self, tokens: Tokens, prompts: Tensor | None = None) -> Tensor:
        """The last hidden state at each row's mask, with that row of `prompts` in its place."""
        inputs = self.encoder, self._embed(tokens, prompts), tokens.lengths, tokens.mask_at
        if not self.can_pad:
            return _bucketed_states(*inputs, spare_tokens=0)
        # Reading the lengths would stall an accelerator, and vmap forbids it.
        if tokens.ids.is_cpu and not torch._C._are_functorch_transforms_active():
            return (
                packed_states(*inputs)
                if self.is_packed
                else _bucketed_states(*inputs, _CALL_TOKENS)
            )
        return padded_states(*inputs) if self.is_packed else _called_states(*inputs)

    def word_logits(self, states: Tensor) -> Tensor:
        """The logits of `words` at these states."""
        logits: Tensor = self.head(inputs_embeds=states[:, None], return_dict=True).logits[:, 0]
        return logits if self.is_narrow else logits[:, self.words]

    def describe(self) -> str:
        """Which shortcuts are taken."""
        if self.can_pad and not self.words.is_cpu:
            texts = "padded together"
        elif self.is_packed:
            texts = "packed without padding"
        else:
            texts = f"batched by {'similar' if self.can_pad else 'equal'} length"
        if not len(self.words):
            return f"texts {texts}, no logits"
        return f"texts {texts}, {len(self.words) if self.is_narrow else 'all'} logits at the mask"

    def _choose_encoding(self, sample: Tokens, state: Tensor) -> None:
        def is_right(encode: Callable[..., Tensor], padding: int = 0) -> bool:
            def run() -> Tensor:
                tokens = sample._replace(ids=F.pad(sample.ids, (0, padding)))
                return encode(
                    self.encoder, self._embed(tokens, None), tokens.lengths, tokens.mask_at
                )

            return _gives(run, state)

        if not is_right(_called_states):
            raise ValueError(
                f"{type(self.encoder).__name__} does not treat inputs_embeds as it does input_ids, "
                "so it cannot take a soft prompt"
            )
        # Convolutions and Fourier transforms over the sequence ignore the attention mask.
        self.can_pad = is_right(_called_states, padding=2) and self._ignores_padding(sample)
        self.is_packed = can_pack(self.encoder.config) and is_right(packed_states)

    def _ignores_padding(self, sample: Tokens) -> bool:
        """Passes of one shape round alike, so this test stays sharp in a half type."""
        last = sample.lengths - 1

        def state(padding: int) -> Tensor:
            tokens = sample._replace(ids=F.pad(sample.ids, (0, 2), value=padding))
            return _called_states(self.encoder, self._embed(tokens, None), tokens.lengths, last)

        return torch.equal(state(0), state(int(sample.ids[0, sample.mask_at])))

    def _choose_head(self, model: Any, output_type: type, state: Tensor, logits: Tensor) -> None:
        for is_narrow in (True, False):
            self.is_narrow = is_narrow
            self.head = _head_of(model, output_type, self.words if is_narrow else None)
            if _gives(partial(self.word_logits, state), logits):
                return
        raise ValueError(
            f"the logits of {type(model).__name__} are not a function of each token's last hidden "
            "state, so it cannot score label words: leave label_words out"
        )

    def _embed(self, tokens: Tokens, prompts: Tensor | None) -> Tensor:
        embeddings: Tensor = self.embedding(tokens.ids)
        if prompts is None:
            return embeddings
        places = tokens.prompt_at[:, None] + torch.arange(prompts.shape[1], device=prompts.device)
        return embeddings.scatter(1, places[..., None].expand_as(prompts), prompts.to(embeddings))


def _called_states(encoder: Any, embeddings: Tensor, lengths: Tensor, mask_at: Tensor) -> Tensor:
    """One ordinary call of the encoder."""
    is_token = torch.arange(embeddings.shape[1], device=lengths.device) < lengths[:, None]
    hidden: Tensor = encoder(inputs_embeds=embeddings, attention_mask=is_token.long())[0]
    return hidden[torch.arange(len(hidden), device=lengths.device), mask_at]


def _bucketed_states(
    encoder: Any, embeddings: Tensor, lengths: Tensor, mask_at: Tensor, spare_tokens: int
) -> Tensor:
    """One call for each bucket of similar lengths. A new one must save over `spare_tokens`."""
    sizes, order = (part.tolist() for part in lengths.sort(descending=True, stable=True))
    buckets: list[tuple[int, list[int]]] = []
    for done, (size, row) in enumerate(zip(sizes, order, strict=True)):
        if not buckets or (buckets[-1][0] - size) * (len(sizes) - done) > spare_tokens:
            buckets.append((size, []))
        buckets[-1][1].append(row)
    states = [
        _called_states(encoder, embeddings[rows, :longest], lengths[rows], mask_at[rows])
        for longest, rows in buckets
    ]
    return torch.cat(states)[lengths.new_tensor(order).argsort()]


def _head_of(model: Any, output_type: type, words: Tensor | None) -> nn.Module:
    """`model` with an encoder that hands its input on, and a decoder of only `words` if given.

    Models name and compose their heads in many ways, and this needs to know none of them.
    """
    memo: dict[int, Any] = {}
    decoder = model.get_output_embeddings()
    if words is not None and isinstance(decoder, nn.Linear):
        memo[id(decoder)] = _NarrowDecoder(decoder, words)
    memo[id(model.base_model)] = _SkippedEncoder(model.base_model, output_type)
    head: nn.Module = copy_sharing(model, model, memo | {id(p): p for p in model.parameters()})
    return head


class _SkippedEncoder(nn.Module):
    def __init__(self, encoder: Any, output_type: type) -> None:
        super().__init__()
        self.embeddings = getattr(encoder, "embeddings", None)  # some heads read tied weights here
        self.output_type = output_type

    def forward(self, *_: object, inputs_embeds: Tensor, **__: object) -> object:
        return self.output_type(last_hidden_state=inputs_embeds)


class _NarrowDecoder(nn.Module):
    words: Tensor

    def __init__(self, decoder: nn.Linear, words: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = decoder.weight, decoder.bias
        self.register_buffer("words", words)

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias[self.words]
        return F.linear(hidden, self.weight[self.words], bias)


def _gives(shortcut: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        found = shortcut()
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    tolerance = max(2e-3, 8 * torch.finfo(expected.dtype).eps) * expected.norm()
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance)
