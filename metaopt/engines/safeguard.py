"""Inner steps that never raise the support loss."""

import torch
from torch import Tensor

from metaopt._trees import aligned
from metaopt.engines.job import Weights
from metaopt.engines.randomness import RandomState
from metaopt.engines.runs import Runs
from metaopt.engines.stepper import Stepper
from metaopt.ops.library import compute_dtype


def adapt_safely(runs: Runs) -> Weights:
    """The adapted weights. A step that would raise the loss is dropped, and halves the run's rates.

    A step is judged on its own rows and dropout masks, and with the pull's term if there is one.
    """
    stepper, weights = Stepper(runs.passes), runs.start
    if not runs.moving:
        return weights
    state = stepper.initial_state(weights)
    damping = weights[0].new_ones(runs.shape, dtype=torch.float32)
    for step in range(runs.job.steps):
        random_state = RandomState(runs.tasks.device)
        loss, gradient = runs.step_gradient(weights, step)
        directions, state = stepper.directions(weights, gradient, state, step)
        trial = weights.copy()
        for position, rate, own in zip(runs.moving, stepper.rates, directions, strict=True):
            trial[position] = weights[position].addcmul(aligned(damping, own), own, value=-rate)
            trial[position] = trial[position].to(own.dtype)
        random_state.restore()
        trial_loss = runs.step_loss(trial, step)
        is_kept = trial_loss + _pull(runs, trial) <= loss + _pull(runs, weights)
        is_kept |= loss.isnan()  # a NaN in the data must reach the result
        for position in runs.moving:
            own = trial[position]
            trial[position] = torch.where(aligned(is_kept, own), own, weights[position])
        weights, damping = trial, torch.where(is_kept, damping, damping / 2)
    return weights


def _pull(runs: Runs, weights: Weights) -> Tensor | float:
    if not (pull := runs.job.rule.pull):
        return 0.0
    moves = (weights[position] - runs.start[position] for position in runs.moving)
    squares = (move.to(compute_dtype(move.dtype)).square() for move in moves)
    return pull / 2 * sum(square.reshape(*runs.shape, -1).sum(-1) for square in squares)
