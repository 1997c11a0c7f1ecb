"""The installed versions of the libraries that hold the models."""

import functools
import importlib.metadata
import re


@functools.cache
def version(package: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", importlib.metadata.version(package))[:2]
    return int(major), int(minor)
