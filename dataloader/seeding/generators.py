"""One interface to the generators of `random`, NumPy and torch. It runs no subclass's code."""

import array
import base64
import copy
import ctypes
import hashlib
import random
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from dataloader.bridge import torch_support
from dataloader.seeding.seeds import KeyedSequence

_ODD = 0x9E3779B1
_HORIZON, _STRETCH = 1 << 22, 1 << 14  # words of output to search, in all and at a time
_TWISTER_BYTES = 625 * 4
_STAND_IN = np.random.PCG64(0)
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

    def position(self) -> object:
        """A value that changes whenever the generator is used."""
        return self.save()

    def raw(self, words: int) -> bytes:
        """Advance the generator, for its plain output."""
        raise NotImplementedError

    def flip_spare_bit(self) -> None:
        """Change a bit of the state that no number depends on, if there is one.

        Seeding the generator then shows, even if that is with the seed that it had.
        """

    def fingerprint(self) -> str:
        """What seeds are derived from."""
        return hashlib.blake2b(repr(self.export()).encode(), digest_size=8).hexdigest()

    def distance_from(self, earlier: Any) -> int | None:
        """How many bytes it has given since the state `earlier`. None if it was seeded since."""
        now = self.save()
        upcoming = self.raw(8)[:16]
        self.load(earlier)
        try:
            window, given = b"", 0
            for _ in range(_HORIZON // _STRETCH):
                stretch = self.raw(_STRETCH)
                window, given = window[-16:] + stretch, given + len(stretch)
                if (at := window.find(upcoming)) >= 0:
                    return given - len(window) + at
            return None
        finally:
            self.load(now)


def narrow_seed(key: int, step: int) -> int:
    return (key + step * _ODD) & 0xFFFFFFFF


def to_text(data: Any) -> str:
    return base64.b64encode(data).decode()


_seed_twister = random.Random.__base__.seed  # type: ignore[union-attr]


class _Python(Handle):
    def reseed(self, key: int, step: int) -> None:
        _seed_twister(self.core, step << 64 | key)
        object.__setattr__(self.core, "gauss_next", None)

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

    def raw(self, words: int) -> bytes:
        return random.Random.getrandbits(self.core, 32 * words).to_bytes(4 * words, "little")

    def flip_spare_bit(self) -> None:
        version, words, gauss = self.save()
        if words[-1]:  # the first word has been given out, and only its top bit matters now
            self.load((version, (words[0] ^ 1, *words[1:]), gauss))


class _Bits(Handle):
    """A bit generator, on its own or inside an `np.random.Generator`."""

    def reseed(self, key: int, step: int) -> None:
        _initialise(self.core, KeyedSequence(key, step))

    def save(self) -> Any:
        return self.core.seed_seq, self._spawned(), self.core.state

    def _spawned(self) -> int:
        return getattr(self.core.seed_seq, "n_children_spawned", 0)

    def load(self, saved: Any) -> None:
        sequence, spawned, state = saved
        if getattr(sequence, "n_children_spawned", 0) != spawned:
            sequence = _before_spawning(sequence, spawned)
        if self.core.seed_seq is not sequence:
            _initialise(self.core, sequence)
        self.core.state = state

    def position(self) -> object:
        return _position_of(self.core), self._spawned()

    def raw(self, words: int) -> bytes:
        return self.core.random_raw(words).tobytes()  # type: ignore[no-any-return]

    def export(self) -> Any:
        return _plain(self.core.state)

    def restore(self, exported: Any) -> None:
        self.core.state = _from_plain(exported)

    def draw(self) -> int:
        return int(self.core.random_raw()) >> 2


def _position_of(bits: Any) -> object:
    if type(bits) is np.random.MT19937:  # a hundred times as fast as its `state`
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    return _plain(bits.state)


def _before_spawning(sequence: Any, spawned: int) -> Any:
    if type(sequence) is np.random.SeedSequence:
        state: dict[str, Any] = {**sequence.state, "n_children_spawned": spawned}
        return np.random.SeedSequence(**state)
    earlier = copy.copy(sequence)
    earlier.n_children_spawned = spawned
    return earlier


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
            self._set(bits.state)  # drops a cached Gaussian

    def save(self) -> Any:
        """NumPy takes 50 µs to read a twister, so a stand-in takes its place for the Gaussian."""
        if type(bits := self.core._bit_generator) is not np.random.MT19937:
            return self._get()
        return _position_of(bits), self._with_stand_in(self._get)

    def load(self, saved: Any) -> None:
        if type(saved) is dict:
            return self._set(saved)
        self._with_stand_in(self._set, saved[1])
        ctypes.memmove(self.core._bit_generator.ctypes.state_address, saved[0], _TWISTER_BYTES)

    def _with_stand_in(self, method: Callable[..., Any], *args: Any) -> Any:
        bits = self.core._bit_generator
        try:
            self.core._bit_generator = _STAND_IN  # draws go through a pointer that stays
            return method(*args)
        finally:
            self.core._bit_generator = bits

    def _get(self) -> Any:
        return np.random.RandomState.get_state(self.core, legacy=False)

    def _set(self, state: Any) -> None:
        np.random.RandomState.set_state(self.core, state)

    def export(self) -> Any:
        return _plain(self._get())

    def restore(self, exported: Any) -> None:
        self._set(_from_plain(exported))

    def draw(self) -> int:
        return int(self.core.randint(1 << 62, dtype=np.int64))

    def position(self) -> object:
        return _position_of(self.core._bit_generator)

    def raw(self, words: int) -> bytes:
        return _Bits(self.core._bit_generator).raw(words)

    def flip_spare_bit(self) -> None:
        if (saved := self._get())["bit_generator"] == "MT19937" and saved["state"]["pos"]:
            saved["state"]["key"][0] ^= 1
            self._set(saved)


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
