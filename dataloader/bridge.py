"""The only way from the plain loader to torch, which it never loads for a program without it."""

import functools
import importlib
import sys
from typing import Any


def torch_support() -> Any:
    """The module `dataloader.torch.support` if the program has imported torch, else None."""
    return _import_support() if "torch" in sys.modules else None


def require_torch(feature: str) -> Any:
    try:
        return _import_support()
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(f"{feature} needs torch, which is not installed") from error


@functools.cache
def _import_support() -> Any:
    return importlib.import_module("dataloader.torch.support")
