"""The scaling rules: which shapes a model may have, and the tokens and the batch size that suit each.

From about 10^8 parameters they are nanochat's. Below that they are fitted to runs on a CPU, where a step's fixed costs
and the output head favour a larger model on fewer tokens.
"""

import math

from ddpipe.model.config import ModelConfig

TOKENS_PER_PARAMETER = 12
_WIDTHS = [64, 96, 128, *range(192, 768, 64), *range(768, 2048, 128), *range(2048, 8193, 256)]


def shapes(vocab_size: int, max_length: int) -> list[ModelConfig]:
    """From the smallest. There is a layer for every 64 of width up to 32 layers, and then for every 128."""
    found = []
    for width in _WIDTHS:
        layers, heads = max(2, min(width // 64, max(32, width // 128))), max(1, width // (64 if width < 768 else 128))
        found.append(ModelConfig.preset("tiny", vocab_size, max_length).resized(width, layers, heads).as_qwen3())
    return found


def optimal_tokens(model: ModelConfig) -> float:
    """The tokens at which no other shape would do better for the same compute. The embedding does not count."""
    parameters = model.parameters - model.vocab_size * model.width
    return float(parameters * min(TOKENS_PER_PARAMETER, 2.5 * (parameters / 5e5) ** 0.3))


def batch_size(tokens: float) -> int:
    """A power of two. It follows Power Lines (arXiv 2505.13738), but leaves a short run over a thousand steps."""
    return 1 << max(0, round(math.log2(min(2**19 * (tokens / 1.3e9) ** 0.383, tokens / 1400))))
