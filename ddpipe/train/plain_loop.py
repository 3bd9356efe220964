"""A plain PyTorch training loop: the reference for the trainer's speed, and in fp32 for its results."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ddpipe.model.attention import SDPA, causal
from ddpipe.model.config import ModelConfig
from ddpipe.model.execution import Execution
from ddpipe.model.transformer import Transformer


class PlainLoop:
    """The same model in eager PyTorch, with unchunked logits and torch's default AdamW and attention kernel."""

    def __init__(self, config: ModelConfig, device: torch.device, micro_batch: int, bf16: bool = False) -> None:
        with device:
            self.model = Transformer(config)
        self.execution = Execution(SDPA._replace(rows=causal))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, betas=(0.9, 0.95), weight_decay=0.1)
        self.device, self.micro_batch, self.bf16 = device, micro_batch, bf16

    def backward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        rows, total = max(1, self.micro_batch // inputs.size(1)), torch.zeros((), device=self.device)
        for part, wanted in zip(inputs.split(rows), targets.split(rows), strict=True):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
                logits = self.model(part, execution=self.execution).flatten(0, 1).float()
            share = len(part) / len(inputs)
            loss = F.cross_entropy(logits, wanted.flatten())
            (share * (loss + 1e-4 * logits.logsumexp(1).square().mean())).backward()
            total += share * loss.detach()
        return total

    def step(self, inputs: Tensor, targets: Tensor) -> float:
        loss = self.backward(inputs, targets)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()
