"""What a file name's suffix says about its format."""

import re

HEADERLESS_FORMATS = {"bin": "nanogpt", "npy": "dolma", "ds": "datatrove"}

SHARD_SUFFIXES = {"jsonl", "ndjson", "json", "parquet", "arrow", "csv", "tsv", "wet", "mds", *HEADERLESS_FORMATS}
"""A shard is a file of many records, as opposed to a plain text."""
MARKUP_SUFFIXES = {"md", "markdown", "rst"}
CODE_SUFFIXES = {
    "py", "pyi", "pyx", "js", "jsx", "mjs", "cjs", "ts", "tsx", "vue", "svelte", "css", "scss", "c", "h", "cc", "cpp",
    "cxx", "hh", "hpp", "cu", "cuh", "m", "mm", "cs", "fs", "vb", "java", "kt", "kts", "scala", "groovy", "clj", "go",
    "rs", "zig", "nim", "swift", "dart", "rb", "php", "pl", "pm", "lua", "r", "jl", "hs", "ml", "mli", "elm", "ex",
    "exs", "erl", "lisp", "el", "scm", "rkt", "f", "f90", "pas", "adb", "cob", "asm", "s", "v", "sv", "vhd", "lean",
    "sol", "sql", "proto", "tf", "nix", "tcl", "sh", "bash", "zsh", "ps1", "bat",
}  # fmt: skip
COMPRESSION_SUFFIX = re.compile(r"(\.(gz|gzip|zst|zstd|bz2|xz))+$")


def suffix_of(name: str) -> str:
    """The suffix in lower case, without its dot or any compression suffix: `a.JSONL.gz` gives `jsonl`."""
    stem, _, suffix = COMPRESSION_SUFFIX.sub("", name.lower()).rstrip("/").rpartition("/")[2].rpartition(".")
    return suffix if stem else ""
