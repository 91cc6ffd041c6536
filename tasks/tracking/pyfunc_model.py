"""The registered model's code. MLflow copies this file into the model, which must load without lmkiln installed.

So the model brings lmkiln's inference code along, as a package with a name of its own, and answers as `generate` does.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import mlflow.models
import mlflow.pyfunc
from mlflow.exceptions import MlflowException


class TextGenerator(mlflow.pyfunc.PythonModel):  # type: ignore[name-defined,misc]
    """An MLflow pyfunc model that maps prompts to their continuations, replies or translations."""

    def load_context(self, context: Any) -> None:
        archive = Path(context.artifacts["code"])
        sys.path.append(str(archive))
        self._input_error = import_module(f"{archive.stem}.errors").InputError
        serving = import_module(f"{archive.stem}.modeling.serving")
        self._server = serving.Server(context.artifacts["export"], context.artifacts.get("base"))

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]  # MLflow would enforce hints
        try:
            return self._server.answer(model_input, params or {})
        except self._input_error as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None


mlflow.models.set_model(TextGenerator())
