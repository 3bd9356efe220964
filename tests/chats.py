"""A tokenizer with chat tokens, templates of each kind, and conversations to render."""

import json
import random

from ddpipe.data.tokenizer import BUILTIN
from tests.helpers import write

START, END = "<|im_start|>", "<|im_end|>"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    "plain": "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content | trim + '<|im_end|>\\n' }}"
    "{% endfor %}" + _PROMPT,
    "generation": "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>' }}"
    "{% endif %}{{ '\\n' }}{% endfor %}" + _PROMPT,
    # As Qwen3's: earlier turns lose their reasoning, and the last one always has a block for it.
    "rewriting": """{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
    {% set text = m.content.split('</think>')[-1].lstrip() if m.role == 'assistant' else m.content %}
    {% if m.role == 'assistant' and loop.last %}
        {% set thought = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}
        {% set text = '<think>' + thought + '</think>' + text %}
    {% endif %}
    {{- '<|im_start|>' + m.role + '\\n' + text -}}
    {% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' -}}
{% endfor %}"""
    + _PROMPT,
    # As Mistral's: no header for the assistant, and the system message moves to the last question.
    "moving": "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content + eos_token }}"
    "{% else %}{{ raise_exception('Only user and assistant roles are supported') }}{% endif %}{% endfor %}",
}


def chat_tokenizer(folder, template, config=None):
    """The built-in tokenizer, or another tokenizer.json, with two more special tokens."""
    config = config or json.loads(BUILTIN.read_text())
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    size = len(config["model"]["vocab"])
    config["added_tokens"] += [{"id": size + at, "content": text, **flags} for at, text in enumerate((START, END))]
    write(folder / "tokenizer.json", json.dumps(config))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": START, "eos_token": END}
    write(folder / "tokenizer_config.json", json.dumps(settings | {"chat_template": TEMPLATES.get(template, template)}))
    return str(folder)


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def random_chats(count, most_words, seed=0):
    """Each begins with its number."""
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(["the", "class", "of", "a", "name"], k=rng.randint(1, rng.randint(1, most_words))))

    return [turns(f"{number} {text()}", *(text() for _ in range(rng.choice([1, 3])))) for number in range(count)]


def save_chats(path, chats):
    return write(path, "".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
