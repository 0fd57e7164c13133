"""One interface to the generators of `random`, NumPy and torch. It runs no subclass's code."""

import array
import base64
import hashlib
import random
import types
from typing import Any, TypeVar

import numpy as np

from dataloader.bridge import torch_support
from dataloader.seeding.seeds import KeyedSequence

_ODD = 0x9E3779B1
G = TypeVar("G")


class Handle:
    """A generator. Handles on the same stream of numbers have the same `core`."""

    on_cpu = True

    def __init__(self, core: Any) -> None:
        self.core = core

    def reseed(self, key: int, step: int) -> None:
        """With one `key`, steps that differ in their low 32 bits never give the same stream."""
        raise NotImplementedError

    def save(self) -> Any:
        raise NotImplementedError

    def load(self, saved: Any) -> None:
        raise NotImplementedError

    def export(self) -> Any:
        """The state as data that JSON takes."""
        raise NotImplementedError

    def restore(self, exported: Any) -> None:
        raise NotImplementedError

    def draw(self) -> int:
        """Advance the generator, for a seed."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        return hashlib.blake2b(repr(self.export()).encode(), digest_size=8).hexdigest()


def narrow_seed(key: int, step: int) -> int:
    return (key + step * _ODD) & 0xFFFFFFFF


def to_text(data: Any) -> str:
    return base64.b64encode(data).decode()


class _Python(Handle):
    def reseed(self, key: int, step: int) -> None:
        random.Random.seed(self.core, step << 64 | key)

    def save(self) -> Any:
        return random.Random.getstate(self.core)

    def load(self, saved: Any) -> None:
        random.Random.setstate(self.core, saved)

    def export(self) -> Any:
        version, words, gauss = self.save()
        return [version, to_text(array.array("I", words)), gauss]

    def restore(self, exported: Any) -> None:
        version, words, gauss = exported
        self.load((version, tuple(array.array("I", base64.b64decode(words))), gauss))

    def draw(self) -> int:
        return int(self.core.getrandbits(62))


class _Bits(Handle):
    """A bit generator, on its own or inside an `np.random.Generator`."""

    def reseed(self, key: int, step: int) -> None:
        _initialise(self.core, KeyedSequence(key, step))

    def save(self) -> Any:
        return self.core.seed_seq, self.core.state

    def load(self, saved: Any) -> None:
        if self.core.seed_seq is not saved[0]:
            _initialise(self.core, saved[0])
        self.core.state = saved[1]

    def export(self) -> Any:
        return _plain(self.core.state)

    def restore(self, exported: Any) -> None:
        self.core.state = _from_plain(exported)

    def draw(self) -> int:
        return int(self.core.random_raw()) >> 2


def _initialise(bits: Any, sequence: Any) -> None:
    """Unlike setting the state, this also renews what `spawn` derives children from."""
    for cls in type(bits).__mro__:
        if not isinstance(cls.__init__, types.FunctionType):  # type: ignore[misc]
            return cls.__init__(bits, sequence)  # type: ignore[misc, no-any-return]


class _Legacy(Handle):
    """An `np.random.RandomState`."""

    def reseed(self, key: int, step: int) -> None:
        bits = self.core._bit_generator
        if type(bits) is np.random.MT19937:
            np.random.RandomState.seed(self.core, narrow_seed(key, step))
        else:
            _initialise(bits, KeyedSequence(key, step))
            self.load(bits.state)  # drops a cached Gaussian

    def save(self) -> Any:
        return np.random.RandomState.get_state(self.core, legacy=False)

    def load(self, saved: Any) -> None:
        if saved["bit_generator"] == "MT19937":  # NumPy reads a list ten times as fast
            saved = saved | {"state": saved["state"] | {"key": saved["state"]["key"].tolist()}}
        np.random.RandomState.set_state(self.core, saved)

    def export(self) -> Any:
        return _plain(self.save())

    def restore(self, exported: Any) -> None:
        self.load(_from_plain(exported))

    def draw(self) -> int:
        return int(self.core.randint(1 << 62, dtype=np.int64))


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if isinstance(state, np.ndarray):
        return [state.dtype.str, to_text(state.data)]
    # As text, since many readers of JSON round large numbers.
    return ["int", hex(state)] if isinstance(state, int) and state >> 53 else state


def _from_plain(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _from_plain(value) for key, value in data.items()}
    if isinstance(data, list):
        kind, text = data
        return int(text, 16) if kind == "int" else np.frombuffer(base64.b64decode(text), kind)
    return data


def generator_types() -> tuple[type, ...]:
    torch = torch_support()
    kinds = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
    return (*kinds, torch.GENERATOR) if torch else kinds


def handle_of(generator: Any) -> Handle | None:
    """None for what is no generator, has no state, or was never initialised."""
    kind = type(generator)
    if issubclass(kind, np.random.Generator):
        return handle_of(np.random.Generator.bit_generator.__get__(generator))  # type: ignore[attr-defined, unused-ignore]
    handle: Handle
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        handle = _Python(generator)
    elif issubclass(kind, np.random.BitGenerator):
        handle = _Bits(generator)
    elif issubclass(kind, np.random.RandomState):
        handle = _Legacy(generator)
    elif (torch := torch_support()) and issubclass(kind, torch.GENERATOR):
        handle = torch.TorchHandle(generator)
    else:
        return None
    try:
        handle.save()
    except Exception:
        return None
    return handle


_GLOBALS: dict[str, Handle] = {
    "random": _Python(random.random.__self__),  # type: ignore[attr-defined]
    "numpy.random": _Legacy(np.random.random.__self__),  # type: ignore[attr-defined, unused-ignore]
}


def global_handles() -> dict[str, Handle]:
    torch = torch_support()
    return _GLOBALS | {"torch": torch.GLOBAL_GENERATOR} if torch else _GLOBALS


def require_handle(generator: Any) -> Handle:
    if (handle := handle_of(generator)) is None:
        raise TypeError(
            f"expected a generator of NumPy, torch or `random`, not {type(generator).__name__}. "
            "To start from a number, use np.random.default_rng(number)."
        )
    return handle


def draw_seed(generator: Any = None) -> int:
    """A seed from `generator`, or from NumPy's global one."""
    return (_GLOBALS["numpy.random"] if generator is None else require_handle(generator)).draw()


_kept: dict[int, Any] = {}


def keep_state(generator: G) -> G:
    """Mark a generator as one that the loader must never re-seed, and return it.

    Use it for a generator that decides which samples come, since all workers must agree on that.
    """
    if not isinstance(generator, random.SystemRandom):
        core = require_handle(generator).core
        _kept[id(core)] = core  # NumPy's generators take no weak references
    return generator


def is_kept(handle: Handle) -> bool:
    return id(handle.core) in _kept
