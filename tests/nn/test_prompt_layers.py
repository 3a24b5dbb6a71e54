import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from metaopt.nn import PromptPool, RepVerbalizer, functional
from metaopt.ops.frozen_linear import FrozenLinear


@pytest.mark.parametrize("batch", [(), (5,), (2, 3)])
def test_a_pool_is_attention_over_its_prompts(batch, device):
    pool = PromptPool(4, pool_size=3, prompt_length=2, key_dim=6, device=device).double()
    queries = torch.randn(*batch, 6, device=device).double()
    attended = F.scaled_dot_product_attention(
        queries.view(-1, 6), pool.keys, pool.prompts.view(3, 8)
    )
    assert_close(pool(queries), attended.view(*batch, 2, 4))
    assert_close(torch.tensordot(pool.attention(queries), pool.prompts, 1), pool(queries))
    assert_close(functional.prompt_pool(queries, pool.keys, pool.prompts), pool(queries))


def test_a_pool_names_wrong_shapes():
    with pytest.raises(ValueError, match=r"shapes are \[2, 5\] and \[8, 4\]"):
        PromptPool(4)(torch.ones(2, 5))
    with pytest.raises(ValueError, match="one for each key"):
        functional.prompt_pool(torch.ones(4), torch.ones(3, 4), torch.ones(2, 5, 4))


def test_rep_verbalizer_compares_with_class_means(device):
    support, states = torch.randn(2, 5, 4, device=device)
    labels = torch.tensor([1, 0, 1, 2, 1], device=device)
    means = torch.stack([support[labels == label].mean(0) for label in range(3)])
    cosines = F.cosine_similarity(states[:, None], means, dim=2)
    assert_close(RepVerbalizer()(support, labels, states), 10 * cosines)
    assert_close(functional.rep_verbalizer(support, labels, states, scale=3.0), 3 * cosines)
    assert RepVerbalizer(ways=4)(support, labels, states)[:, 3].isneginf().all()


@pytest.mark.parametrize("bias", [True, False])
def test_a_frozen_linear_layer_has_two_right_derivatives(bias, device):
    layer = FrozenLinear(160, 130, bias, device).requires_grad_(False)
    x = torch.randn(3, 50, 160, device=device, requires_grad=True)

    def derivatives(y):
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y, first, torch.autograd.grad(first.sum(), x)

    expected = derivatives(F.linear(x, layer.weight, layer.bias))
    assert_close(derivatives(layer(x)), expected, rtol=1e-4, atol=1e-4)
