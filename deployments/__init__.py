"""Work pools, schedules and crash automations; and examples for Docker Compose and Slurm."""

from .. import flows  # noqa: F401  (its settings must come before any import of Prefect)
