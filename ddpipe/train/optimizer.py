"""The optimizers. Each works on this rank's rows of every weight."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ddpipe.ranks.parallel import local
from ddpipe.ranks.world import Team


class AdamW:
    """torch's fused kernel on this rank's rows. Called directly, it clips in the same pass, and its
    state is plain tensors that exist before step 0, when memory is measured."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float, betas: tuple[float, float]) -> None:
        self.parameters, self.decay, self.betas = parameters, decay, betas
        self.means = {name: torch.zeros_like(local(weight)) for name, weight in parameters.items()}
        self.squares = {name: torch.zeros_like(mean) for name, mean in self.means.items()}
        self.counts = {name: mean.new_zeros(()) for name, mean in self.means.items()}

    def moments(self) -> dict[str, Tensor]:
        kinds = {"mean": self.means, "square": self.squares}
        return {f"{name}.{kind}": value for kind, values in kinds.items() for name, value in values.items()}

    def seek(self, updates: int) -> None:
        """Take the moments to be those of so many updates."""
        for count in self.counts.values():
            count.fill_(updates)

    def update(self, lr: float, divisor: Tensor | None) -> None:
        """Take a step along the gradient over `divisor`. The norms' gains do not decay."""
        for axes, decay in ((2, self.decay), (1, 0.0)):
            names = [name for name, mean in self.means.items() if mean.ndim == axes]
            adamw(
                [local(self.parameters[name]) for name in names],
                [local(self.parameters[name].grad) for name in names],
                [self.means[name] for name in names],
                [self.squares[name] for name in names],
                [],
                [self.counts[name] for name in names],
                fused=True,
                grad_scale=divisor,
                lr=lr,
                beta1=self.betas[0],
                beta2=self.betas[1],
                eps=1e-8,
                weight_decay=decay,
                amsgrad=False,
                maximize=False,
            )


MOMENTUM = 0.95
_TURN = 2**26  # the most weights that a rank orthogonalises at once, unless one matrix has more


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by five Newton-Schulz steps (Jordan et al., 2024)."""
    if matrices.size(1) > matrices.size(2):  # the Gram matrix of the shorter side is the cheaper
        return orthogonalise(matrices.mT).mT
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(AdamW):
    """Orthogonalised momentum for `matrices`, and AdamW for the other weights.

    Momentum stays sharded, but orthogonalising needs a matrix whole. So the ranks trade rows: each gets all rows
    of some matrices, works on just those, and sends the rows back.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        decay: float,
        betas: tuple[float, float],
        matrices: Mapping[str, list[int]],
        team: Team,
        dtype: torch.dtype,
    ) -> None:
        super().__init__({name: own for name, own in parameters.items() if name not in matrices}, decay, betas)
        self.team, self.dtype = team, dtype
        self.matrices = {name: parameters[name] for name in matrices}
        self.momenta = {name: torch.zeros_like(local(weight)) for name, weight in self.matrices.items()}
        self._turns: list[tuple[list[int], list[str]]] = []
        for (rows, _), alike in itertools.groupby(matrices, lambda name: (matrices[name], parameters[name].shape)):
            names = list(alike)
            most = team.size * max(1, _TURN // parameters[names[0]].numel())
            self._turns += [(rows, names[at : at + most]) for at in range(0, len(names), most)]

    def moments(self) -> dict[str, Tensor]:
        return super().moments() | {f"{name}.momentum": momentum for name, momentum in self.momenta.items()}

    def update(self, lr: float, divisor: Tensor | None) -> None:
        super().update(lr, divisor)
        for rows, names in self._turns:
            weights, momenta = [local(self.matrices[name]) for name in names], [self.momenta[name] for name in names]
            gradients = [local(self.matrices[name].grad) for name in names]
            if divisor is not None:
                torch._foreach_div_(gradients, divisor)
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov's look ahead
            torch._foreach_mul_(weights, 1 - lr * self.decay)
            torch._foreach_add_(weights, self._directions(gradients, rows), alpha=-lr)

    def _directions(self, shards: list[Tensor], rows: list[int]) -> list[Tensor]:
        """`rows` are those of the matrices that are stacked in a weight. Shards cut across them."""
        ranks, (own, columns) = self.team.size, shards[0].shape
        each, share = -(-len(shards) // ranks), -(-sum(rows) // ranks)
        padded = shards[0].new_zeros(ranks * each, share, columns, dtype=self.dtype)
        torch._foreach_copy_(list(padded[: len(shards), :own]), shards)
        whole = self.team.trade(padded.view(ranks, each, share, columns)).transpose(0, 1).flatten(1, 2)
        for part in whole[:, : sum(rows)].split(rows, 1):
            # This scale gives the size of AdamW's updates, so that its rate and decay carry over (arXiv 2502.16982).
            part.copy_(orthogonalise(part) * (0.2 * max(part.shape[1:]) ** 0.5))
        returned = self.team.trade(whole.view(each, ranks, share, columns).transpose(0, 1))
        return list(returned.flatten(0, 1)[: len(shards), :own].float())
