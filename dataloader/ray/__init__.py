"""Workers as actors on a Ray cluster: `DataLoader(..., backend="ray")`."""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError(
        'backend="ray" needs Ray, which is not installed. Install this package\'s extra [ray].'
    )

from dataloader.ray.backend import RayOptions

__all__ = ["RayOptions"]
