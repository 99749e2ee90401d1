"""The Muon optimiser for convolutional networks. `torch.optim.Muon` accepts only matrices."""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_ADAM_UPDATE_RMS = 0.2


class MuonAdamW(torch.optim.AdamW):
    """Muon for dense kernels, and AdamW for vectors and depthwise kernels.

    Muon orthogonalises each kernel's momentum, which converges in fewer steps. Its update is
    scaled to the RMS of Adam's, so that both share one learning rate.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None or weight.ndim < 2 or weight.shape[1] == 1:
                    continue
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                self.state[weight].setdefault("step", torch.zeros(()))
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                update = _orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
                scale = _ADAM_UPDATE_RMS * max(update.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * scale)
                # AdamW skips a weight that has no gradient.
                weight.grad = None
        return super().step(closure)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Map every singular value to about 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (torch.linalg.norm(matrix) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
