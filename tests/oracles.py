"""Plain transcriptions of the algorithms, which share no code with the package."""

import copy

import torch
from torch.func import functional_call


def weights_of(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def loss_at(model, loss_fn, weights, x, y):
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return loss_fn(functional_call(model, (weights, buffers), (x,)), y)


def gradient_of(loss, weights, create_graph=False):
    gradient = torch.autograd.grad(
        loss, list(weights.values()), create_graph=create_graph, materialize_grads=True
    )
    return dict(zip(weights, gradient, strict=True))


def gradient_at(model, loss_fn, weights, x, y):
    leaves = {name: w.detach().requires_grad_() for name, w in weights.items()}
    loss = loss_at(model, loss_fn, leaves, x, y)
    return loss.detach(), gradient_of(loss, leaves)


def reptile(model, loss_fn, start, batches, inner_lr):
    """One task's last loss and (start - adapted) / (K inner_lr)."""
    weights = start
    for x, y in batches:
        loss, gradient = gradient_at(model, loss_fn, weights, x, y)
        weights = {name: w - inner_lr * gradient[name] for name, w in weights.items()}
    return loss, {name: (start[name] - weights[name]) / (len(batches) * inner_lr) for name in start}


def maml(model, loss_fn, start, batches, query, inner_lr, first_order=False):
    """One task's query loss and its gradient through the unrolled inner loop."""
    weights = start = {name: w.detach().requires_grad_() for name, w in start.items()}
    for x, y in batches:
        loss = loss_at(model, loss_fn, weights, x, y)
        gradient = gradient_of(loss, weights, create_graph=not first_order)
        weights = {name: w - inner_lr * gradient[name] for name, w in weights.items()}
    loss = loss_at(model, loss_fn, weights, *query)
    return loss.detach(), gradient_of(loss, start)


def mean_of(results):
    losses, gradients = zip(*results, strict=True)
    mean = {name: sum(g[name] for g in gradients) / len(gradients) for name in gradients[0]}
    return sum(losses) / len(losses), mean


class Storm:
    """c = G(w) + (1 - gamma) (c - G(previous w)), handed to a stock optimizer as the gradient."""

    def __init__(self, model, make_optimizer, gamma):
        self.model = copy.deepcopy(model)
        self.optimizer = make_optimizer(self.model.parameters())
        self.gamma = gamma
        self.previous = self.estimate = None

    def step(self, evaluate):
        weights = weights_of(self.model)
        loss, estimate = evaluate(weights)
        if self.previous is not None:
            _, old = evaluate(self.previous)
            keep = 1 - self.gamma
            estimate = {k: g + keep * (self.estimate[k] - old[k]) for k, g in estimate.items()}
        self.previous, self.estimate = weights, estimate
        for name, param in self.model.named_parameters():
            param.grad = estimate[name].clone() if name in estimate else None
        self.optimizer.step()
        return loss
