# For benchmarks/optimizers.sh, which gives the sources, and the arms with their learning rates.
name: optimizers
data: {tokenizer: builtin-4k, holdout: 0.02, deduplicate: false}
layout: {min_length: 64, max_length: 512, remainder: drop}
schedule: {tokens_per_step: 2048, mixture: equal, cycles: 10}
model: {preset: tiny, width: 96, layers: 3}
eval: {held_out_tokens: 100K, every: 80}
