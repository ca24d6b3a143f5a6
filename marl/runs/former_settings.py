"""What a stored run did before a setting existed, where that is not the setting's default today."""

from collections.abc import Mapping
from typing import Any

FORMER_VALUES = {"conv_grids": False}


def with_former_values(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, completed so that the run goes on as it began."""
    return {**stored, **{key: value for key, value in FORMER_VALUES.items() if key not in stored}}
