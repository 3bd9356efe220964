"""Text in, text out, from a model that is loaded once.

Models in MLflow's registry carry code that calls this class, so its name and its arguments must not change.
"""

import functools
import itertools
from dataclasses import replace
from datetime import datetime

import torch

from ddpipe.data.chat_template import ChatTemplate
from ddpipe.data.chat_tokenizer import ChatTokenizer
from ddpipe.data.readers.records import Conversation
from ddpipe.data.tokenizer import tokenizer_files
from ddpipe.eval.generation import continuation, decode_until_eos
from ddpipe.eval.loading import load
from ddpipe.eval.precision import load_in_best_dtype
from ddpipe.ranks.world import World


class TextGenerator:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        if torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
            self._model = load_in_best_dtype(functools.partial(load, folder), World(device))[0]
        else:
            self._model = load(folder, torch.device("cpu"))

    def __call__(self, prompt: str, max_new_tokens: int, temperature: float, seed: int, chat: bool) -> str:
        """The prompt's continuation or, with `chat`, the answer to it. It ends at EOS, or when the context is full."""
        model = self._model
        if chat:
            context = self._chat_tokenizer.prompt(Conversation([{"role": "user", "content": prompt}]))
            model = replace(model, bos_ids=[], ends=[*self._chat_tokenizer.stops, *model.ends])
        else:
            [context] = model.encode([prompt])
        if (length := len(model.prompt(context))) >= model.max_length:
            raise ValueError(f"A prompt has {length:,} tokens, and the context {model.max_length:,}. Shorten it.")
        tokens = continuation(model, context, temperature, seed)
        return decode_until_eos(
            model, context, itertools.islice(tokens, min(max_new_tokens, model.max_length - length))
        )

    @functools.cached_property
    def _chat_tokenizer(self) -> ChatTokenizer:
        files = tokenizer_files(self._folder)
        return ChatTokenizer(files.json, ChatTemplate.of("This model", files.settings), datetime.now())
