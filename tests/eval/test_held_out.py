import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from ddpipe.eval import held_out
from ddpipe.eval.held_out import score_held_out
from ddpipe.layout.holdout import HeldOut
from ddpipe.runs.weights import load_model
from tests.eval.helpers import END, SENTENCES, TOKENIZER, encode, plain_logits

TEXTS = [("a", "é"), ("a", " ".join(SENTENCES[:40])), *(("b", " ".join(SENTENCES[n : 2 * n])) for n in range(1, 9))]
DOCUMENTS = [HeldOut(source, np.array([*encode(text), END], dtype=np.uint16)) for source, text in TEXTS]


def scored(token_losses, documents, batch_tokens=1024):
    settings = {"bos_id": END, "decode": TOKENIZER.decode, "max_length": 512, "device": torch.device("cpu")}
    return score_held_out(token_losses, documents, batch_tokens=batch_tokens, **settings)


@pytest.mark.parametrize("batch_tokens", [512, 2048])
def test_the_figures_are_those_of_each_document_alone(batch_tokens, checkpoint):
    network, logits_of, shapes = load_model(checkpoint)[0], plain_logits(checkpoint), set()

    def token_losses(inputs, targets, group):
        shapes.add(inputs.numel())
        return network.token_losses(inputs, targets)

    found = scored(token_losses, DOCUMENTS, batch_tokens)
    rows = [document.tokens[:512].tolist() for document in DOCUMENTS]
    losses = [cross_entropy(logits_of([END, *row[:-1]]), torch.tensor(row), reduction="none") for row in rows]
    sizes = [2, len(TOKENIZER.decode(rows[1]).encode()), *(len(text.encode()) for _, text in TEXTS[2:])]
    for figures, some in [(found, slice(None)), (found["by_source"]["a"], slice(2))]:
        nats = torch.cat(losses[some])
        assert figures["tokens"] == len(nats) and figures["loss"] == pytest.approx(nats.mean().item())
        assert figures["bits_per_byte"] == pytest.approx(nats.sum().item() / math.log(2) / sum(sizes[some]))
    ends = [loss[-1].item() for loss, row in zip(losses, rows, strict=True) if row[-1] == END]
    assert len(ends) == 9 and found["eos_loss"] == pytest.approx(np.mean(ends))
    assert scored(token_losses, DOCUMENTS[1:2])["eos_loss"] is None  # it does not end within 512 tokens
    assert [span["end"] for span in found["by_position"]] == [16, 32, 64, 128, 256, 512]
    for span in found["by_position"]:
        nats = torch.cat([loss[span["start"] : span["end"]] for loss in losses])
        assert (span["tokens"], span["loss"]) == (len(nats), pytest.approx(nats.mean().item()))
    assert batch_tokens // 2 < max(shapes) <= batch_tokens


def test_reading_long_documents_in_chunks_changes_nothing(model, monkeypatch):
    monkeypatch.setattr(held_out, "CHUNK", 100)
    found, whole = (held_out.held_out_loss(variant, DOCUMENTS) for variant in (replace(model, network=None), model))
    assert found["by_position"] == [pytest.approx(span) for span in whole["by_position"]]


def test_no_documents_give_no_figures():
    assert scored(None, []) is None
