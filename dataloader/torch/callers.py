"""Finding the framework that calls `iter(loader)`, where that changes what is right."""

import inspect
import itertools
import sys
import traceback
from typing import Any

from dataloader.errors import private_name

_DEPTH = 16


def find_caller(class_name: str, *modules: str) -> Any:
    """The instance of that class whose `__iter__` or `__len__` is running, or None."""
    loaded = (sys.modules[name] for name in modules if name in sys.modules)
    if kinds := tuple(private_name(module, class_name) for module in loaded):
        for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), _DEPTH):
            is_asking = frame.f_code.co_name in ("__iter__", "__len__")
            if is_asking and issubclass(type(caller := frame.f_locals.get("self")), kinds):
                return caller
    return None
