"""MUSML on one task, as printed, by unrolled autograd. It shares no code with the package."""

import torch
from torch.func import functional_call


class Transcription:
    """Differentiable in the learner's own parameters. `rows` lists each step's support rows."""

    def __init__(self, learner, rate, task, rows=None):
        self.learner, self.rate = learner, rate
        self.x, self.y, self.query_x, self.query_y = task
        self.rows = rows

    def weights(self, k, v):
        return {
            key[1:].replace("/", "."): torch.tensordot(v, basis[k], 1)
            for key, basis in self.learner.bases.items()
        }

    def outputs(self, k, v, x):
        buffers = {name: b.clone() for name, b in self.learner.model.named_buffers()}
        return functional_call(self.learner.model, (self.weights(k, v), buffers), (x,))

    def support_loss(self, k, v, rows=slice(None)):
        outputs, y, readout = self.outputs(k, v, self.x[rows]), self.y[rows], self.learner.readout
        return self.learner.loss_fn(readout(outputs, y, outputs) if readout else outputs, y)

    def predictions(self, k, v):
        outputs, readout = self.outputs(k, v, self.query_x), self.learner.readout
        return readout(self.outputs(k, v, self.x), self.y, outputs) if readout else outputs

    def adapt(self, k, steps, safeguard):
        learner, rate, velocity = self.learner, self.rate, 0
        basis = next(iter(learner.bases.values()))
        v = basis.new_full(basis.shape[1:2], 1 / basis.shape[1]).requires_grad_()
        for rows in self.rows or [slice(None)] * steps:
            loss = self.support_loss(k, v, rows)
            (direction,) = torch.autograd.grad(loss, v, create_graph=not learner.first_order)
            if learner.inner_optimizer == "momentum":
                direction = velocity = 0.9 * velocity + direction
            if learner.factor is not None:
                factor = learner.factor[k]
                direction = factor @ direction if factor.dim() == 2 else factor * direction
            trial = v - rate * direction
            if safeguard and not self.support_loss(k, trial, rows) <= loss:
                rate /= 2
            else:
                v = trial
        return v

    def loss(self, subspaces=None):
        learner, support, query = self.learner, [], []
        for k in subspaces or range(len(learner.usage)):
            v = self.adapt(k, learner.inner_steps, learner.safeguard_training)
            support.append(self.support_loss(k, v))
            query.append(learner.loss_fn(self.predictions(k, v), self.query_y))
        return (torch.stack(support) / -learner.temperature).softmax(0) @ torch.stack(query)

    def best(self, steps, safeguard=True):
        """The subspace with the lowest support loss, and the coordinates in it."""
        fits = [(k, self.adapt(k, steps, safeguard)) for k in range(len(self.learner.usage))]
        return min(fits, key=lambda fit: self.support_loss(*fit).item())
