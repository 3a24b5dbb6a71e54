"""The fused operator, called directly. tests/engines checks its values."""

import pytest
import torch

from metaopt.ops.library import operators

MAML = {"goal": 2, "query_x": torch.ones(4, 1, 3), "query_y": torch.ones(4, 1).long()}


def arguments(device="cpu", **changes):
    good = {
        "starts": [torch.randn(2, 3, device=device), torch.randn(2, device=device)] * 2,
        "factors": [],
        "codes": [3, 2, 0, 0, 2, 1],
        "constants": [0.0, 0.1, 0.0],
        "x": torch.randn(4, 5, 3, device=device),
        "y": torch.randint(2, (4, 5), device=device),
        "query_x": None,
        "query_y": None,
        "positions": None,
        "goal": 0,
        "loss": 1,
        "is_mean": True,
        "loss_scale": 1.0,
        "ignore_index": -100,
        "query_loss_scale": 1.0,
        "further_steps": 0,
        "pull": 0.0,
        "mix": 1.0,
        "has_modes": False,
        "has_safeguard": False,
        "steps": 2,
        "batch_rows": 3,
        "seed": 0,
        "draw": 0,
        "per_task": False,
        "reaches_inputs": False,
        "share": 1.0,
    }
    return tuple((good | changes).values())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "case", ["mean", "per task", "learned rates", "modes", "inputs", "weights"]
)
def test_opcheck(case, device):
    x, y = torch.randn(4, 2, 3, device=device), torch.randint(2, (4, 2), device=device)
    weight, bias = torch.rand(2, 3, device=device), torch.rand(2, device=device)
    maml = {"goal": 2, "query_x": x, "query_y": y, "codes": [3, 2, 0, 0, 2, 3]}
    changes = {
        "mean": {},
        "per task": {"per_task": True},
        "learned rates": maml | {"factors": [weight, weight]},
        "modes": maml | {"factors": [weight @ weight.T, weight.T @ weight] * 2, "has_modes": True},
        "inputs": maml | {"per_task": True, "reaches_inputs": True},
        "weights": {"goal": 4, "per_task": True, "starts": [weight, bias]},
    }[case]
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(
        operators.mlp_adapt.default, arguments(device, **changes), test_utils=checks
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.sanitize
def test_a_bad_label_sets_the_flag_and_spoils_the_gradient(device):
    _, gradients, fault = operators.mlp_adapt(
        *arguments(device, y=torch.full((4, 5), 2, device=device))
    )
    assert fault == 1
    assert all(gradient.isnan().all() for gradient in gradients)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"starts": []}, "every layer's tensors"),
        ({"starts": [torch.ones(2, 3), torch.ones(2), torch.ones(2, 3)]}, "every layer's tensors"),
        ({"starts": [torch.ones(3, 2), torch.ones(2)]}, "wrong shape"),
        ({"starts": [torch.ones(2, 3), torch.ones(2).double()]}, "must have dtype"),
        ({"codes": [3, 2, 0]}, "each layer needs"),
        ({"codes": [3, 2, 99, 0, 2, 1]}, "unknown activation"),
        ({"codes": [3, 0, 0, 0, 2, 1]}, "outputs must be between"),
        ({"x": torch.ones(4, 5, 2)}, "does not fit the first layer"),
        ({"x": torch.ones(0, 5, 3)}, "with a task in it"),
        ({"y": torch.ones(4, 4, dtype=torch.int64)}, "y does not fit"),
        ({"y": torch.ones(4, 5)}, "y must have dtype"),
        ({"positions": torch.arange(3)}, "one entry for each task"),
        ({"goal": 9}, "unknown goal"),
        ({"goal": 2}, "do not go with the goal"),
        ({"goal": 3, "query_x": torch.ones(4, 1, 3)}, "per task, from one point"),
        ({"goal": 1, "query_x": torch.ones(3, 1, 3), "query_y": torch.ones(3, 1)}, "does not fit"),
        ({"codes": [3, 2, 0, 0, 1, 1]}, "no weight or bias adapts"),
        ({"factors": [torch.ones(2, 3)] * 2}, "factors do not go with the goal"),
        ({"factors": [torch.ones(2, 3)], "mix": 0.5}, "factors must match"),
        ({"factors": [torch.ones(3, 2)] * 2, "mix": 0.5}, "factors must match"),
        ({"factors": [torch.ones(2, 3)] * 3, "mix": 0.5}, "too many factors"),
        ({"has_modes": True}, "modes do not go"),
        ({"has_modes": True, "factors": [torch.ones(2, 2)] * 4, **MAML}, "a square matrix"),
        ({"mix": 0.5}, "mix does not go"),
        ({"pull": 1.0}, "pull does not go"),
        ({"goal": 5}, "pull does not go"),
        ({"goal": 6}, "further_steps must be between"),
        ({"reaches_inputs": True}, "are per task"),
        ({"has_safeguard": True}, "safeguard does not go"),
        ({"loss": 9}, "unknown loss"),
        ({"steps": 0}, "steps must be between"),
        ({"batch_rows": 6}, "exceeds the support set"),
    ],
)
def test_arguments_are_checked(changes, message):
    with pytest.raises(RuntimeError, match=message):
        operators.mlp_adapt(*arguments(**changes))
