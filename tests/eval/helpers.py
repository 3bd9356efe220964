import json
from pydoc_data.topics import topics

import torch

from ddpipe.data.tokenizer import BUILTIN, Tokenizer, TokenizerSpec
from ddpipe.model.config import ModelConfig
from ddpipe.model.transformer import Transformer
from ddpipe.recipe.ids import content_id
from ddpipe.runs.manifest import MANIFEST, Manifest
from ddpipe.runs.weights import load_model, write_part
from ddpipe.store.files import Store, file_id
from tests.helpers import write

TOKENIZER = Tokenizer(BUILTIN.read_bytes())
END = TOKENIZER.id_of("<|endoftext|>")
_TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
SENTENCES = list(dict.fromkeys(sentence for sentence in _TEXT.split(". ") if 30 < len(sentence) < 150))


def encode(text):
    return TOKENIZER.encode([text])[0].tolist()


def checkpoint_in(folder, max_length, vocab_size=4096, **changes):
    """A random model whose gains are not all 1, and which often ends a line or a text."""
    config = ModelConfig.preset("tiny", vocab_size, max_length).model_copy(update=changes)
    network, generator = Transformer(config), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in network.parameters():
            if weight.ndim == 1:
                weight.uniform_(0.5, 1.5, generator=generator)
        network.head_weight[[END, *encode("\n")]] *= 2
    json_bytes = BUILTIN.read_bytes()
    spec = TokenizerSpec(id=content_id(json_bytes), eos=END, bos=None, vocab_size=TOKENIZER.vocab_size)
    store, weights = Store(str(folder.resolve())), "weights-00000.safetensors"
    write_part(folder / weights, network.state_dict())
    store.write("tokenizer.json", json_bytes)
    files = {name: file_id(folder / name) for name in (weights, "tokenizer.json")}
    store.save(MANIFEST, Manifest(config=network.config, tokenizer=spec, files=files))
    return folder


def plain_logits(checkpoint):
    """The logits of a list of ids, with no batch and no cache."""
    network = load_model(checkpoint)[0].requires_grad_(False)
    return lambda ids: network(torch.tensor([ids]))[0]


@torch.no_grad()
def slow_line(prompt, logits_of, decode, end, new_tokens):
    """Greedy generation with no batch and no cache."""
    written = []
    while len(written) < new_tokens and "\n" not in decode(written).lstrip():
        token = logits_of(prompt + written)[-1].argmax().item()
        if token == end:
            break
        written.append(token)
    return next((line.strip() for line in decode(written).split("\n") if line.strip()), "")


class AttentionCalls(torch.overrides.TorchFunctionMode):
    """The shapes that attention is asked for, and those for which a GPU could take cuDNN."""

    def __enter__(self):
        self.shapes, self.open_to_cudnn = set(), set()
        return super().__enter__()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            self.shapes.add((args[0].shape, args[1].shape))
            if torch.backends.cuda.cudnn_sdp_enabled():
                self.open_to_cudnn.add((args[0].shape, args[1].shape))
        return function(*args, **(kwargs or {}))


def task_file(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


def mdqa_records(count, documents, offset=0):
    return [
        {
            "question": SENTENCES[n][: 20 + n],
            "answers": ["E", "no such answer"] if n % 2 else ["no such answer"],
            "ctxs": [{"title": f"T{d}", "text": SENTENCES[offset + n + d][:40]} for d in range(documents)],
        }
        for n in range(count)
    ]
