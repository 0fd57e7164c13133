"""torch tensors as NumPy arrays and back, which is how they reach shared memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.multiprocessing import reductions

from dataloader.collate.walker import Wrap
from dataloader.data.worker_info import get_worker_info
from shm.pickling import Reduced, Reducers

_INTEGERS = {1: torch.uint8, 2: torch.int16}
_NUMPY_LACKS = {torch.bfloat16} | {
    dtype for name, dtype in vars(torch).items() if name.startswith("float8_")
}


def split_tensor(leaf: Any) -> tuple[np.ndarray, Wrap] | None:
    """The values of a plain, dense CPU tensor, and what makes a tensor of such an array."""
    if type(leaf) is not torch.Tensor or not leaf.is_cpu or leaf.requires_grad:
        return None
    try:
        if (dtype := leaf.dtype) not in _NUMPY_LACKS:
            return _to_numpy(leaf), torch.from_numpy
        raw = _to_numpy(leaf.view(_INTEGERS[dtype.itemsize]))
    except (TypeError, RuntimeError, BufferError):  # sparse, nested, quantised, conjugate...
        return None
    return raw.view(f"V{dtype.itemsize}"), functools.partial(_from_raw, dtype)


def values_of(tensor: torch.Tensor) -> np.ndarray:
    """The values of any dense tensor, or else its bytes with an axis for each of its own."""
    if parts := split_tensor(tensor):
        return parts[0]
    plain = tensor.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
    return np.from_dlpack(plain.unsqueeze(-1).contiguous().flatten().view(torch.uint8)).reshape(
        *plain.shape, plain.element_size()
    )


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    # numpy() is faster, but it bars the storage from growing, so not for the caller's own tensors.
    if get_worker_info() or tensor.is_neg():
        return tensor.numpy()  # type: ignore[no-any-return]
    return np.from_dlpack(tensor)


def _from_raw(dtype: torch.dtype, array: np.ndarray) -> Any:
    return torch.from_numpy(array.view(np.uint8 if dtype.itemsize == 1 else np.int16)).view(dtype)


def rebuild(array: np.ndarray, wrap: Wrap = torch.from_numpy) -> torch.Tensor:
    tensor = wrap(array)
    # share_memory_() and queues swap a storage's memory. Earlier NumPy aliases still hold the
    # storage object, so that is what has to keep the lease.
    tensor.untyped_storage().lease = array
    return tensor


@functools.cache
def _keeps_state_plainly(kind: Any) -> bool:
    own = (vars(base) for base in kind.__mro__ if base not in torch.Tensor.__mro__)
    return not any(names.keys() & {"__getstate__", "__setstate__", "__slots__"} for names in own)


def _rebuild_as(kind: type, attributes: dict[str, Any], array: np.ndarray, wrap: Wrap) -> Any:
    tensor = rebuild(array, wrap).as_subclass(kind)
    tensor.__dict__.update(attributes)
    return tensor


def _reduce_as_array(tensor: torch.Tensor) -> Reduced | None:
    """For a dense tensor on the CPU. A subclass is asked nothing, since each answer is slow."""
    kind: Any = type(tensor)
    if kind is torch.Tensor and not tensor.__dict__:
        parts = split_tensor(tensor)
        return parts and (rebuild, parts[:1] if parts[1] is torch.from_numpy else parts)
    with contextlib.suppress(RuntimeError):  # sparse or nested
        if _keeps_state_plainly(kind) and (parts := split_tensor(tensor.as_subclass(torch.Tensor))):
            return _rebuild_as, (kind, dict(tensor.__dict__), *parts)
    return None


def _reduce_batch_tensor(tensor: torch.Tensor) -> Reduced:
    if reduced := _reduce_as_array(tensor):
        return reduced
    if not tensor.is_cpu:
        return _copy_from_worker, reductions.reduce_tensor(tensor)
    if tensor.layout is not torch.strided and not tensor.is_nested:
        return _reduce_sparse(tensor)
    dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    if dense and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes:
        # torch would send the whole storage, which may be the dataset's.
        view, tensor = tensor, tensor.detach().clone().as_subclass(type(tensor))
        tensor.requires_grad_(view.requires_grad).__dict__.update(view.__dict__)
    return tensor.__reduce_ex__(5)  # type: ignore[no-any-return]


def _copy_from_worker(borrow: Callable[..., torch.Tensor], args: tuple[Any, ...]) -> torch.Tensor:
    """A worker's memory on a device ends with that worker, and a batch may be kept for longer."""
    borrowed = borrow(*args)
    own = borrowed.detach().clone().requires_grad_(borrowed.requires_grad)
    if not own.is_meta:
        torch.accelerator.current_stream(own.device).synchronize()
    return own


def dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.is_nested:
        return (tensor.values(),)
    if tensor.layout is torch.strided:
        return (tensor,)
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _reduce_sparse(tensor: torch.Tensor) -> Reduced:
    """torch's own pickling keeps each sparse tensor that it loads, for `torch.load` to check."""
    options = {"check_invariants": False, "requires_grad": tensor.requires_grad}
    tensor = tensor.detach()
    if tensor.is_sparse:
        make = functools.partial(
            torch.sparse_coo_tensor, is_coalesced=tensor.is_coalesced(), **options
        )
    else:
        make = functools.partial(torch.sparse_compressed_tensor, layout=tensor.layout, **options)
    return make, (*dense_parts(tensor), tensor.shape)


def _reduce_dataset_tensor(tensor: torch.Tensor) -> Reduced:
    # torch's own reducer would move the storage, and leave the user's NumPy aliases dangling.
    return reductions.reduce_tensor(tensor) if tensor.is_cuda else tensor.__reduce_ex__(5)  # type: ignore[no-any-return]


def _reduce_storage(storage: torch.UntypedStorage) -> Reduced:
    return _rebuild_storage, (np.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage)),)


def _reduce_dataset_storage(storage: torch.UntypedStorage) -> Reduced:
    return reductions.reduce_storage(storage) if storage.is_shared() else _reduce_storage(storage)


def _rebuild_storage(array: np.ndarray) -> Any:
    return rebuild(array if array.flags.writeable else array.copy()).untyped_storage()


def _reduce_typed_storage(storage: torch.TypedStorage) -> Reduced:
    return _rebuild_typed_storage, (storage._untyped_storage, storage.dtype)


def _rebuild_typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _plain_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclass: type
    for subclass in cls.__subclasses__():
        if not {"__reduce_ex__", "__torch_dispatch__"} & vars(subclass).keys():
            yield from _plain_subclasses(subclass)


def batch_reducers() -> Reducers:
    storages: Reducers = {
        torch.UntypedStorage: _reduce_storage,
        torch.TypedStorage: _reduce_typed_storage,
    }
    return dict.fromkeys(_plain_subclasses(torch.Tensor), _reduce_batch_tensor) | storages


def dataset_reducers() -> Reducers:
    return {
        torch.Tensor: _reduce_dataset_tensor,
        torch.nn.Parameter: _reduce_dataset_tensor,
        torch.UntypedStorage: _reduce_dataset_storage,
        torch.TypedStorage: _reduce_typed_storage,
    }


def kept_reducers() -> Reducers:
    """For samples that outlive the process that made them, and so its memory on a device."""

    def by_value(reduce: Callable[[Any], Reduced], one: Any) -> Any:
        if isinstance(one, torch.Tensor) and (reduced := _reduce_as_array(one)):
            return reduced
        place = one._untyped_storage if type(one) is torch.TypedStorage else one
        return reduce(one) if place.device.type == "cpu" else one.__reduce_ex__(5)

    return {kind: functools.partial(by_value, reduce) for kind, reduce in batch_reducers().items()}
