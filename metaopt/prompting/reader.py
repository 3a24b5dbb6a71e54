"""The frozen part of prompting: from strings to tensors, and from prompted tensors to outputs."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from metaopt._checks import check_count
from metaopt.ops.precision import no_autocast, working_dtype
from metaopt.prompting.frozen_lm import FrozenLM, copy_sharing
from metaopt.prompting.label_words import LabelWords, WordsByClass
from metaopt.prompting.template import Template, Tokens

_MOST_CACHED = 1 << 16
_TEXTS_AT_ONCE = 64


class Reading(NamedTuple):
    """What the language model makes of some prompted texts."""

    states: Tensor
    """The last hidden states at the masks."""
    scores: Tensor | None
    """`[texts, ways]`, by the label words: zero without any, and `None` if `ways` is unknown."""


class Reader:
    """A language model with its template, its label words and a cache of queries.

    It is no module, so that it stays out of its owner's parameters, checkpoints and training mode.
    Copies share the model's weights.
    """

    def __init__(
        self,
        masked_lm: Any,
        tokenizer: Any,
        label_words: WordsByClass | None,
        template: str,
        prompt_length: int,
        max_length: int | None,
    ) -> None:
        _check_masked_lm(masked_lm, tokenizer)
        limit = _length_limit(masked_lm, tokenizer)
        if max_length is not None:
            limit = min(limit, check_count("max_length", max_length))
        self.template = Template(tokenizer, template, prompt_length, limit)
        self.label_words = None if label_words is None else LabelWords(tokenizer, label_words)
        sample = self.template(["a b c"], with_prompt=False, device=masked_lm.device)
        self.lm = FrozenLM(masked_lm, sample, self.label_words.tokens if self.label_words else ())
        if self.label_words:
            self.label_words.to(self.device, self.dtype)
        self._queries: dict[str, Tensor] = {}
        self._versions: list[int] = []

    @property
    def device(self) -> torch.device:
        return self.lm.words.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the queries and the outputs, and never a half type."""
        return working_dtype(self.lm.embedding.weight)

    def queries(self, texts: Sequence[str]) -> Tensor:
        """Each text's state at the mask, without a prompt. It is computed once for each text."""
        versions = [param._version for param in self.lm.parameters()]
        if versions != self._versions:
            self._queries, self._versions = {}, versions
        missing = sorted((t for t in dict.fromkeys(texts) if t not in self._queries), key=len)
        fresh: dict[str, Tensor] = {}
        with torch.no_grad(), no_autocast(self.lm.words):
            for start in range(0, len(missing), _TEXTS_AT_ONCE):
                part = missing[start : start + _TEXTS_AT_ONCE]
                states = self.lm.states(self.template(part, with_prompt=False, device=self.device))
                fresh.update(zip(part, states, strict=True))
        found = [fresh[text] if text in fresh else self._queries[text] for text in texts]
        # Tasks draw texts at random, so evicting old ones would not raise the share of hits.
        if len(self._queries) < _MOST_CACHED:
            self._queries.update(fresh)
        return torch.stack(found).to(self.dtype)

    def word_rows(self, classes: Sequence[Hashable] | None) -> Tensor | None:
        """Where a task's classes are among the label words. Without those, only its size counts."""
        if self.label_words is not None:
            rows = torch.tensor(self.label_words.rows_of(classes), device="cpu")
            return rows.to(self.device, non_blocking=True)
        return None if classes is None else self.lm.words.new_zeros(len(classes))

    def read(self, tokens: Tokens, prompts: Tensor, word_rows: Tensor | None) -> Reading:
        states = self.lm.states(tokens, prompts)
        if word_rows is None:
            scores = None
        elif self.label_words is None:
            scores = torch.zeros_like(word_rows, dtype=self.dtype)
        else:
            logits = self.lm.word_logits(states).to(self.dtype)
            with no_autocast(logits):
                scores = self.label_words(logits, word_rows)
        return Reading(states.to(self.dtype), scores)

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """Follows `Module.to` and its like."""
        before = self.device, self.lm.embedding.weight.dtype
        self.lm._apply(function)  # type: ignore[no-untyped-call]
        if self.label_words is not None:
            self.label_words._apply(partial(without_half_types, function))  # type: ignore[no-untyped-call]
        if before != (self.device, self.lm.embedding.weight.dtype):
            self._queries = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_queries": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reader":
        twin = copy.copy(self)
        twin.lm, twin.label_words = copy_sharing((self.lm, self.label_words), self.lm, {})
        return twin


def without_half_types(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Applies a conversion, with float32 for a half type, in which small updates would vanish."""
    converted = function(tensor)
    is_half = converted.is_floating_point() and converted.element_size() < 4
    return tensor.to(converted.device, torch.float32) if is_half else converted


def _check_masked_lm(model: Any, tokenizer: Any) -> None:
    is_masked_lm = (
        isinstance(model, nn.Module)
        and getattr(model, "base_model", model) is not model
        and any(cls.__name__.endswith(("ForMaskedLM", "LMHeadModel")) for cls in type(model).mro())
        and not getattr(model.config, "is_decoder", False)
    )
    if not is_masked_lm:
        raise TypeError(
            "masked_lm must be an encoder as transformers.AutoModelForMaskedLM loads it, "
            f"not {type(model).__name__}"
        )
    if getattr(tokenizer, "mask_token_id", None) is None:
        raise ValueError("tokenizer must be the model's tokenizer, and have a mask token")
    if len(tokenizer) > (known := len(model.get_input_embeddings().weight)):
        raise ValueError(f"the tokenizer has {len(tokenizer)} tokens, but the model only {known}")


def _length_limit(model: Any, tokenizer: Any) -> int:
    limit: int = tokenizer.model_max_length
    if (positions := getattr(model.config, "max_position_embeddings", None) or 0) <= 0:
        return limit
    # RoBERTa and its relatives number the positions from after the padding index.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return min(limit, positions if padding is None else positions - padding - 1)
