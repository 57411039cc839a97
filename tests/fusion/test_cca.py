import pytest
import torch
from torch.testing import assert_close

from reelqa import fusion


def test_cca_loss_is_the_sum_of_canonical_correlations():
    torch.manual_seed(0)
    x = torch.randn(500, 4).double()
    y = x[:, :3] + torch.randn(500, 3)
    covariance = torch.cov(torch.cat([x, y], 1).T) + 1e-3 * torch.eye(7).double()
    xx, xy, yy = covariance[:4, :4], covariance[:4, 4:], covariance[4:, 4:]
    squares = torch.linalg.eigvals(yy.inverse() @ xy.T @ xx.inverse() @ xy).real
    assert_close(fusion.cca_loss(x, y), -squares.sqrt().sum())
    assert_close(fusion.cca_loss(x, y, components=1), -squares.max().sqrt())
    assert fusion.cca_loss(x, x @ (torch.eye(4) + 0.3).double()) == pytest.approx(-4, abs=0.01)
    assert sum(p.numel() for p in fusion.DeepCCA(300, 300, 300).parameters()) == 361_200


@pytest.mark.parametrize("rows", [1, 3, 50])
@pytest.mark.filterwarnings("ignore:CCA on no more rows")
def test_cca_gradients_are_finite_on_constant_input(rows):
    x = torch.ones(rows, 8, requires_grad=True)
    fusion.cca_loss(x, x * 2).backward()
    assert x.grad.isfinite().all()
