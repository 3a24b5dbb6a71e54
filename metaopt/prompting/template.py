"""Turns texts into token sequences that have room for a prompt and hold exactly one mask."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SLOTS = ("{text}", "{prompt}", "{mask}")


class Tokens(NamedTuple):
    """Sequences, padded on the right. `ids` is `[rows, width]`, and the rest are `[rows]`."""

    ids: Tensor
    lengths: Tensor
    prompt_at: Tensor
    mask_at: Tensor


def tokenize(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Plain text's tokens. In it, the spelling of a special token is just some characters."""
    tokens: list[list[int]] = tokenizer(
        list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False
    )["input_ids"]
    # SentencePiece holds the mask among its ordinary pieces too.
    return [
        [tokenizer.unk_token_id if t == tokenizer.mask_token_id else t for t in own]
        for own in tokens
    ]


def _literal_tokens(tokenizer: Any, literal: str, follows_slot: bool) -> list[int]:
    """Those of a template's own words, which may name special tokens such as `[SEP]`."""
    if tokenizer.mask_token in literal:
        raise ValueError(f"template must mark the mask as {{mask}}, not {tokenizer.mask_token}")
    alone, word, joined = tokenizer([literal, "a", "a" + literal], add_special_tokens=False)[
        "input_ids"
    ]
    # On its own, SentencePiece would put a space in front of a full stop.
    tokens: list[int] = (
        joined[len(word) :] if follows_slot and joined[: len(word)] == word else alone
    )
    return tokens


class Template:
    """A pattern such as `"{text}. {prompt} Topic is {mask}."`, inside the model's special tokens.

    A text that does not fit in `max_length` loses its end. Nothing else is ever cut.
    """

    def __init__(self, tokenizer: Any, pattern: str, prompt_length: int, max_length: int) -> None:
        if any(pattern.count(slot) != 1 for slot in _SLOTS):
            raise ValueError(f"template must hold each of {', '.join(_SLOTS)} once: {pattern!r}")
        self.tokenizer = tokenizer
        self._prompt_length, self._max_length = prompt_length, max_length

        # Byte-level tokenizers make a space a part of the next word, so it goes with the slot.
        pieces = re.split(r"\s*(\{(?:text|prompt|mask)\})", pattern)
        self._slots = pieces[1::2]
        self._literals = [
            _literal_tokens(tokenizer, own, i > 0) for i, own in enumerate(pieces[::2])
        ]
        self._text_prefix = " " if re.search(r"\s\{text\}", pattern) else ""
        framed = tokenizer(tokenizer.mask_token)["input_ids"]
        middle = framed.index(tokenizer.mask_token_id)
        self._literals[0] = framed[:middle] + self._literals[0]
        self._literals[-1] = self._literals[-1] + framed[middle + 1 :]

        fixed = sum(map(len, self._literals)) + prompt_length + 1
        self._text_length = max_length - fixed
        if self._text_length < 1:
            raise ValueError(
                f"the template and the prompt take {fixed} tokens, which leaves a text no room "
                f"within the maximum length of {max_length}"
            )

    def __call__(self, texts: Sequence[str], *, with_prompt: bool, device: torch.device) -> Tokens:
        pad = self.tokenizer.pad_token_id or 0
        fillings = {
            "{prompt}": [pad] * self._prompt_length if with_prompt else [],
            "{mask}": [self.tokenizer.mask_token_id],
        }
        rows, places = [], []
        for text in tokenize(self.tokenizer, [self._text_prefix + text for text in texts]):
            fillings["{text}"] = text[: self._text_length]
            row, starts = list(self._literals[0]), {}
            for slot, literal in zip(self._slots, self._literals[1:], strict=True):
                starts[slot] = len(row)
                row += fillings[slot] + literal
            rows.append(row)
            places.append((len(row), starts["{prompt}"], starts["{mask}"]))
        # Engines plan once for each shape, so there should be few.
        width = min(self._max_length, -(-max(map(len, rows)) // 8) * 8)
        ids, columns = (
            torch.tensor(values, device="cpu").to(device, non_blocking=True)
            for values in ([row + [pad] * (width - len(row)) for row in rows], places)
        )
        return Tokens(ids, *columns.unbind(1))
