"""The loader that `mlflow.pyfunc.load_model` calls. A copy of this file is stored with each registered model.

The model runs on ddpipe if that is installed, and otherwise on transformers. ddpipe's own environment usually lacks
transformers, and a serving environment usually lacks ddpipe.
"""

import math
from collections.abc import Callable
from typing import Any

import torch


def _load_pyfunc(folder: str) -> "TextModel":
    try:
        from ddpipe.eval.text_generator import TextGenerator
    except ImportError:
        return TextModel(TransformersGenerator(folder))
    return TextModel(TextGenerator(folder))


class TextModel:
    def __init__(self, generate: Callable[..., str]) -> None:
        self._generate = generate

    def predict(self, model_input: Any, params: dict[str, Any]) -> list[str]:
        """One text for each prompt. MLflow has made a table of the input, and filled in the default parameters."""
        prompts = model_input.iloc[:, 0].explode().tolist()  # a dict's list of prompts arrives in one cell
        for number, prompt in enumerate(prompts):
            if not isinstance(prompt, str):
                raise ValueError(f"Prompt {number} is {prompt!r:.60}. Give a text, or a list of texts.")
        for name, least in (("max_new_tokens", 1), ("temperature", 0)):
            if not least <= params[name] < math.inf:
                raise ValueError(f"{name} is {params[name]}. Give a number of at least {least}.")
        return [self._generate(prompt, **params) for prompt in prompts]


class TransformersGenerator:
    """Does what `ddpipe.eval.text_generator.TextGenerator` does, without ddpipe."""

    def __init__(self, folder: str) -> None:
        import transformers

        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
        stated = self._model.generation_config.eos_token_id
        ends = [self._tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        self._ends = [end for end in ends if end is not None]
        # A base model's own settings, such as a repetition penalty, would otherwise apply unasked.
        self._model.generation_config = transformers.GenerationConfig(
            eos_token_id=self._ends, pad_token_id=self._ends[0]
        )
        self._max_length = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or math.inf

    def __call__(self, prompt: str, max_new_tokens: int, temperature: float, seed: int, chat: bool) -> str:
        if chat:
            messages = [{"role": "user", "content": prompt}]
            ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        else:
            ids = self._tokenizer(prompt, split_special_tokens=True)["input_ids"] or self._ends[:1]
        if len(ids) >= self._max_length:
            raise ValueError(f"A prompt has {len(ids):,} tokens, and the context {self._max_length:,}. Shorten it.")
        options: dict[str, Any] = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        options["max_new_tokens"] = min(max_new_tokens, self._max_length - len(ids))
        inputs = torch.tensor([ids], device=self._model.device)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            output = self._model.generate(inputs, attention_mask=torch.ones_like(inputs), **options)[0].tolist()
        # The new tokens are decoded after the prompt's, since some tokenizers drop a leading space.
        start, whole = (
            self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            for tokens in (ids, output[:-1] if output[-1] in self._ends else output)
        )
        return str(whole[len(start) :])
