"""Settings of the machine, from which flags, variables and forms are generated. None of them changes a run's id."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, create_model, field_validator

from ddpipe.errors import UserError
from ddpipe.recipe.data import without_credentials
from ddpipe.recipe.values import Bytes, Count, Name, Settings, absolute, explain


class Site(Settings):
    """Where and how a recipe runs. Each setting is a flag, a `DDPIPE_*` variable and a field of a flow's form."""

    workspace: Path = Field(Path("ddpipe-workspace"), validate_default=True)
    """The folder for tokens, plans, runs and the servers' databases. Default: ./ddpipe-workspace."""
    store: str | None = None
    """An s3:// or gs:// address, or a folder, for tokens, plans and checkpoints. Default: the workspace."""
    cache_size: Bytes = 50 * 10**9
    """The most disk space for local copies of a remote store."""
    workers: Count | None = None
    """The number of Dask workers to start. Default: one for each core."""
    dask_address: str | None = None
    """An existing Dask scheduler to use instead."""
    dask_wait: Count = 900
    """Seconds to wait for the first worker of a Dask cluster that scales from zero."""
    cpu_pool: Name = "cpu"
    """The Prefect work pool for preparation. On a shared server, give both pools names of your own."""
    gpu_pool: Name = "gpu"
    """The Prefect work pool for training and scoring."""
    nproc: Count | None = None
    """The number of ranks to start. Default: one for each GPU, or for training as many as divide a step."""
    micro_batch: Count | None = None
    """The tokens in one forward pass of one rank. Larger steps use gradient accumulation. Default: the most that
    fit."""
    ranks_per_row: Count | None = None
    """Context parallel size: the fewest ranks that one longest row is split across. It is raised where a step has too
    few rows, or a row does not fit."""
    shard_group: Count | None = None
    """FSDP shard group size: the number of ranks that one copy of the model is sharded across. Several groups make
    HSDP. Default: the fastest size that fits."""
    attention: str = "auto"
    """The attention backend. `auto` takes the fastest that works."""
    recompute: bool = False
    """Use activation checkpointing on every block. Without this, only as many blocks are checkpointed as a step needs
    to fit."""
    compile: bool | None = None
    """Use torch.compile. Default: on a GPU, and on a CPU if the run is long enough to repay it."""

    @field_validator("workspace")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return absolute(path).resolve()

    @field_validator("store")
    @classmethod
    def _address(cls, store: str | None) -> str | None:
        if store and "://" not in store:
            return str(absolute(store).resolve())
        return store and without_credentials(store)

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Flags override `DDPIPE_*` variables, which override the defaults. With pydantic-settings every `Site(...)`
        would read the variables, even one that must hold only what the user chose."""
        values = {name: os.environ.get(f"DDPIPE_{name.upper()}") or None for name in cls.model_fields}
        values |= {name: value for name, value in flags.items() if value is not None}
        try:
            return cls.model_validate({name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            raise UserError(explain(error)) from None


Unset: Any = create_model(
    "Unset",
    __base__=Settings,
    **{  # type: ignore[call-overload]
        name: (Annotated[(field.annotation, *field.metadata, None)] | None, Field(None, description=field.description))
        for name, field in Site.model_fields.items()
    },
)
"""The site's settings, each of which may be left empty."""
