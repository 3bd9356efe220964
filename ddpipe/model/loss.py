"""Chunked cross-entropy: the logits exist for only a chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

PADDING = -100
"""The target that the loss ignores, as torch's `ignore_index`."""

CrossEntropy = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]]
"""From a chunk's logits, targets and z-loss weight: the summed cross-entropy, the z-loss, and the logits' gradient."""


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


def soft_capped(kernel: CrossEntropy, cap: float) -> CrossEntropy:
    def capped(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor, Tensor]:
        logits = soft_cap(logits, cap)
        slope = 1 - (logits / cap).square()
        entropy, penalty, gradient = kernel(logits, targets, z_loss)
        return entropy, penalty, gradient.mul_(slope)

    return capped


def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor, size: int, cap: float | None = None) -> Tensor:
    losses = [
        torch.nn.functional.cross_entropy(soft_cap(part @ weight.T, cap).float(), wanted, reduction="none")
        for part, wanted in zip(hidden.split(size), targets.split(size), strict=True)
    ]
    return torch.cat(losses)


def eager_cross_entropy(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor, Tensor]:
    """A `CrossEntropy` that works in place, to make the fewest passes over the logits with eager kernels."""
    real, targets = (targets != PADDING)[:, None], targets.clamp(min=0)[:, None]
    work = logits.float()
    right, top = work.gather(1, targets), work.amax(1, keepdim=True)
    total = work.sub_(top).exp_().sum(1, keepdim=True)
    log_z = (top + total.log()) * real
    work.mul_((real + 2 * z_loss * log_z) / total).scatter_add_(1, targets, -real.float())
    return (log_z - right * real).sum(), z_loss * log_z.square().sum(), work.to(logits.dtype)


def fusable_cross_entropy(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor, Tensor]:
    """A `CrossEntropy` with no scatter, so that a compiler can fuse it and keep no fp32 copy of the logits."""
    real, targets = (targets != PADDING)[:, None], targets[:, None]
    # Written out, this is the pattern that Inductor reduces in one pass over the logits. `logsumexp` takes two.
    work = logits.float()
    top = work.amax(1, keepdim=True)
    shares = (work - top).exp()
    total = shares.sum(1, keepdim=True)
    log_z = top + total.log()
    right = logits.gather(1, targets.clamp(min=0)).float()
    wanted = torch.arange(logits.size(1), device=logits.device) == targets
    gradient = shares * (real * (1 + 2 * z_loss * log_z) / total) - wanted.float()
    return ((log_z - right) * real).sum(), z_loss * (log_z.square() * real).sum(), gradient.to(logits.dtype)


def distilling(hidden: Tensor, head: Tensor, targets: Tensor, weight: float) -> CrossEntropy:
    """A kernel whose objective is the KL divergence from a teacher, times `weight`. `hidden` and `head` are the
    teacher's. In place of targets, it takes the tokens' indices."""

    def kernel(logits: Tensor, at: Tensor, _: float) -> tuple[Tensor, Tensor, Tensor]:
        ours, theirs = logits.float().log_softmax(1), (hidden[at] @ head.T).float().log_softmax(1)
        entropy = torch.nn.functional.nll_loss(ours, targets[at], reduction="sum")
        scale, wanted = weight * (targets[at] != PADDING)[:, None], theirs.exp()
        divergence = (theirs.sub_(ours).mul_(wanted).sum(1, keepdim=True) * scale).sum()
        return entropy, divergence - entropy, ours.exp_().sub_(wanted).mul_(scale).to(logits.dtype)

    return kernel


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds a product to the fp32 `total`. Only cuBLAS can add a product of bf16 matrices without rounding it first."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total += left @ right


class LinearCrossEntropy(torch.autograd.Function):
    """The output projection fused with the loss. Returns the objective and the cross-entropy alone, summed over tokens.

    Each chunk's gradient is computed in the forward pass, while its logits exist, so nothing is computed twice.
    """

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, z_loss: float, kernel: CrossEntropy, size: int
    ) -> tuple[Tensor, Tensor]:
        head = weight.to(hidden.dtype)
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if context.needs_input_grad[1] else None
        sums: list[Tensor] = []
        for part, wanted, d_part in zip(*(t.split(size) for t in (hidden, targets, d_hidden)), strict=True):
            entropy, penalty, d_logits = kernel(part @ head.T, wanted, z_loss)
            torch.mm(d_logits, head, out=d_part)
            if d_weight is not None:
                _add_product(d_weight, d_logits.T, part)
            sums += entropy, penalty
            del d_logits
        entropy, penalty = torch.stack(sums).view(-1, 2).sum(0)
        entropy = entropy.clone()
        context.save_for_backward(d_hidden, d_weight)
        context.mark_non_differentiable(entropy)
        return entropy + penalty, entropy

    @staticmethod
    def backward(context: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = context.saved_tensors
        d_weight = None if d_weight is None else d_weight * scale
        # Multiplying in bf16 would round the scale first, so it would differ from the one that the head gets.
        return (d_hidden.float() * scale).to(d_hidden.dtype), d_weight, None, None, None, None


linear_cross_entropy: Callable[[Tensor, Tensor, Tensor, float, CrossEntropy, int], tuple[Tensor, Tensor]] = (
    LinearCrossEntropy.apply
)
