# For benchmarks/layouts.py, which gives the sources and the arms.
name: layouts
data: {tokenizer: builtin-4k, holdout: 0.02, deduplicate: false}
layout: {min_length: 64, max_length: 1024, remainder: drop}
schedule: {tokens_per_step: 8192, steps: 100}
model: {preset: tiny, architecture: qwen3}
train: {optimizer: muon, lr_schedule: wsd, lr: 0.032, parameter_groups: uniform, weight_decay: 0.033, warmup: 0.05, cooldown: 0.2}
eval: {held_out_tokens: 200K, every: 1000}
compare: {baseline: concat-masked, same_mix: true, match: time}
