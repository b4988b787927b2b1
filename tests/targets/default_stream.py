"""A custom op that launches on the default stream, so a CUDA graph is captured without its kernel."""

import torch
import torch.nn.functional as F


@torch.library.custom_op("normlab_tests::copy_on_the_default_stream", mutates_args=())
def _copy(y: torch.Tensor) -> torch.Tensor:
    copy = torch.empty_like(y)
    with torch.cuda.stream(torch.cuda.default_stream()):
        return copy.copy_(y)


_copy.register_fake(lambda y: torch.empty_like(y))
_copy.register_autograd(lambda ctx, dy: dy)


def layer_norm(x, weight, bias, eps):
    shift = None if bias is None else bias.float()
    return _copy(F.layer_norm(x.float(), weight.shape, weight.float(), shift, eps).to(x.dtype))
