"""Every learner's rule for one task, by unrolled autograd. It shares no code with the package."""

from dataclasses import dataclass, field

import torch
from torch.func import functional_call


def grad(loss, weights, create_graph=False):
    found = torch.autograd.grad(
        loss, list(weights.values()), None, True, create_graph, materialize_grads=True
    )
    return dict(zip(weights, found, strict=True))


def leaves(weights):
    return {name: w.detach().requires_grad_() for name, w in weights.items()}


@dataclass
class Task:
    """`start` holds the model's weights by name, and may hold "x", "query_x" and "scale"."""

    model: object
    loss_fn: object
    start: dict
    rates: dict
    data: tuple
    rows: list
    readout: object = None
    optimizer: str = "sgd"
    precondition: object = field(default=lambda weights, name, direction: direction)

    def outputs(self, weights, x):
        own = {name: weights.get(name, p.detach()) for name, p in self.model.named_parameters()}
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        return functional_call(self.model, (own, buffers), (x,))

    def support_loss(self, weights, rows=slice(None)):
        y = self.data[1][rows]
        outputs = self.outputs(weights, weights.get("x", self.data[0])[rows])
        return self.loss_fn(
            self.readout(weights, outputs, y, outputs) if self.readout else outputs, y
        )

    def predict(self, weights):
        outputs = self.outputs(weights, weights.get("query_x", self.data[2]))
        if not self.readout:
            return outputs
        support = self.outputs(weights, weights.get("x", self.data[0]))
        return self.readout(weights, support, self.data[1], outputs)

    def query_loss(self, weights, _=None):
        return self.loss_fn(self.predict(weights), self.data[3])

    def descend(self, start, loss_of, batches, second_order=False, change=lambda name, w, g: g):
        """The weights after the steps, the last loss and the mean direction."""
        weights, loss = start, None
        first, second, total = (dict.fromkeys(start, 0) for _ in range(3))
        for step, rows in enumerate(batches, 1):
            # Fresh nodes, so that the gradient is not taken through earlier steps.
            weights = {name: w.clone() for name, w in weights.items()}
            loss = loss_of(weights, rows)
            stepped = dict(weights)
            for name, g in grad(loss, weights, second_order).items():
                if self.rates.get(name):
                    g = change(name, weights[name], g)
                    if self.optimizer == "momentum":
                        g = first[name] = 0.9 * first[name] + g
                    elif self.optimizer == "adam":
                        first[name] = 0.9 * first[name] + 0.1 * g
                        second[name] = 0.999 * second[name] + 0.001 * g * g
                        root = (second[name] / (1 - 0.999**step) + 1e-300).sqrt()
                        g = first[name] / (1 - 0.9**step) / (root + ADAM_EPS)
                    stepped[name] = weights[name] - self.rates[name] * self.precondition(
                        weights, name, g
                    )
                total[name] = total[name] + g / len(batches)
            weights = stepped
        return weights, loss, total

    def adapt(self, lam=0.0, **options):
        def pull(name, weight, gradient):
            return gradient + lam * (weight - self.start[name])

        return self.descend(self.start, self.support_loss, self.rows, **{"change": pull} | options)


ADAM_EPS = 1e-3  # so that a gradient that is zero but for rounding does not become a whole step


def reptile(task):
    return task.adapt()[1:]


def fomaml(task):
    weights = leaves(task.adapt()[0])
    return (loss := task.query_loss(weights)), grad(loss, weights)


def maml(task):
    loss = task.query_loss(task.adapt(second_order=True)[0])
    return loss, grad(loss, task.start)


def bmg(task, target_steps, matching):
    weights = task.adapt(second_order=True)[0]
    target = leaves(task.descend(leaves(weights), task.query_loss, [None] * target_steps)[0])
    if matching == "kl":
        wanted, found = task.predict(target).detach().log_softmax(1), task.predict(weights)
        distance = (wanted.exp() * (wanted - found.log_softmax(1))).sum(1).mean()
    else:
        distance = sum((weights[k] - target[k].detach()).square().sum() for k in weights) / 2
    return task.query_loss(weights), grad(distance, task.start)


def minibatch_prox(task, lam):
    weights, loss, _ = task.adapt(lam)
    weights = leaves(weights)
    plain = grad(task.support_loss(weights), weights)
    pulls = {k: lam * (task.start[k] - weights[k]) for k in weights if task.rates.get(k)}
    return loss, plain | pulls


def imaml(task, lam):
    weights = leaves(task.adapt(lam)[0])
    loss = task.query_loss(weights)

    def flat(values):
        return torch.cat([value.flatten() for value in values.values()])

    def unflat(vector):
        pieces = vector.split([w.numel() for w in weights.values()])
        return {k: piece.view_as(weights[k]) for k, piece in zip(weights, pieces, strict=True)}

    hessian = torch.autograd.functional.hessian(
        lambda v: task.support_loss(unflat(v)), flat(weights)
    )
    moves = flat({k: torch.full_like(w, task.rates.get(k, 0)) for k, w in weights.items()}) != 0
    # The columns of what does not adapt are those of the identity.
    system = torch.eye(len(hessian)).to(hessian) + hessian * moves / lam
    return loss, unflat(torch.linalg.solve(system, flat(grad(loss, weights))))


def vfml(task, mix, shared):
    return task.adapt(change=lambda name, _, g: mix * g + (1 - mix) * shared[name])[1:]


def prototypes(weights, support, labels, outputs):
    means = torch.stack([support[labels == c].mean(0) for c in range(int(labels.max()) + 1)])
    return -weights.get("scale", 1.0) * (outputs[:, None] - means).square().sum(2)
