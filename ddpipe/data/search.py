"""Finds the documents that hold a phrase. It searches their decoded text, so the tokens' boundaries play no part."""

import re
from typing import NamedTuple

import numpy as np

from ddpipe.data.grouping import records_within
from ddpipe.data.shard import Shard, read_columns, read_documents, read_whole
from ddpipe.data.tokenizer import Tokenizer, TokenizerSpec, load_tokenizer
from ddpipe.store.files import Store

_AROUND = 60  # characters


class Hit(NamedTuple):
    row: int
    records: list[tuple[str, int]]
    """The file and number of each record that holds a part of the phrase. Only a joined document has several."""
    text: str
    """The document, around the first match."""


def phrase_pattern(phrase: str, tokenizer: Tokenizer) -> re.Pattern[str]:
    """Any white space matches any other, since lines may be wrapped. A tokenizer may change the text that it stores,
    such as its case or its accents' encoding, so the phrase is also looked for as it would be stored."""
    spellings = {phrase, tokenizer.decode(tokenizer.encode([phrase])[0])}
    return re.compile(
        "|".join(r"\s+".join(map(re.escape, words)) for words in map(str.split, sorted(spellings)) if words)
    )


def search_shard(shard: Shard, phrase: str, store: Store, spec: TokenizerSpec) -> list[Hit]:
    tokenizer, (starts, lengths, _) = load_tokenizer(store, spec), read_documents(store, shard)
    tokens = np.frombuffer(read_whole(store, shard), spec.dtype, shard.tokens, shard.tokens_at)
    columns = read_columns(store, shard, "file", "place", *["records"] * shard.joined)
    pattern, hits = phrase_pattern(phrase, tokenizer), []
    ends = starts + lengths - (not shard.conversations)  # without the EOS token
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        if not (first := pattern.search(text := tokenizer.decode(tokens[start:end]))):
            continue
        records = [(columns["file"][row].as_py(), shard.records_before + columns["place"][row].as_py())]
        if shard.joined:
            members = columns["records"][row].as_py()
            touched = (records_within(members, text, text[: at.start()], at[0]) for at in pattern.finditer(text))
            records = list(dict.fromkeys(record for some in touched for record in some))
        hits.append(Hit(row, records, text[max(0, first.start() - _AROUND) : first.end() + _AROUND]))
    return hits
