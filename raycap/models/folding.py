"""A frozen ResNet in the form that runs fastest under mixed precision."""

from copy import deepcopy
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def folded(resnet: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy with each batch norm inside the convolution before it, and weights of `dtype`.

    Autocast keeps no cast of a frozen weight, so it would make one at every pass. In timm's ResNets a
    batch norm that is listed after a convolution also runs straight after it; in other networks it may not.
    """
    copy = deepcopy(resnet)
    for block in list(copy.modules()):
        for (first, convolution), (second, norm) in pairwise(list(block.named_children())):
            if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                block.add_module(first, fuse_conv_bn_eval(convolution, norm).to(dtype))
                block.add_module(second, nn.Identity())
    return copy.requires_grad_(False)
