"""Train `builtin-4k`: a byte-level BPE on the demo's corpus, Python's library and help topics.

Needs tokenizers 0.23, since 1.0 has no trainers. The shipped file was trained on Python 3.11.7.
Its hash is part of every id made with it, so a new tokenizer must get a new name.

    PYTHONPATH=.venv/peers .venv/bin/python infra/train_builtin_tokenizer.py OUTPUT.json
"""

import sys

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ddpipe.jobs.demo import demo_texts

tokenizer = Tokenizer(models.BPE())
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = decoders.ByteLevel()
trainer = trainers.BpeTrainer(
    vocab_size=4096,
    special_tokens=["<|endoftext|>"],
    initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    show_progress=False,
)
texts = demo_texts()
# The help topics count five times, so that prose gets its share of the merges.
tokenizer.train_from_iterator(texts["library"] + 5 * texts["help"], trainer)
tokenizer.save(sys.argv[1], pretty=False)
