"""Whichever library makes a product with a model's matrix, it is that product."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close

from alti_lens.kernels import matmul, nonzero
from alti_lens.kernels.matmul import times


@given(
    rows=st.sampled_from([(1,), (1, 3), (9,), (2, 35), (32,), (3, 343), (2, 3, 4)]),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    layout=st.sampled_from(["rows", "columns", "some columns", "some rows", "one row"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    mode=st.sampled_from([torch.no_grad, torch.inference_mode, torch.enable_grad]),
)
def test_any_layout_and_mode(rows, sizes, layout, dtype, mode):
    d_in, d_out = sizes
    torch.manual_seed(sum(sizes))
    wide = torch.randn(d_in + 3, d_out + 2, dtype=dtype)
    matrix = {
        "rows": wide[3:, 2:].contiguous(),
        "columns": wide.T[2:, 3:].contiguous().T,
        "some columns": wide[3:, 2:],
        "some rows": wide[:, 2:].contiguous()[3:],
        "one row": wide[:1, 2:].expand(d_in, -1),
    }[layout].requires_grad_()
    inputs = torch.randn(2 * d_in, *rows).movedim(0, -1)[..., ::2]
    with mode():
        product = times(inputs, matrix)
    assert (product.dtype, product.requires_grad) == (dtype, mode is torch.enable_grad)
    close(product.detach().float(), (inputs[..., None].double() * matrix.detach()).sum(-2), 1e-4)


@given(seed=st.integers(0, 999), shares=st.tuples(*[st.sampled_from([0, 0.3, 0.7, 1])] * 2))
def test_a_product_that_skips_zeros_is_the_product_also_in_a_batch_of_gradients(seed, shares):
    torch.manual_seed(seed)
    matrix, rows = torch.randn(6, 5), torch.randn(3, 4, 6)
    rows *= (torch.rand(3, 4, 1) < shares[0]) * (torch.rand(6) < shares[1])
    close(nonzero.times(rows, matrix), rows @ matrix)
    leaf = torch.ones(4, 5, requires_grad=True)
    output = nonzero.times(leaf, matrix.T)
    (pulled,) = torch.vmap(lambda row: torch.autograd.grad(output, leaf, row))(rows)
    close(pulled, rows @ matrix)


def test_one_row_keeps_its_digits_over_a_whole_vocabulary():
    matrix = 1 + torch.rand(50_000, 16, generator=torch.Generator().manual_seed(0)) / 100
    centred = torch.full((1, 50_000), -1 / 50_000)
    centred[0, 3] += 1
    close(nonzero.times(centred, matrix), centred.double() @ matrix.double(), 8e-6)


@pytest.mark.skipif(not matmul._ONEDNN, reason="needs oneDNN on x86")
def test_onednn_meets_few_shapes_since_it_keeps_memory_for_each():
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
        for count in range(1, 2000, 7):
            times(torch.ones(count, 2), torch.ones(2, 2))
    shapes = {str(e.input_shapes) for e in profile.events() if e.name.startswith("mkldnn::")}
    assert 0 < len(shapes) <= 32
