"""The loop that anyone would write first, as the yardstick for gpu.py and train.py."""

import torch
from torch.nn import functional as F

from ddpipe.model.transformer import Transformer


class PlainLoop:
    """The same model in eager PyTorch: whole logits, torch's default AdamW, and its own choice of attention."""

    def __init__(self, config, device, micro_batch, bf16=False):
        with device:
            self.model = Transformer(config)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, betas=(0.9, 0.95), weight_decay=0.1)
        self.device, self.micro_batch, self.bf16 = device, micro_batch, bf16

    def backward(self, inputs, targets):
        rows, total = max(1, self.micro_batch // inputs.size(1)), 0
        for part, wanted in zip(inputs.split(rows), targets.split(rows), strict=True):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
                logits = self.model(part).flatten(0, 1).float()
            share = len(part) / len(inputs)
            loss = F.cross_entropy(logits, wanted.flatten())
            (share * (loss + 1e-4 * logits.logsumexp(1).square().mean())).backward()
            total += share * loss.detach()
        return total

    def step(self, inputs, targets):
        loss = self.backward(inputs, targets)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()
