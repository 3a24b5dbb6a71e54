"""Inner loops on the coordinates v of weights S v, and the way back through them.

Coordinates are `[tasks, subspaces, dim]` for the subspaces that run side by side, with the points
counted among those. A basis is `[subspaces, dim, elements]`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from metaopt.engines.job import Weights
from metaopt.engines.randomness import RandomState, rehearsal
from metaopt.engines.runs import Runs
from metaopt.ops.precision import no_autocast


class Step(NamedTuple):
    """What it takes to repeat one inner step. None of it is as large as the weights."""

    coordinates: Tensor
    slope: Tensor
    """The support loss's gradient by the coordinates."""
    state: list[Tensor]
    rate: Tensor
    """Zero where the safeguard dropped the step."""
    random_state: RandomState


class Fit(NamedTuple):
    coordinates: Tensor
    is_lost: Tensor
    """Where the coordinates overflowed. They are then the last finite ones."""
    path: list[Step]


class SubspaceRuns:
    """Some subspaces on the tasks of `runs`, whose moving weights they span.

    Args:
        bases: One for each moving weight.
        factor: `[subspaces, dim]` rates or `[subspaces, dim, dim]` matrices for the steps.
    """

    def __init__(self, runs: Runs, rate: float, bases: Weights, factor: Tensor | None) -> None:
        self.runs, self._rate, self._bases = runs, rate, bases
        self._shape = len(runs.tasks), *bases[0].shape[:2]
        self._factor = None if factor is None else factor.expand(len(runs.tasks), *factor.shape)

    def adapt(self) -> Fit:
        job, basis = self.runs.job, self._bases[0]
        coordinates = basis.new_full(self._shape, 1 / self._shape[2])
        rate = basis.new_full((*self._shape[:2], 1), self._rate)
        is_lost, path = torch.zeros_like(rate, dtype=torch.bool), []
        state_size = job.rule.optimizer.state_size if job.rule.optimizer else 0
        state = [torch.zeros_like(coordinates) for _ in range(state_size)]
        for step in range(job.steps):
            random_state = RandomState(basis.device)
            loss, gradient = self.runs.step_gradient(self.weights(coordinates), step)
            slope = self._project(gradient)
            direction, next_state = self._direction(slope, state, self._factor, step)
            trial = coordinates - rate * direction
            # Some losses refuse NaN, so the model never sees coordinates that have overflowed.
            is_kept = trial.isfinite().all(-1, keepdim=True)
            if job.safeguard:
                random_state.restore()
                weights = self.weights(torch.where(is_kept, trial, coordinates))
                is_kept &= (self.runs.step_loss(weights, step) <= loss).view_as(is_kept)
            else:
                is_lost |= ~is_kept
            path.append(Step(coordinates, slope, state, rate * is_kept, random_state))
            coordinates, state = torch.where(is_kept, trial, coordinates), next_state
            rate = torch.where(is_kept, rate, rate / 2)
        return Fit(coordinates, is_lost.squeeze(-1), path)

    def weights(self, coordinates: Tensor) -> Weights:
        """The weights of `runs`, with the moving ones at these coordinates."""
        weights = self.runs.start.copy()
        for position, own in zip(self.runs.moving, self._expand(coordinates), strict=True):
            weights[position] = own
        return weights

    def pull_back(
        self, fit: Fit, vector: Weights, by_bases: Weights, is_first_order: bool
    ) -> tuple[Weights, Tensor | None]:
        """Carries a gradient at the adapted weights back through the steps.

        Each run's gradient by the bases is added to `by_bases`. The result has those by the
        weights that do not move, in their places in a list of weights, and by the factor.
        """
        moving = self.runs.moving
        self._add_outer(by_bases, fit.coordinates, [vector[position] for position in moving])
        upstream = self._project([vector[position] for position in moving])
        by_state = [torch.zeros_like(own) for step in fit.path[:1] for own in step.state]
        by_factor = None if self._factor is None else torch.zeros_like(self._factor)
        with rehearsal(upstream.device):
            for number, step in reversed(list(enumerate(fit.path))):
                by_slope, by_state = self._through_rule(step, number, upstream, by_state, by_factor)
                if is_first_order:
                    continue
                step.random_state.restore()
                gradient, product = self.runs.step_curvature(
                    self.weights(step.coordinates), number, self._expand(by_slope)
                )
                self._add_outer(by_bases, by_slope, gradient)
                self._add_outer(by_bases, step.coordinates, [product[p] for p in moving])
                upstream = upstream + self._project([product[p] for p in moving])
                pairs = enumerate(zip(vector, product, strict=True))
                vector = [own if p in moving else own + more for p, (own, more) in pairs]
        return vector, by_factor

    def _direction(
        self, slope: Tensor, state: list[Tensor], factor: Tensor | None, step: int
    ) -> tuple[Tensor, list[Tensor]]:
        if (optimizer := self.runs.job.rule.optimizer) is not None:
            slope, state = optimizer.direction(slope, state, step)
        if factor is None:
            return slope, state
        is_matrix = factor.dim() > slope.dim()
        return (factor * slope.unsqueeze(-2)).sum(-1) if is_matrix else factor * slope, state

    def _through_rule(
        self,
        step: Step,
        number: int,
        upstream: Tensor,
        by_state: list[Tensor],
        by_factor: Tensor | None,
    ) -> tuple[Tensor, list[Tensor]]:
        """The gradients by a step's slope and state. That by the factor is added to `by_factor`."""
        by_direction = -step.rate * upstream
        factors = [] if self._factor is None else [self._factor]
        if not (factors or step.state):
            return by_direction, by_state
        leaves = [own.detach().requires_grad_() for own in (step.slope, *step.state, *factors)]
        state, factor = leaves[1 : 1 + len(step.state)], leaves[-1] if factors else None
        direction, state = self._direction(leaves[0], state, factor, number)
        by_slope, *others = torch.autograd.grad(
            [direction, *state], leaves, [by_direction, *by_state]
        )
        if by_factor is not None:
            by_factor += others.pop()
        return by_slope, others

    def _expand(self, coordinates: Tensor) -> Weights:
        """S v for each moving weight, with that weight's shape, type and memory format."""
        starts = [self.runs.start[position] for position in self.runs.moving]
        with no_autocast(coordinates):
            flat = [torch.bmm(coordinates.transpose(0, 1), basis) for basis in self._bases]
        pairs = zip(flat, starts, strict=True)
        return [shaped_like(start, own.transpose(0, 1), self.runs.shape) for own, start in pairs]

    def _project(self, vector: Weights) -> Tensor:
        """The transposed bases times a vector over the moving weights."""
        with no_autocast(vector[0]):
            parts = [
                torch.bmm(self._flat(own).transpose(0, 1), basis.mT)
                for own, basis in zip(vector, self._bases, strict=True)
            ]
        return torch.stack(parts).sum(0).transpose(0, 1)

    def _add_outer(self, totals: Weights, coordinates: Tensor, vector: Weights) -> None:
        for total, own in zip(totals, vector, strict=True):
            total.addcmul_(coordinates.unsqueeze(-1), self._flat(own).unsqueeze(-2))

    def _flat(self, tensor: Tensor) -> Tensor:
        return tensor.detach().reshape(*self._shape[:2], -1).to(self._bases[0].dtype)


def shaped_like(start: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A single run keeps its weights' memory format, which decides a convolution's speed."""
    values = values.view(start.shape)
    if shape or start.stride() == values.stride():
        return values.to(start.dtype)
    return torch.empty_like(start).copy_(values)
