"""What `ddpipe compare` sets side by side."""

import re
from typing import Any

from pydantic import Field, field_validator

from ddpipe.recipe.values import Name, Settings

_PACKED = {"layout.transform": None}
BUILT_IN_ARMS: dict[str, dict[str, Any]] = {
    "decompose": {"layout.kind": "decompose", "layout.mask": None},
    "concat": {"layout.kind": "concat", "layout.mask": False, **_PACKED},
    "concat-masked": {"layout.kind": "concat", "layout.mask": True, **_PACKED},
    "best-fit": {"layout.kind": "best-fit", "layout.mask": True, **_PACKED},
    "skyladder": {"layout.kind": "skyladder", "layout.mask": True, **_PACKED},
}
_MAY_DIFFER = r"(layout|schedule|model|train)\.\w.*|data\.sources\.\d+\.weight"


class CompareSettings(Settings):
    """Only `ddpipe compare` reads this. None of it is part of a run's id."""

    arms: dict[Name, dict[str, Any] | None] = Field({})
    """Named sets of `key.path: value` overrides; a built-in arm needs none. Default: the five built-in arms."""
    baseline: str | None = None
    """The arm that the others are held against. Default: `concat` if it takes part, else the first."""
    seeds: int = Field(3, ge=1, le=100)
    """How many seeds each arm is trained with."""

    @field_validator("arms")
    @classmethod
    def _comparable(cls, arms: dict[str, dict[str, Any] | None]) -> dict[str, dict[str, Any] | None]:
        for name, changes in arms.items():
            for key in changes or ():
                if not re.fullmatch(_MAY_DIFFER, key):
                    raise ValueError(
                        f"{name} sets {key!r}. An arm may set keys of layout, schedule, model and train, written like "
                        "schedule.curriculum, and sources' weights. All arms share the rest, so that losses compare"
                    )
        return arms
