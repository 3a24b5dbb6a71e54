"""Variance-reduced optimizers and their schedules."""

from metaopt.optim.schedules import AdaptiveSchedule, PolynomialSchedule
from metaopt.optim.storm import STORM, STORMAdam
from metaopt.optim.vr_reptile import VRReptile

__all__ = ["STORM", "AdaptiveSchedule", "PolynomialSchedule", "STORMAdam", "VRReptile"]
