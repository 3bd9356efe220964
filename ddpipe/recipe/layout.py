"""How documents become sequences."""

from typing import Literal, Self

from pydantic import model_validator

from ddpipe.recipe.values import Length, Settings


class Transform(Settings):
    """Serve one bucket's pieces at another length, by cutting them or joining them at random."""

    from_length: Length
    """The bucket whose pieces are cut or joined."""
    to_length: Length
    """The bucket that they become. Its own pieces go unused."""


class LayoutSettings(Settings):
    """How documents become sequences."""

    kind: Literal["decompose", "concat", "best-fit", "skyladder"] = "decompose"
    """Dataset decomposition, or a baseline: concat-and-chunk, best-fit packing or SkyLadder."""
    min_length: Length = 256
    """The shortest bucket. Baselines ignore it."""
    max_length: Length = 8192
    """The longest bucket, and the length of a baseline's rows."""
    mask: bool | None = None
    """Keep a baseline's attention inside documents. Default: on, except for `concat`."""
    long_documents: Literal["longest", "spread"] = "longest"
    """Cut long documents into `max_length` pieces, or spread their tokens evenly over the buckets."""
    transform: Transform | None = None
    """The paper's length-bias transforms."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.packed:
            if self.transform:
                raise ValueError("transform needs `kind: decompose`")
            return self
        if self.min_length > self.max_length:
            raise ValueError(f"min_length {self.min_length} is above max_length {self.max_length}")
        if self.mask:
            raise ValueError("a decomposed row holds one document and takes no mask; remove `mask`")
        if self.transform:
            ends = {self.transform.from_length, self.transform.to_length}
            if len(ends & set(self.lengths)) != 2:
                raise ValueError("transform needs two different lengths from min_length to max_length")
        return self

    @property
    def packed(self) -> bool:
        return self.kind != "decompose"

    @property
    def masked(self) -> bool:
        return self.kind in ("best-fit", "skyladder") if self.mask is None else self.mask

    @property
    def lengths(self) -> list[int]:
        shortest = self.max_length if self.packed else self.min_length
        return [1 << bit for bit in range(shortest.bit_length() - 1, self.max_length.bit_length())]
