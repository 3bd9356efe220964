"""Keys and values kept from earlier tokens, for generating."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ddpipe.model.attention import sdpa, without_cudnn


class Cache:
    """The first call takes prompts padded on the right; each later one appends to every row's own end.

    `lengths` are the prompts' true lengths, and `room` is how many more tokens a row may get.
    """

    def __init__(self, lengths: Tensor, room: int) -> None:
        self.lengths, self.room = lengths, room
        self.layers: list[tuple[Tensor, Tensor]] = []
        self._used = 0

    def advance(self, inputs: Tensor) -> Tensor:
        """Make room for these tokens, and give their positions."""
        rows, length = inputs.shape
        self._positions = torch.arange(length, device=inputs.device).expand(rows, -1)
        if self.layers:
            if length > self.room:
                raise ValueError(f"the cache has room for {self.room} more tokens, not {length}")
            self._positions = self._positions + self.lengths[:, None]
            self.lengths, self.room = self.lengths + length, self.room - length
        self.lengths = self.lengths.to(inputs.device)
        self._used += length
        return self._positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (part.unflatten(0, self._positions.shape) for part in (q, k, v))
        if layer == len(self.layers):
            keys, values = (F.pad(part.transpose(1, 2), (0, 0, 0, self.room)) for part in (k, v))
            self.layers.append((keys, values))
            return sdpa(q, k, v).flatten(0, 1)
        keys, values = (part[:, :, : self._used] for part in self.layers[layer])
        rows = torch.arange(len(q), device=q.device)[:, None]
        keys[rows, :, self._positions], values[rows, :, self._positions] = k, v
        seen = torch.arange(self._used, device=q.device) <= self._positions[:, None, :, None]
        # Of the kernels that take a mask, none but cuDNN and the unfused one takes grouped queries. So the
        # heads of a group stand in line, as more queries of their one key head.
        groups = q.unflatten(2, (k.size(2), -1)).permute(0, 2, 3, 1, 4)
        seen = seen.repeat(1, 1, groups.size(2), 1)
        with without_cudnn():
            result = F.scaled_dot_product_attention(groups.flatten(2, 3), keys, values, seen)
        return result.reshape(groups.shape).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)

    def select(self, rows: Tensor) -> None:
        """Keep these rows, by index or mask. A repeated index lets several endings share a prompt."""
        self.lengths = self.lengths[rows]
        self.layers = [(keys[rows], values[rows]) for keys, values in self.layers]
