"""Checks of user-supplied numbers, with errors that name the argument."""

import math
import numbers


def check_count(name: str, value: object, least: int = 1) -> int:
    if type(value) is int and value >= least:  # the abstract class below is slow to test for
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def check_positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}")
    return float(value)


def check_non_negative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value!r}")
    return float(value)


def check_seed(seed: int) -> int:
    """Folds any seed that `torch.manual_seed` accepts into the 63 bits that operators take."""
    return check_count("seed", seed, least=-(2**63)) % 2**63
