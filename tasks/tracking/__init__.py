"""MLflow as a view of the runs: metrics, artifacts and the model registry."""

from .. import environment

# MLflow reads these when it is imported. At its own log level, it prints a traceback for each error that it raises.
environment.set_defaults({"MLFLOW_LOGGING_LEVEL": "CRITICAL", "MLFLOW_DISABLE_AGENT_HINT": "1"})
environment.set_defaults(environment.NO_TELEMETRY)
