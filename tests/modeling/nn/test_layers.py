import torch
import torch.nn.functional as F

from lmkiln.modeling.nn.layers import RMSNorm, swiglu


def test_the_written_out_gradients_equal_autograds():
    torch.manual_seed(0)
    x, weights = (torch.randn(shape, requires_grad=True) for shape in ((3, 5, 40), (3, 5, 16)))
    norm = RMSNorm(16, 0.1)
    torch.nn.init.normal_(norm.gain)
    pairs = [
        (swiglu(x[..., :32]), F.silu(x[..., :16]) * x[..., 16:32], [x]),
        (norm(x[..., 8:24]), F.rms_norm(x[..., 8:24], [16], norm.gain, 0.1), [x, norm.gain]),
    ]
    for ours, plain, inputs in pairs:
        assert ours.grad_fn.name().startswith("_")
        torch.testing.assert_close(*((own, torch.autograd.grad(own, inputs, weights)) for own in (ours, plain)))
