"""The site settings as a flow parameter. It holds only what the user set, and the worker supplies the rest."""

import os
from typing import Self

from pydantic import ConfigDict, field_validator

from ddpipe.errors import UserError
from ddpipe.flows.forms import shape_section
from ddpipe.recipe import Site
from ddpipe.recipe.data import without_credentials
from ddpipe.recipe.site import Unset
from ddpipe.services.environment import without_login
from ddpipe.store.files import Store


class SiteFlags(Unset):
    """The machine settings. An empty field takes its value from the worker's `DDPIPE_*` variables."""

    model_config = ConfigDict(json_schema_extra=shape_section)

    workspace: str | None = None
    """The folder for working files, as an absolute path on the worker."""
    mlflow_url: str | None = None
    """The MLflow server. Its credentials come from the worker's environment."""

    @field_validator("store")
    @classmethod
    def _no_keys(cls, store: str | None) -> str | None:
        return store and without_credentials(store)

    @field_validator("mlflow_url", "dask_address")
    @classmethod
    def _no_login(cls, address: str | None) -> str | None:
        return address and without_login(address)

    @classmethod
    def of(cls, site: Site, mlflow_url: str | None = None) -> Self:
        values = site.model_dump(mode="json", exclude_unset=True, exclude={"workspace"})
        # With a separate store, each worker uses its own workspace, which may be at any path.
        values["workspace"] = None if site.store else str(site.workspace)
        return cls.model_validate(values | {"store": Store.of(site).address, "mlflow_url": mlflow_url})

    def resolve(self) -> Site:
        """The full site: these values over the `DDPIPE_*` variables of this process."""
        return Site.load(**self.model_dump(exclude={"mlflow_url"}))

    def known_tracking_url(self) -> str | None:
        return self.mlflow_url or os.environ.get("MLFLOW_TRACKING_URI")

    def tracking_url(self) -> str:
        if url := self.known_tracking_url():
            return url
        raise UserError("this worker has no MLflow server. Start it with MLFLOW_TRACKING_URI set.")
