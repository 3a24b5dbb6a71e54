"""Training on a CPU repeats bit for bit. tests/test_cuda.py takes the same steps on a GPU."""

import torch

from tests.helpers import assert_equal
from tests.trainers import each_trainer, trained


@each_trainer
def test_steps_move_the_weights_and_repeat_bit_for_bit(name, dtype):
    start, first, second = (trained(name, "cpu", dtype, steps) for steps in (0, 2, 2))
    assert_equal(second, first)
    assert not all(map(torch.equal, first, start))
