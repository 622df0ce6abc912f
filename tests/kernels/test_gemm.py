"""Our large matmul against PyTorch's in float64."""

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag, hadamard

from stagelm.kernels import gemm, int8
from stagelm.kernels.matmul import matmul

# One row, one column, ragged ends, several blocks and panels, and a depth of several panels in each type
SHAPES = [(1, 1, 1), (5, 3, 17), (1, 70, 64), (49, 131, 1), (100, 257, 150), (53, 1601, 70), (16, 96, 200)]


def within(x, is_transposed):
    """A view, around which any stray read finds NaN."""
    room = torch.full((len(x) + 2, x.shape[1] + 3), torch.nan if x.is_floating_point() else 99, dtype=x.dtype)
    view = (room.T.contiguous().T if is_transposed else room)[1:-1, 1:-2]
    return view.copy_(x)


@pytest.fixture(params=[1, 3])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_floats_in_any_layout(monkeypatch, threads, dtype, is_ours):
    if not is_ours:
        monkeypatch.setattr(gemm, "is_fastest", lambda dtype: False)
    torch.manual_seed(0)
    for (rows, depth, columns), layout in ((shape, n) for shape in SHAPES for n in range(4)):
        a, b = within(torch.randn(rows, depth).to(dtype), layout & 1), within(torch.randn(depth, columns), layout & 2)
        plus = torch.randn(rows, 5).to(dtype), within(torch.randn(5, columns), layout & 1)
        added = torch.randn(rows, columns).to(dtype)
        product = a.double() @ b.to(dtype).double()
        whole = 0.5 * product + plus[0].double() @ plus[1].to(dtype).double() + added
        tolerance = (2e-6 if dtype == torch.float32 else 2e-2) * (depth + 5) ** 0.5
        assert (matmul(a, b) - product).abs().max() < 2 * tolerance
        assert (matmul(a, b, added, factor=0.5, plus=plus) - whole).abs().max() < 2 * tolerance


@pytest.mark.parametrize("input_type", int8.input_types().values())
@pytest.mark.parametrize("is_transposed", [False, True])
def test_int8_is_exact_even_at_its_extremes(threads, input_type, is_transposed):
    torch.manual_seed(0)
    for rows, depth, columns in SHAPES:
        x, signs = (torch.randint(2, shape) * 2.0 - 1 for shape in ((rows, depth), (depth, columns)))
        weight = (signs * int8.weight_levels(input_type)).to(torch.int8)
        weight = weight.T.contiguous().T if is_transposed else weight
        rounded, out = int8.rounded(127 * x, input_type, rotates=False), torch.empty(rows, columns)
        expected = 127 * x.double() @ weight.double()
        assert torch.equal(int8.multiply(out, rounded, weight, rotates=False).double(), expected)
        rotation = torch.from_numpy(block_diag(*[hadamard(64) / 8] * (columns // 64), np.eye(columns % 64)))
        factors = torch.rand(columns)
        int8.multiply(out, rounded, weight, rotates=True, factors=factors, adds=True)
        assert (out - expected - expected @ rotation * factors).abs().max() <= 1e-6 * expected.abs().max()
