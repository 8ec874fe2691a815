"""Reading the files that releases wrote."""

from pathlib import Path

FILES = Path(__file__).with_name("files")


def keys(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    if not isinstance(value, dict):
        return {prefix}
    return {key for name, item in value.items() for key in keys(item, f"{prefix}/{name}")}
