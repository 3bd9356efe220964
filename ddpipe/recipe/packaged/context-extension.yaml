# Extend a pretrained model from 8,192 tokens of context to 32,768. Most steps stay short and cheap,
# and each cycle of the curriculum ends on the longest sequences.
name: context-extension
data:
  # The tokenizer is the model's own. The corpus needs long documents, such as books, code or papers;
  # `ddpipe plan` says whether each bucket holds enough.
  sources:
    - path: corpus
layout:
  min_length: 1024
  max_length: 32768
schedule:
  tokens_per_step: 2^19
  tokens: 1B
  mixture: equal
  curriculum: grow-p2
model:
  from_pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  rope_base: 1000000 # the model's own is 100,000
train:
  lr: 3.0e-5
  lr_schedule: cosine
eval:
  tasks: [passkey]
