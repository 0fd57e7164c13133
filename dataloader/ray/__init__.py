"""Workers as actors on a Ray cluster: `DataLoader(..., backend="ray")`."""

try:
    from dataloader.ray.backend import RayOptions
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError(
        'backend="ray" needs Ray, which is not installed. Install this package\'s extra [ray].'
    ) from error

__all__ = ["RayOptions"]
