"""The loader's own exceptions and warnings."""

from collections.abc import Sequence
from typing import Any


def add_note(error: BaseException, note: str) -> None:
    """Unlike the method, this also works on a frozen dataclass."""
    object.__setattr__(error, "__notes__", [*getattr(error, "__notes__", ()), note])


def private_name(owner: object, name: str) -> Any:
    """What another library does not promise to keep. Going on without it could lose samples."""
    if not hasattr(owner, name):
        where = getattr(owner, "__name__", None) or type(owner).__qualname__
        raise RuntimeError(
            f"{where} has no {name} any more, so this release of it is not supported"
        )
    return getattr(owner, name)


class CollateError(ValueError, RuntimeError):
    """Samples that do not fit into one batch. It is a `RuntimeError` too, as under torch."""

    def __init__(self, first: str, position: int, other: str, advice: str) -> None:
        super().__init__(first, position, other, advice)
        self.field: list[Any] = []
        self.samples: Sequence[Any] = range(position + 1)
        """How to call each sample of the batch: by its index where that is known."""

    def __str__(self) -> str:
        first, position, other, advice = self.args
        return (
            f"cannot stack {name_field(self.field)}: sample {self.samples[0]!r} has {first}, "
            f"sample {self.samples[position]!r} has {other}.\n{advice}"
        )


class RoundingError(CollateError):
    """An integer that would be rounded, because of the numbers that it is joined with."""

    @classmethod
    def of(cls, number: int, dtype: object, position: int) -> "RoundingError":
        found = f"the integer {number}, which would be rounded to {dtype} to match other values"
        return cls("", position, found, "Give all the values one dtype that holds them.")

    def __str__(self) -> str:
        sample = self.samples[self.args[1]]
        return self.explain(f"cannot stack {name_field(self.field)}: sample {sample!r}")

    def explain(self, culprit: str) -> str:
        *_, found, advice = self.args
        return f"{culprit} has {found}.\n{advice}"


def name_field(path: Sequence[Any]) -> str:
    if not path:
        return "the samples"
    return f"field {path[0]!r}" + "".join(f"[{key!r}]" for key in path[1:])


class WorkerError(RuntimeError):
    """A worker could not start, or died and could not be replaced."""


class WorkerTimeoutError(RuntimeError, TimeoutError):
    """No batch came within `timeout`. The message shows what the worker is doing."""


class WorkerRestartWarning(RuntimeWarning):
    """A worker died and was replaced. Its batches are loaded again."""


class CheckpointError(ValueError):
    """A saved state does not fit this loader."""


class DisagreementError(RuntimeError):
    """The workers were seen to do something that loses or repeats samples."""


class CacheError(RuntimeError):
    """A `CachedDataset` cannot keep a sample, or would give a wrong one."""


def shortfall_error() -> DisagreementError:
    return DisagreementError(
        "take cannot give its count: the source splits itself, and one worker's part of it is "
        "smaller than that worker's part of the count. Take fewer items, use fewer workers, or "
        "cut the stream before it splits itself, as Hugging Face's own take() does."
    )


def not_split_error() -> DisagreementError:
    return DisagreementError(
        "a source of the pipe names get_worker_info or is a torch DataPipe, so it was taken to "
        "split itself, but it gives every worker all its items. Set its splits_itself to False to "
        "have the loader split it."
    )
