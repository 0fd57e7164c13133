"""Python imports this at its start. It imports `dataloader.torch` once the program imports torch.

Until then it imports nothing, since a script may first set variables that torch and NumPy read.
Any Python that the program starts comes here, also an old one that lacks this package.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_FOLDER = os.path.dirname(__file__)
_ROOT = os.path.normpath(os.path.join(_FOLDER, "..", "..", ".."))


class _AfterTorch:
    def find_spec(self, name: str, *args: object) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                _install()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _install() -> None:
    for name in ("dataloader", "shm"):
        spec = importlib.util.find_spec(name)
        ours = os.path.realpath(os.path.join(_ROOT, name, "__init__.py"))
        if spec is None or os.path.realpath(spec.origin or "") != ours:
            cause = f"is {spec.origin or 'a folder'} here: rename that" if spec else "is missing"
            print(f"dataloader: torch's own engine runs, since `{name}` {cause}.", file=sys.stderr)
            return
    importlib.import_module("dataloader.torch")


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_hidden_sitecustomize()
