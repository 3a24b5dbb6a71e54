"""A prompt pool in front of a frozen language model: the model that `MetaPrompter` adapts."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from metaopt._capture import is_captured
from metaopt.data.tasks import Tasks
from metaopt.data.texts import checked_texts
from metaopt.nn.prompt_pool import PromptPool
from metaopt.prompting.label_words import Words, word_tokens
from metaopt.prompting.reader import Reader, Reading, without_half_types
from metaopt.prompting.template import Tokens

Inputs: TypeAlias = dict[str, Tensor]
Classes: TypeAlias = Sequence[Hashable] | None


class PromptedModel(nn.Module):
    """Its parameters and its state are the pool's alone. `prepare` makes its inputs."""

    def __init__(
        self, reader: Reader, pool_size: int, prompt_length: int, prompt_words: Words | None
    ) -> None:
        super().__init__()
        self.reader = reader
        embedding = reader.lm.embedding
        self.pool = PromptPool(
            embedding.weight.shape[1],
            pool_size,
            prompt_length,
            reader.lm.width,
            device=reader.device,
            dtype=reader.dtype,
        )
        candidates = torch.tensor(self._starting_tokens(prompt_words), device=reader.device)
        picks = torch.randint(len(candidates), (pool_size, prompt_length), device=reader.device)
        with torch.no_grad():
            self.pool.prompts.copy_(embedding(candidates[picks]))

    def prepare_tasks(self, tasks: Tasks) -> Tasks:
        """Tasks of strings, with this model's inputs in their place."""
        if not (isinstance(tasks, Tasks) and tasks.is_text):
            raise TypeError(f"tasks must be a metaopt.Tasks of strings, not {tasks!r:.60}")
        if tasks.device != self.reader.device:
            raise ValueError(
                f"the tasks are on device {tasks.device}, but the model is on "
                f"{self.reader.device}: move them to one device"
            )
        self._check_not_captured()
        classes: Sequence[Classes] = [None] * len(tasks) if tasks.classes is None else tasks.classes
        for labels, own in zip(tasks.support_y, classes, strict=True):
            self._check_labels(labels, own)
        fields = [self.prepare(tasks.support_x, classes), tasks.support_y]
        if tasks.query_x is not None:
            query_y = [None] * len(tasks) if tasks.query_y is None else tasks.query_y
            fields += [self.prepare(tasks.query_x, classes), query_y]
        items = zip(*fields, strict=True)
        return Tasks.from_list(items, ids=tasks.ids, features=tasks.features, classes=tasks.classes)

    def prepare(self, sets: Sequence[Sequence[str]], classes: Sequence[Classes]) -> list[Inputs]:
        """The inputs for each set of texts, whose labels stand for its `classes`."""
        self._check_not_captured()
        reader, sizes, texts = self.reader, list(map(len, sets)), list(chain(*sets))
        word_rows = list(map(reader.word_rows, classes))
        tokens = reader.template(texts, with_prompt=True, device=reader.device)
        # SIMOL describes a task by its first input, and token numbers would tell it nothing.
        columns = {"queries": self.queries(texts), **tokens._asdict()}
        parts = zip(*(column.split(sizes) for column in columns.values()), strict=True)
        inputs = [dict(zip(columns, part, strict=True)) for part in parts]
        for own, size, rows in zip(inputs, sizes, word_rows, strict=True):
            if rows is not None:
                own["word_rows"] = rows.expand(size, -1)
        return inputs

    def queries(self, texts: Sequence[str]) -> Tensor:
        if self.pool.pool_size == 1:  # whatever the query, it gets the one prompt
            return self.pool.keys.new_zeros(len(texts), self.pool.key_dim)
        return self.reader.queries(texts)

    def forward(
        self, queries: Tensor, word_rows: Tensor | None = None, **tokens: Tensor
    ) -> Reading:
        return self.reader.read(Tokens(**tokens), self.pool(queries), word_rows)

    def _check_not_captured(self) -> None:
        if is_captured(self.reader.device):
            raise RuntimeError(
                "texts are tokenized on the host, which a CUDA graph cannot repeat: "
                "call this outside torch.cuda.graph"
            )

    def _check_labels(self, labels: Tensor, classes: Classes) -> None:
        if labels.dim() != 1 or labels.dtype is not torch.int64:
            raise ValueError(
                f"each text needs one int64 label, but a task's are {labels.dtype} "
                f"of shape {list(labels.shape)}"
            )
        words = self.reader.label_words
        if classes is not None:
            if labels.is_cpu and (largest := int(labels.max())) >= len(classes):
                raise ValueError(f"a task has the label {largest}, but only the classes {classes}")
        elif words and {y for y in labels.tolist() if y >= 0} != set(rows := words.rows_of(None)):
            raise ValueError(
                f"label_words has {len(rows)} classes, but a task has the labels "
                f"{labels.unique().tolist()}: say which classes they stand for, with classes="
            )

    def _starting_tokens(self, words: Words | None) -> list[int]:
        tokenizer = self.reader.template.tokenizer
        if words is not None:
            return sorted(set(chain(*word_tokens(tokenizer, words))))
        if self.reader.label_words:
            return self.reader.label_words.tokens
        return sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.reader.convert(fn)
        return super()._apply(partial(without_half_types, fn), recurse)  # type: ignore[no-untyped-call]


class TextClassifier(nn.Module):
    """Takes a list of strings to their log-probabilities, in one column for each of `classes`."""

    def __init__(self, fitted: nn.Module, classes: Classes) -> None:
        super().__init__()
        self.fitted: Any = fitted
        self.classes = classes
        self.training = fitted.training

    def forward(self, texts: Sequence[str]) -> Tensor:
        (inputs,) = self.fitted.model.prepare([checked_texts("texts", texts)], [self.classes])
        log_probabilities: Tensor = self.fitted(**inputs)
        return log_probabilities
