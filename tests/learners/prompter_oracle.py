"""MetaPrompter transcribed: one text at a time, through the model's own forward pass."""

import copy
import math

import torch
import torch.nn.functional as F


class Oracle:
    def __init__(self, masked_lm, tokenizer, label_words=None, max_length=math.inf):
        self.lm = copy.deepcopy(masked_lm).eval().requires_grad_(False)
        self.lm.set_attn_implementation("eager")
        self.tokenizer, self.label_words, self.max_length = tokenizer, label_words, max_length

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def at_mask(self, text, prompt, prompt_length):
        """The state and the logits for "text. prompt Topic is [MASK]."."""
        tokenizer = self.tokenizer
        end = [*self.tokens(" Topic is"), tokenizer.mask_token_id, *self.tokens(".")]
        room = min(10**6, self.max_length - prompt_length - len(end) - 3)
        start = [tokenizer.cls_token_id, *self.tokens(text)[:room], *self.tokens(".")]
        before, after = (
            self.lm.get_input_embeddings()(torch.tensor(ids, device=self.lm.device))
            for ids in (start, [*end, tokenizer.sep_token_id])
        )
        inputs = torch.cat([before, after] if prompt is None else [before, prompt, after])[None]
        state = self.lm.base_model(inputs_embeds=inputs)[0][0, -3]
        return state, self.lm(inputs_embeds=inputs).logits[0, -3] if self.label_words else None

    def read(self, pool, texts):
        keys, prompts = pool
        found = []
        for text in texts:
            query, _ = self.at_mask(text, None, prompts.shape[1])
            weights = torch.softmax(keys @ query / math.sqrt(len(query)), 0)
            prompt = sum(weight * own for weight, own in zip(weights, prompts, strict=True))
            found.append(self.at_mask(text, prompt, len(prompt)))
        return found

    def predict(self, pool, task, texts):
        support, labels = self.read(pool, task.support_x[0]), task.support_y[0]
        states = torch.stack([state for state, _ in support])
        means = torch.stack([states[labels == c].mean(0) for c in range(labels.max() + 1)])
        rows = []
        for state, logits in support if texts is task.support_x[0] else self.read(pool, texts):
            row = torch.softmax(10 * F.cosine_similarity(state[None], means), 0)
            if self.label_words:
                scores = [self.score(logits, self.label_words[c]) for c in task.classes[0]]
                row = (row + torch.stack(scores).softmax(0)) / 2
            rows.append(row.log())
        return torch.stack(rows)

    def score(self, logits, words):
        words = [words] if isinstance(words, str) else words
        return sum(logits[self.tokens(" " + word)].mean() for word in words) / len(words)

    def descend(self, pool, task, texts, labels, steps, rate, create_graph=False):
        for _ in range(steps):
            loss = F.nll_loss(self.predict(pool, task, texts), labels)
            gradient = torch.autograd.grad(loss, pool, create_graph=create_graph)
            pool = [weight - rate * own for weight, own in zip(pool, gradient, strict=True)]
        return pool

    def adapt(self, pool, task, steps, rate, create_graph=False):
        texts, labels = task.support_x[0], task.support_y[0]
        return self.descend(pool, task, texts, labels, steps, rate, create_graph)

    def meta_gradient(self, pool, task, method, steps, rate, target_steps=1):
        texts, labels = task.query_x[0], task.query_y[0]
        adapted = self.adapt(pool, task, steps, rate, create_graph=method != "fomaml")
        predictions = self.predict(adapted, task, texts)
        objective = loss = F.nll_loss(predictions, labels)
        if method == "bmg":
            target = self.descend(adapted, task, texts, labels, target_steps, rate)
            wanted = self.predict(target, task, texts).detach()
            objective = F.kl_div(predictions, wanted, reduction="batchmean", log_target=True)
        return loss.detach(), torch.autograd.grad(objective, pool)
