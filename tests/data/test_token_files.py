import gzip
import io
import struct
import subprocess
import sys

import numpy as np
import pytest

from ddpipe.data.tokenizer import BUILTIN
from ddpipe.errors import UserError
from tests.helpers import counting_tokenizer, encoded, jsonl, write

DOCUMENTS = [[5, 6, 7], [4000], list(range(10, 40)), [9, 8]]
STORED = [[*ids, 0] for ids in DOCUMENTS]


def flat(documents, dtype="<u2"):
    return np.concatenate(documents).astype(dtype).tobytes()


def megatron(folder, sequences, firsts, dtype="<u2", code=8, starts=None):
    lengths = np.array([len(ids) for ids in sequences], "<i4")
    starts = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize if starts is None else np.array(starts)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(sequences), len(firsts))
    write(folder / "a.idx", header + lengths.tobytes() + flat([starts], "<i8") + flat([firsts], "<i8"))
    return write(folder / "a.bin", flat(sequences, dtype))


def dolma(folder, documents, dtype="<u2"):
    ends = np.cumsum([len(ids) for ids in documents])
    rows = "".join(f"{end - len(ids)},{end},id,s3://b/é.gz,1\n" for ids, end in zip(documents, ends, strict=True))
    write(folder / "a.csv.gz", gzip.compress(rows.encode()))
    return write(folder / "a.npy", flat(documents, dtype))


def llmc(ids, magic=20240520, dtype="<u2"):
    return np.array([magic, 1, len(ids), *[0] * 253], "<i4").tobytes() + flat([ids], dtype)


def npy(ids):
    sink = io.BytesIO()
    np.save(sink, np.array(ids, np.uint16))
    return sink.getvalue()


@pytest.mark.parametrize("dtype, code", [("<u2", 8), ("<i4", 4), ("<i8", 5)])
@pytest.mark.parametrize("with_eos", [True, False])
def test_megatron_documents_may_be_several_sequences_or_none(dtype, code, with_eos, tmp_path, documents):
    first, *rest = STORED if with_eos else DOCUMENTS
    path = megatron(tmp_path / "m", [first[:1], first[1:], *rest], [0, 2, 2, 3, 4, 5], dtype, code)
    assert documents(path) == documents(path.parent) == STORED


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_dolma_with_and_without_its_csv(dtype, tmp_path, documents):
    path = dolma(tmp_path / "d", STORED, dtype)
    assert documents(path.parent) == STORED
    path.with_name("a.csv.gz").unlink()
    assert documents(path.parent) == STORED


def test_nanogpt(tmp_path, documents):
    assert documents(write(tmp_path / "train.bin", flat(STORED))) == STORED


@pytest.mark.parametrize("save, suffix", [(llmc, "bin"), (npy, "npy")])
def test_documents_run_across_numbered_files_wherever_those_are_cut(save, suffix, tmp_path, documents):
    stream = [token for ids in DOCUMENTS for token in [0, *ids]]
    for cut in range(1, len(stream)):
        write(tmp_path / "s" / f"web_train_000000.{suffix}", save(stream[:cut]))
        write(tmp_path / "s" / f"web_train_000001.{suffix}", save(stream[cut:]))
        assert sorted(documents(tmp_path / "s")) == sorted(STORED), cut


def test_wide_ids_survive_and_bos_is_not_stored(tmp_path, documents):
    path = write(tmp_path / "a.bin", llmc([0, 999_999, 70_000, 65_536, 0, 999_999, 3], 20240801, "<u4"))
    found = documents(path, data__tokenizer=counting_tokenizer(tmp_path), data__bos="<s>")
    assert found == [[70_000, 65_536, 0], [3, 0]]


def test_files_that_datatrove_writes(tmp_path, peers, documents):
    texts = [f"Document {number}: " + "words and more " * number for number in range(40)]
    write(tmp_path / "text" / "a.jsonl", jsonl(texts))
    script = f"""
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer, MegatronDocumentTokenizer
options = dict(tokenizer_name_or_path={str(BUILTIN)!r}, eos_token="<|endoftext|>")
DocumentTokenizer("datatrove", shuffle_documents=False, **options).run(JsonlReader("text").run())
MegatronDocumentTokenizer("megatron", **options).run(JsonlReader("text").run())
"""
    subprocess.run([sys.executable, "-c", script], env=peers, cwd=tmp_path, check=True)
    assert documents(tmp_path / "datatrove") == documents(tmp_path / "megatron") == encoded(texts)


def crashed_dolma(folder):
    path = dolma(folder, STORED)
    return write(path, path.read_bytes() + bytes(10_000))


DAMAGED = {
    "do not add up": lambda folder: megatron(folder, STORED, range(5), starts=[0, 6, 8, 68]),
    "does not fit": crashed_dolma,
    "ends in zeros": lambda folder: write(folder / "a.npy", flat(STORED) + bytes(10_000)),
    "cut short": lambda folder: write(folder / "a.bin", llmc([0, 1, 2, 3])[:-2]),
    "outside the 4,096": lambda folder: write(folder / "a.bin", flat([[1, 2, 50_000, 0]])),
    "no end-of-text id": lambda folder: write(folder / "a.bin", flat(DOCUMENTS)),
    "Decompress it": lambda folder: write(folder / "a.bin.gz", gzip.compress(flat(STORED))),
    "needs its .ds.index": lambda folder: write(folder / "a.ds", flat(STORED)),
    "shuffled in chunks": lambda folder: write(folder / "0_chunk_shuffled.ds", flat(STORED)),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_file_that_cannot_be_trusted_is_refused(cause, tmp_path, documents):
    with pytest.raises(UserError, match=cause):
        documents(DAMAGED[cause](tmp_path / "t"))
