"""The fused operator for subspaces, called directly. tests/learners checks its values."""

import pytest
import torch

from metaopt.ops.library import operators


def arguments(device="cpu", **changes):
    x, y = torch.randn(4, 5, 3, device=device), torch.randint(2, (4, 5), device=device)
    good = {
        "starts": [torch.randn(6, 2, 2, 3, device=device), torch.randn(2, device=device)],
        "factors": [torch.randn(6, 2, 2, device=device)],
        "codes": [3, 2, 0, 0, 2, 3],
        "constants": [0.0, 0.1, 0.0],
        "x": x,
        "y": y,
        "query_x": x,
        "query_y": y,
        "positions": None,
        "goal": 2,
        "loss": 1,
        "is_mean": True,
        "loss_scale": 1.0,
        "ignore_index": -100,
        "query_loss_scale": 1.0,
        "subspaces": 6,
        "dim": 2,
        "rate": 0.1,
        "has_safeguard": False,
        "is_first_order": False,
        "temperature": 0.5,
        "steps": 2,
        "batch_rows": 3,
        "seed": 0,
        "draw": 0,
        "per_task": True,
        "reaches_inputs": False,
        "share": 1.0,
    }
    return tuple((good | changes).values())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "changes",
    [
        {"per_task": False},
        {"reaches_inputs": True, "factors": []},
        {"goal": 3, "query_y": None},
        {"goal": 4, "query_x": None, "query_y": None},
    ],
)
def test_opcheck(changes, device):
    checks = ("test_schema", "test_faketensor")
    operator, inputs = operators.mlp_subspaces.default, arguments(device, **changes)
    assert set(torch.library.opcheck(operator, inputs, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.sanitize
def test_a_bad_label_sets_the_flag_and_gives_no_gradient(device):
    labels = torch.full((4, 5), 2, device=device)
    (losses, _, *gradients), fault = operators.mlp_subspaces(*arguments(device, y=labels))
    assert fault == 1
    assert losses.isnan().all()
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"starts": []}, "every layer's tensors"),
        ({"starts": [torch.ones(6, 2, 2, 3)]}, "every layer's tensors"),
        ({"starts": [torch.ones(2, 3), torch.ones(2)]}, "wrong shape"),
        ({"starts": [torch.ones(6, 2, 2, 3), torch.ones(2).double()]}, "must have dtype"),
        ({"subspaces": 5}, "wrong shape"),
        ({"subspaces": 0}, "subspaces must be between"),
        ({"dim": 2**30}, "workspace must be between"),
        ({"factors": [torch.ones(6, 2)]}, "a factor must be"),
        ({"factors": [torch.ones(6, 2, 2)] * 2}, "a factor for each point"),
        ({"codes": [3, 2, 0, 0, 3, 3]}, "no weight or bias adapts"),
        ({"goal": 0}, "subspaces do not go with the goal"),
        ({"goal": 3}, "query tensors do not go"),
        ({"goal": 3, "query_y": None, "per_task": False}, "per task, from one point"),
        ({"per_task": False, "reaches_inputs": True}, "gradients by the inputs"),
        ({"query_x": torch.ones(3, 5, 3)}, "does not fit"),
        ({"temperature": 0.0}, "must be positive"),
        ({"batch_rows": 6}, "exceeds the support set"),
    ],
)
def test_arguments_are_checked(changes, message):
    with pytest.raises(RuntimeError, match=message):
        operators.mlp_subspaces(*arguments(**changes))
