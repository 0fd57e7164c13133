"""One interface to the generators of `random`, NumPy and torch. It runs no subclass's code."""

import array
import base64
import copy
import ctypes
import hashlib
import itertools
import random
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from dataloader.bridge import TorchSlot
from dataloader.inspection import reach
from dataloader.seeding.seeds import KeyedSequence

_ODD = 0x9E3779B1
_HORIZON, _STRETCH = 1 << 22, 1 << 14  # words of output to search, in all and at a time
_TWISTER_BYTES = 625 * 4
_STAND_IN = np.random.SFC64(0)  # reading its state checks for no signals
_STAND_IN_STATE = dict(_STAND_IN.state)
NUMPY_LOCK: Any = type(_STAND_IN.lock)
_TYPES = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
reach.sought_types += _TYPES
G = TypeVar("G")

State = Any
"""Each kind of generator has its own. Two are equal if they lead to the same numbers."""
Exported = Any
"""A state as data that JSON takes."""


class Rng:
    """A generator. Those on the same stream of numbers have the same `core`."""

    on_cpu = True

    def __init__(self, core: Any) -> None:
        self.core = core

    def reseed(self, key: int, step: int) -> None:
        """With one `key`, steps that differ in their low 32 bits never give the same stream."""
        raise NotImplementedError

    def get_state(self) -> State:
        raise NotImplementedError

    def set_state(self, state: State) -> None:
        raise NotImplementedError

    def export(self) -> Exported:
        raise NotImplementedError

    def restore(self, exported: Exported) -> None:
        raise NotImplementedError

    def draw(self) -> int:
        """Advance the generator, for a seed."""
        raise NotImplementedError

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

    def distance_from(self, earlier: State) -> int | None:
        """How many bytes it has given since then. None if it was seeded since."""
        with Borrowed([self]):
            upcoming, window, given = self.raw(8)[:16], b"", 0
            self.set_state(earlier)
            for _ in range(_HORIZON // _STRETCH):
                stretch = self.raw(_STRETCH)
                window, given = window[-16:] + stretch, given + len(stretch)
                if (at := window.find(upcoming)) >= 0:
                    return given - len(window) + at
        return None


class Borrowed:
    """Puts generators back after `with`. If told to `remember`, the next one goes on from there."""

    def __init__(self, rngs: list[Rng], *, remember: bool = False) -> None:
        self.rngs, self._remember = rngs, remember
        self._inside: list[tuple[Rng, State]] = []

    def __enter__(self) -> None:
        self._outside = [(rng, rng.get_state()) for rng in self.rngs]
        for rng, state in self._inside:
            rng.set_state(state)

    def __exit__(self, *exception: object) -> None:
        if self._remember:
            self._inside = [(rng, rng.get_state()) for rng in self.rngs]
        for rng, state in self._outside:
            rng.set_state(state)


class TorchGenerators(Protocol):
    GENERATOR: type
    GLOBAL_GENERATOR: Rng

    def adapt(self, generator: object) -> Rng: ...
    def set_initial_seed(self, seed: int) -> None: ...
    def seed_accelerators(self, key: int, step: int) -> None: ...
    def accelerators_run(self) -> bool: ...


torch_generators: TorchSlot[TorchGenerators] = TorchSlot()


def narrow_seed(key: int, step: int) -> int:
    return (key + step * _ODD) & 0xFFFFFFFF


def to_text(data: Any) -> str:
    return base64.b64encode(data).decode()


_seed_twister = random.Random.__base__.seed  # type: ignore[union-attr]


class _Python(Rng):
    def reseed(self, key: int, step: int) -> None:
        _seed_twister(self.core, step << 64 | key)
        object.__setattr__(self.core, "gauss_next", None)

    def get_state(self) -> State:
        return random.Random.getstate(self.core)

    def set_state(self, state: State) -> None:
        random.Random.setstate(self.core, state)

    def export(self) -> Exported:
        version, words, gauss = self.get_state()
        return [version, to_text(array.array("I", words)), gauss]

    def restore(self, exported: Exported) -> None:
        version, words, gauss = exported
        self.set_state((version, tuple(array.array("I", base64.b64decode(words))), gauss))

    def draw(self) -> int:
        return int(self.core.getrandbits(62))

    def raw(self, words: int) -> bytes:
        return random.Random.getrandbits(self.core, 32 * words).to_bytes(4 * words, "little")

    def flip_spare_bit(self) -> None:
        version, words, gauss = self.get_state()
        if words[-1]:  # the first word has been given out, and only its top bit matters now
            self.set_state((version, (words[0] ^ 1, *words[1:]), gauss))


@dataclass
class _BitsState:
    words: Exported
    spawned: int
    sequence: object = field(compare=False)


class _Bits(Rng):
    """A bit generator, on its own or inside an `np.random.Generator`."""

    def reseed(self, key: int, step: int) -> None:
        _initialise(self.core, KeyedSequence(key, step))

    def get_state(self) -> _BitsState:
        return _BitsState(self.export(), _spawned(self.core.seed_seq), self.core.seed_seq)

    def set_state(self, state: _BitsState) -> None:
        if _spawned(sequence := state.sequence) != state.spawned:
            sequence = _before_spawning(sequence, state.spawned)
        if self.core.seed_seq is not sequence:
            _initialise(self.core, sequence)
        self.restore(state.words)

    def export(self) -> Exported:
        return _plain(self.core.state)

    def restore(self, exported: Exported) -> None:
        self.core.state = _from_plain(exported)

    def draw(self) -> int:
        return int(self.core.random_raw()) >> 2

    def raw(self, words: int) -> bytes:
        return bytes(self.core.random_raw(words))


def _spawned(sequence: object) -> int:
    return getattr(sequence, "n_children_spawned", 0)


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


class _Legacy(Rng):
    """An `np.random.RandomState`."""

    def reseed(self, key: int, step: int) -> None:
        bits = self.core._bit_generator
        if type(bits) is np.random.MT19937:
            np.random.RandomState.seed(self.core, narrow_seed(key, step))
        else:
            _initialise(bits, KeyedSequence(key, step))
            self._set(bits.state)  # drops a cached Gaussian

    def get_state(self) -> State:
        """NumPy takes 50 µs to read a twister, so a stand-in takes its place for the Gaussian."""
        if type(bits := self.core._bit_generator) is not np.random.MT19937:
            return self.export()
        words = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
        rest = self._with_stand_in(np.random.RandomState.get_state, False)
        return words, {"has_gauss": rest["has_gauss"], "gauss": rest["gauss"]}

    def set_state(self, state: State) -> None:
        if type(state) is dict:
            return self.restore(state)
        self._with_stand_in(np.random.RandomState.set_state, _STAND_IN_STATE | state[1])
        ctypes.memmove(self.core._bit_generator.ctypes.state_address, state[0], _TWISTER_BYTES)

    def _with_stand_in(self, method: Callable[..., Any], argument: object) -> Any:
        """In one step of C, so that no thread or handler meets it. Draws use a pointer instead."""
        core, bits = self.core, self.core._bit_generator
        swaps = map(setattr, [core] * 2, ["_bit_generator"] * 2, [_STAND_IN, bits])
        steps = itertools.islice(swaps, 1), map(method, [core], [argument]), swaps
        try:
            return list(itertools.chain(*steps))[1]
        finally:
            core._bit_generator = bits

    def _get(self) -> Any:
        return np.random.RandomState.get_state(self.core, legacy=False)

    def _set(self, state: Any) -> None:
        np.random.RandomState.set_state(self.core, state)

    def export(self) -> Exported:
        return _plain(self._get())

    def restore(self, exported: Exported) -> None:
        self._set(_from_plain(exported))

    def draw(self) -> int:
        return int(self.core.randint(1 << 62, dtype=np.int64))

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
    return (*_TYPES, torch.GENERATOR) if (torch := torch_generators.get()) else _TYPES


def rng_of(generator: Any) -> Rng | None:
    """None for what is no generator, has no state, or was never initialised."""
    kind = type(generator)
    if issubclass(kind, np.random.Generator):
        return rng_of(np.random.Generator.bit_generator.__get__(generator))  # type: ignore[attr-defined, unused-ignore]
    rng: Rng
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        rng = _Python(generator)
    elif issubclass(kind, np.random.BitGenerator):
        rng = _Bits(generator)
    elif issubclass(kind, np.random.RandomState):
        rng = _Legacy(generator)
    elif (torch := torch_generators.get()) and issubclass(kind, torch.GENERATOR):
        rng = torch.adapt(generator)
    else:
        return None
    try:
        rng.get_state()
    except Exception:
        return None
    return rng


_GLOBALS: dict[str, Rng] = {
    "random": _Python(random.random.__self__),  # type: ignore[attr-defined]
    "numpy.random": _Legacy(np.random.random.__self__),  # type: ignore[attr-defined, unused-ignore]
}


def global_rngs() -> dict[str, Rng]:
    torch = torch_generators.get()
    return _GLOBALS | {"torch": torch.GLOBAL_GENERATOR} if torch else _GLOBALS


def require_rng(generator: Any) -> Rng:
    if (rng := rng_of(generator)) is None:
        raise TypeError(
            f"expected a generator of NumPy, torch or `random`, not {type(generator).__name__}. "
            "To start from a number, use np.random.default_rng(number)."
        )
    return rng


def draw_seed(generator: Any = None) -> int:
    """A seed from `generator`, or from NumPy's global one."""
    return (_GLOBALS["numpy.random"] if generator is None else require_rng(generator)).draw()


_kept: dict[int, Any] = {}


def keep_state(generator: G) -> G:
    """Mark a generator as one that the loader must never re-seed, and return it.

    Use it for a generator that decides which samples come, since all workers must agree on that.
    """
    if not isinstance(generator, random.SystemRandom):
        core = require_rng(generator).core
        _kept[id(core)] = core  # NumPy's generators take no weak references
    return generator


def is_kept(rng: Rng) -> bool:
    return id(rng.core) in _kept
