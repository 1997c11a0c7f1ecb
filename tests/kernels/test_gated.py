"""The kernel for gates and mixers, against its equation written out."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from alti_lens.kernels import gated
from alti_lens.trace import StoredPattern


@given(
    seed=st.integers(0, 999),
    length=st.sampled_from([1, 3, 9, 70, 150]),
    taps=st.integers(1, 4),
    decay=st.sampled_from([0.0, 0.3, 3.0]),
    measure=st.sampled_from(["l1", "l2_norm"]),
)
def test_it_gives_the_score_of_every_part(seed, length, taps, decay, measure):
    generator = torch.Generator().manual_seed(seed)

    def drawn(*shape):
        return torch.randn(shape, generator=generator)

    distance = (torch.arange(length)[:, None] - torch.arange(length)).clamp_min(0)
    pattern = (drawn(2, 3, length, length) * (-decay * distance).exp()).tril()
    values, gate, W_O = drawn(taps, 2, length, 3, 4), drawn(2, length, 3, 4), drawn(3, 4, 10)
    whole, scale = 20 * drawn(2, length, 10), drawn(2, length, 1).abs() + 0.1
    shifted = torch.nn.functional.pad(pattern, (0, taps)).unfold(-1, length, 1)[..., :taps, :]
    terms = (u.double() for u in (shifted, values, gate * scale[..., None], W_O))
    parts, y = torch.einsum("bhitj,tbjhe,bihe,hed->bijd", *terms), whole[:, :, None].double()
    expected = (y.abs() - (y - parts).abs()).sum(-1) if measure == "l1" else parts.norm(dim=-1)

    arguments = StoredPattern(pattern), list(values), gate, W_O, whole, scale
    raw, own = gated.proximity(*arguments, measure, want_own=True)
    torch.testing.assert_close(raw.double(), expected, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(own.double(), parts.diagonal(0, 1, 2).mT, atol=2e-4, rtol=1e-4)
