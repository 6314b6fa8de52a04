import numpy as np
import pytest
import torch

from spcli.training.trainer import Optimizer


def test_all_but_kernels_move_as_under_torchs_adamw():
    rng = torch.Generator().manual_seed(0)
    ours = torch.randn(3, 5, generator=rng)
    theirs = ours.clone()
    optimizer = Optimizer([(ours, 0.5)], decay=0.3)
    oracle = torch.optim.AdamW([theirs], lr=0.05, betas=(0.9, 0.99), weight_decay=0.3)
    for _ in range(7):
        ours.grad = theirs.grad = torch.randn(3, 5, generator=rng)
        optimizer.descend(0.1)
        oracle.step()
    torch.testing.assert_close(ours, theirs)
    assert ours.grad is None


@pytest.mark.parametrize("shape", [(5, 3, 3, 2, 1), (11, 2, 1, 2)])
def test_a_kernel_moves_about_equally_along_each_singular_vector_of_its_gradient(shape):
    kernel = torch.zeros(shape)
    gradient = np.random.default_rng(0).normal(size=shape).reshape(shape[0], -1)
    left, values, right = np.linalg.svd(gradient, full_matrices=False)
    uneven = left * np.geomspace(1, 30, len(values)) @ right
    kernel.grad = torch.tensor(uneven, dtype=torch.float32).reshape(shape)
    Optimizer([(kernel, 1)], decay=0).descend(1)
    moved = -left.T @ kernel.flatten(1).numpy() @ right.T / (0.2 * max(gradient.shape) ** 0.5)
    np.testing.assert_allclose(moved, np.diag(moved.diagonal()), atol=1e-3)
    np.testing.assert_allclose(moved.diagonal(), 1, atol=0.35)


def test_a_kernel_without_any_gradient_stays_finite():
    kernel = torch.ones(2, 3, 2)
    kernel.grad = torch.zeros_like(kernel)
    Optimizer([(kernel, 1)], decay=0).descend(1)
    assert (kernel == 1).all()
