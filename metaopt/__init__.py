"""Meta-learning with many tasks, on fused C++ and CUDA kernels."""

from metaopt import data, metrics, models, nn, optim
from metaopt.data.tasks import Tasks
from metaopt.engines.task_loss import TaskLoss
from metaopt.evaluation import Evaluation, evaluate
from metaopt.learners import FOMAML, MAML, Learner, Reptile

__all__ = [
    "FOMAML",
    "MAML",
    "Evaluation",
    "Learner",
    "Reptile",
    "TaskLoss",
    "Tasks",
    "data",
    "evaluate",
    "metrics",
    "models",
    "nn",
    "optim",
]
