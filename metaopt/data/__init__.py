"""Batches of tasks, and samplers that draw them."""

from metaopt.data.episodes import Episodes, split_classes
from metaopt.data.sampler import TaskSampler
from metaopt.data.synthetic import Sinusoids, TwoLines
from metaopt.data.tasks import Tasks

__all__ = ["Episodes", "Sinusoids", "TaskSampler", "Tasks", "TwoLines", "split_classes"]
