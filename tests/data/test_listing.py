"""Listing avoids pathlib and `realpath` for each file, and must agree with them."""

import itertools
import os
from pathlib import PurePosixPath

import pytest

from ddpipe.data.listing import list_source, real_addresses
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source
from ddpipe.recipe.suffixes import COMPRESSION_SUFFIX, suffix_of
from tests.helpers import encoded, write


def test_addresses_resolve_as_realpath_resolves_them(tmp_path, monkeypatch):
    write(tmp_path / "real/inner/a", "text")
    links = {"folder": "real/inner", "real/inner/file": "a", "real/up": "..", "broken": "nowhere", "loop": "loop"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    names = ["real", "inner", "a", "folder", "file", "up", "broken", "..", ".", ""]
    paths = ["/".join(parts) for depth in (1, 2, 3) for parts in itertools.product(names, repeat=depth)]
    addresses = list(filter(os.path.lexists, [*paths, *(f"{tmp_path}/{path}" for path in [*paths, "loop"])]))
    assert real_addresses(addresses) == list(map(os.path.realpath, addresses))
    assert real_addresses(["s3://bucket/a/../b"]) == ["s3://bucket/a/../b"]


def test_a_suffix_is_pathlibs_under_any_compression():
    pieces = ["", "a", ".", ".TXT", ".jsonl", ".gz", ".zst", "b.c/", "/"]
    for name in map("".join, itertools.product(["x", "x/y", ".x"], pieces, pieces, pieces)):
        unpacked = COMPRESSION_SUFFIX.sub("", name.lower())
        if "." not in unpacked.split("/"):  # no file is called so
            assert suffix_of(name) == PurePosixPath(unpacked).suffix[1:], name


@pytest.mark.parametrize("target", ["nowhere", "odd.txt", "a.txt/inside"])
def test_a_link_that_leads_nowhere_is_named(target, tmp_path):
    write(tmp_path / "a.txt", "text")
    (tmp_path / "odd.txt").symlink_to(target)
    with pytest.raises(UserError, match=r"odd\.txt is a broken link"):
        list_source(Source(path=str(tmp_path)))


def test_a_text_that_starts_with_a_brace_is_one_document(tmp_path, documents):
    text = "{{Infobox mill}}\nThe mill is old.\nIts wheel still turns."
    assert documents(write(tmp_path / "corpus/mill.txt", text)) == encoded([text])
