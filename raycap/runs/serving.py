"""A model folder as an MLflow model. MLflow loads it through this module, so nothing is pickled."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raycap.files import copy_file
from raycap.locations import Location, files_below
from raycap.runs.wheel import write_wheel


@contextmanager
def as_mlflow_model(folder: Location) -> Iterator[Path]:
    import mlflow.pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    signature = ModelSignature(
        Schema([ColSpec("binary", "image")]),
        Schema([ColSpec("string", "caption")]),
        ParamSchema([ParamSpec(name, "string", [], (-1,)) for name in ("must", "never")]),
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name, file in files_below(folder).items():
            copy_file(file, Path(scratch, "raycap", name))
        wheel = write_wheel(Path(scratch, "wheels"))
        mlflow.pyfunc.save_model(
            Path(scratch, "model"),
            loader_module=__name__,
            data_path=str(Path(scratch, "raycap")),
            signature=signature,
            pip_requirements=[f"wheels/{wheel.name}"],  # the raycap on PyPI is not this project
        )
        wheel.parent.rename(Path(scratch, "model", "wheels"))
        yield Path(scratch, "model")


class _Served:
    def __init__(self, folder: str) -> None:
        from raycap.inference import Model, chosen_device
        from raycap.models.trained import TrainedModel

        self.model = Model(TrainedModel.load(Path(folder), chosen_device("auto")))

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """From a data frame with each file's bytes under `image`, to one with `caption`."""
        wishes = {name: list(phrases) for name, phrases in (params or {}).items()}
        captions = self.model.caption(
            list(map(bytes, model_input["image"])), must=wishes.get("must", ()), never=wishes.get("never", ())
        )
        return model_input[[]].assign(caption=captions)


def _load_pyfunc(folder: str) -> _Served:
    """MLflow looks for this name."""
    return _Served(folder)
