"""The optimizers. Each works on this rank's shard of every weight."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ddpipe.model.parameter_groups import Group
from ddpipe.ranks.fsdp import local_shard
from ddpipe.ranks.world import ProcessGroup


class AdamW:
    """torch's fused AdamW kernel. Called directly, it clips gradients in the same pass, and its state is plain
    tensors that already exist when the memory probe runs."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        groups: Mapping[str, Group],
        weight_decay: float,
        betas: tuple[float, float],
    ) -> None:
        """`groups` has each parameter's multiples of the learning rate and of `weight_decay`."""
        self.parameters, self.weight_decay, self.betas = parameters, weight_decay, betas
        self._names: dict[Group, list[str]] = {}
        for name in parameters:
            self._names.setdefault(groups[name], []).append(name)
        self.exp_avg = {name: torch.zeros_like(local_shard(weight)) for name, weight in parameters.items()}
        self.exp_avg_sq = {name: torch.zeros_like(average) for name, average in self.exp_avg.items()}
        self.step_counts = {name: average.new_zeros(()) for name, average in self.exp_avg.items()}

    def state(self) -> dict[str, Tensor]:
        """This rank's shards of the optimizer state, by their names in a checkpoint."""
        kinds = {"mean": self.exp_avg, "square": self.exp_avg_sq}
        return {f"{name}.{kind}": value for kind, values in kinds.items() for name, value in values.items()}

    def set_step_count(self, updates: int) -> None:
        """Sets the number of updates that the state has seen, which bias correction needs."""
        for count in self.step_counts.values():
            count.fill_(updates)

    def step_count(self) -> int:
        """The number of updates that the state has seen. Skipped steps are none."""
        return int(next(iter(self.step_counts.values()), 0))

    def update(self, lr: float, divisor: Tensor | None, skip: Tensor | None = None) -> None:
        """Updates the weights with their gradients divided by `divisor`.

        If `skip` is true, neither weights nor state change, whatever the gradients hold. It is a tensor, so that the
        host need not wait for its value.
        """
        found_inf = None if skip is None else skip.float()
        for group, names in self._names.items():
            adamw(
                [local_shard(self.parameters[name]) for name in names],
                [local_shard(self.parameters[name].grad) for name in names],
                [self.exp_avg[name] for name in names],
                [self.exp_avg_sq[name] for name in names],
                [],
                [self.step_counts[name] for name in names],
                fused=True,
                grad_scale=divisor,
                found_inf=found_inf,
                lr=lr * group.lr,
                beta1=self.betas[0],
                beta2=self.betas[1],
                eps=1e-8,
                weight_decay=self.weight_decay * group.weight_decay,
                amsgrad=False,
                maximize=False,
            )


MOMENTUM = 0.95
_BUCKET_SIZE = 2**26  # the most weights that a rank orthogonalises at once, unless one matrix has more


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings each matrix's singular values near 1, by five Newton-Schulz steps (Jordan et al., 2024)."""
    if matrices.size(1) > matrices.size(2):  # the Gram matrix of the shorter side is the cheaper
        return orthogonalise(matrices.mT).mT
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(AdamW):
    """Orthogonalised momentum for `matrices`, and AdamW for the other weights.

    The momentum stays sharded, but orthogonalising needs a whole matrix. So an all-to-all gives each rank all rows of
    some matrices, it orthogonalises those, and a second all-to-all returns the shards.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        groups: Mapping[str, Group],
        weight_decay: float,
        betas: tuple[float, float],
        matrices: Mapping[str, list[int]],
        group: ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        others = {name: weight for name, weight in parameters.items() if name not in matrices}
        super().__init__(others, groups, weight_decay, betas)
        self.group, self.dtype = group, dtype
        self.matrices = {name: parameters[name] for name in matrices}
        self.momenta = {name: torch.zeros_like(local_shard(weight)) for name, weight in self.matrices.items()}
        self._buckets: list[tuple[list[int], list[str]]] = []
        for (rows, _), alike in itertools.groupby(matrices, lambda name: (matrices[name], parameters[name].shape)):
            names = list(alike)
            most = group.size * max(1, _BUCKET_SIZE // parameters[names[0]].numel())
            self._buckets += [(rows, names[at : at + most]) for at in range(0, len(names), most)]

    def state(self) -> dict[str, Tensor]:
        return super().state() | {f"{name}.momentum": momentum for name, momentum in self.momenta.items()}

    def update(self, lr: float, divisor: Tensor | None, skip: Tensor | None = None) -> None:
        super().update(lr, divisor, skip)
        for rows, names in self._buckets:
            weights = [local_shard(self.matrices[name]) for name in names]
            gradients = [local_shard(self.matrices[name].grad) for name in names]
            momenta = [self.momenta[name] for name in names]
            if divisor is not None:
                torch._foreach_div_(gradients, divisor)
            skip = weights[0].new_zeros((), dtype=torch.bool) if skip is None else skip
            # A gradient that equals the momentum leaves it as it is. Multiplying by zero would not remove a NaN.
            for gradient, momentum in zip(gradients, momenta, strict=True):
                torch.where(skip, momentum, gradient, out=gradient)
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov momentum
            torch._foreach_mul_(weights, torch.where(skip, 1.0, 1 - lr * self.weight_decay))
            torch._foreach_add_(weights, self._directions(gradients, rows, skip), alpha=-lr)

    def _directions(self, shards: list[Tensor], rows: list[int], skip: Tensor) -> list[Tensor]:
        """`rows` are the row counts of the matrices that are fused in each weight. Shards cut across those matrices."""
        ranks, (local_rows, columns) = self.group.size, shards[0].shape
        per_rank, shard_rows = -(-len(shards) // ranks), -(-sum(rows) // ranks)
        padded = shards[0].new_zeros(ranks * per_rank, shard_rows, columns, dtype=self.dtype)
        torch._foreach_copy_(list(padded[: len(shards), :local_rows]), shards)
        padded.masked_fill_(skip, 0)  # zeros stay zeros when they are orthogonalised
        whole = self.group.all_to_all(padded.view(ranks, per_rank, shard_rows, columns)).transpose(0, 1).flatten(1, 2)
        for part in whole[:, : sum(rows)].split(rows, 1):
            # This matches the size of AdamW's updates, so that its learning rate and weight decay carry over
            # (arXiv 2502.16982).
            part.copy_(orthogonalise(part) * (0.2 * max(part.shape[1:]) ** 0.5))
        returned = self.group.all_to_all(whole.view(per_rank, ranks, shard_rows, columns).transpose(0, 1))
        return list(returned.flatten(0, 1)[: len(shards), :local_rows].float())
