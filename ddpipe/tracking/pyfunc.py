"""The files that make a Hugging Face folder an MLflow model, and the snippet that shows how to use it.

They lie beside the folder's own files, so the weights are stored once and a download is still a Hugging Face folder.
"""

from pathlib import Path

import mlflow
from mlflow.entities import LoggedModel
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

LOADER = Path(__file__).with_name("ddpipe_loader.py")
# Listed, because MLflow would load the model to infer them. They are those of the loader without ddpipe.
REQUIREMENTS = ["torch", "transformers>=5,<6"]
EXAMPLE = ["Once upon a time"]

SIGNATURE = ModelSignature(
    # Without a column name, MLflow accepts a text, a list of texts or a table.
    inputs=Schema([ColSpec("string")]),
    outputs=Schema([ColSpec("string")]),
    params=ParamSchema(
        [
            ParamSpec("max_new_tokens", "long", 100),
            ParamSpec("temperature", "double", 0.0),
            ParamSpec("seed", "long", 0),
            ParamSpec("chat", "boolean", False),
        ]
    ),
)


def save_flavor(folder: Path, model: LoggedModel, export: Path) -> None:
    """Write MLmodel, the loader and its requirements into an empty folder, for the Hugging Face folder `export`."""
    metadata = Model(model.artifact_location, model.source_run_id, model_id=model.model_id)
    mlflow.pyfunc.save_model(
        folder,
        loader_module=LOADER.stem,
        code_paths=[str(LOADER)],
        mlflow_model=metadata,
        signature=SIGNATURE,
        input_example=EXAMPLE,
        pip_requirements=REQUIREMENTS,
    )
    metadata.model_size_bytes = sum(path.stat().st_size for path in export.iterdir())  # it saw no weights
    metadata.save(folder / "MLmodel")


def usage(uri: str) -> str:
    """A description in Markdown. MLflow's own snippets appear only for models among a run's artifacts."""
    return f"""A language model, trained by ddpipe. It needs either ddpipe, or torch and transformers.
Set `MLFLOW_TRACKING_URI` to this server first.

```python
import mlflow

model = mlflow.pyfunc.load_model({uri!r})
print(model.predict({EXAMPLE!r}, params={{"max_new_tokens": 50, "temperature": 0.8}}))

folder = mlflow.artifacts.download_artifacts({uri!r})  # a Hugging Face folder
```"""
