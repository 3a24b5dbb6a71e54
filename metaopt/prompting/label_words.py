"""The hard verbalizer's table: which tokens stand for which class."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from metaopt.prompting.template import tokenize

Words: TypeAlias = str | Sequence[str]
WordsByClass: TypeAlias = Mapping[Any, Words] | Sequence[Words]


def word_tokens(tokenizer: Any, words: Words) -> list[list[int]]:
    """Each word's tokens, as they are spelled in the middle of a sentence."""
    listed = [words] if isinstance(words, str) else words
    if not isinstance(listed, Sequence) or not all(isinstance(word, str) for word in listed):
        raise TypeError(f"words must be a string or a list of strings, not {words!r}")
    if not listed or not all(word.strip() for word in listed):
        raise ValueError(f"words must not be empty: {words!r}")
    spelled = tokenize(tokenizer, [" " + word.strip() for word in listed])
    for word, tokens in zip(listed, spelled, strict=True):
        if not tokens or tokenizer.unk_token_id in tokens:
            raise ValueError(f"the tokenizer cannot spell the word {word!r}")
    # SentencePiece may give the space a token of its own, whose logit says nothing of the word.
    return [
        tokens[1:] if len(tokens) > 1 and not tokenizer.decode(tokens[:1]).strip() else tokens
        for tokens in spelled
    ]


class LabelWords(nn.Module):
    """Scores a class by the mean logit of its words, and a word by the mean logit of its tokens.

    Attributes:
        tokens: Every token of a label word, once. Only their logits are needed.
    """

    shares: Tensor

    def __init__(self, tokenizer: Any, label_words: WordsByClass) -> None:
        super().__init__()
        if isinstance(label_words, str | Set) or not len(label_words):
            raise ValueError(f"label_words must give the words of each class, not {label_words!r}")
        by_class = label_words if isinstance(label_words, Mapping) else dict(enumerate(label_words))
        self._rows = {label: row for row, label in enumerate(by_class)}
        spelled = [word_tokens(tokenizer, words) for words in by_class.values()]
        self.tokens = sorted({token for words in spelled for word in words for token in word})

        columns = {token: column for column, token in enumerate(self.tokens)}
        shares = torch.zeros(len(spelled), len(columns), dtype=torch.float64, device="cpu")
        for row, words in zip(shares, spelled, strict=True):
            for word in words:
                for token in word:
                    row[columns[token]] += 1 / (len(words) * len(word))
        self.register_buffer("shares", shares, persistent=False)

    def rows_of(self, classes: Iterable[Hashable] | None) -> list[int]:
        """Where these classes, or else all of them, are in the table."""
        if classes is None:
            is_numbered = all(isinstance(label, Integral) for label in self._rows)
            classes = range(len(self._rows)) if is_numbered else self._rows
        try:
            return [self._rows[label] for label in classes]
        except KeyError as error:
            raise ValueError(
                f"label_words has no entry for class {error.args[0]!r}; "
                f"its first classes are {list(self._rows)[:3]}"
            ) from None

    def forward(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Each text's scores for its `rows` of the table, from its logits of `tokens`."""
        return (logits @ self.shares.to(logits.dtype).T).gather(1, rows)
