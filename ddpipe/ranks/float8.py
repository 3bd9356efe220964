"""The linear layer for fp8 training. It imports torchao, which is optional."""

from typing import cast

from torch import Tensor
from torch.nn import functional as F
from torchao.float8.float8_linear import Float8Linear


class Float8WhileTraining(Float8Linear):  # type: ignore[misc]
    """Eval mode skips fp8: a score should be that of the exported model, and not depend on the rest of its batch."""

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, super().forward(x)) if self.training else F.linear(x, self.weight, self.bias)
