"""Sending a job to a process that has not inherited it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from dataloader import native_threads
from dataloader.collate.leaves import user_rules
from dataloader.inspection.reach import Reach
from dataloader.worker import failures
from dataloader.worker.messages import Job

T = TypeVar("T")

shipping = ContextVar("shipping", default=False)
"""True while a dataset is being pickled for workers, and not by its user."""


def ship(job: Job, dumps: Callable[[object], T]) -> T:
    token = shipping.set(True)
    try:
        return dumps(job)
    except OSError:
        raise
    except Exception as error:
        raise failures.explain_pickling(error, job.roots(), dumps) from error
    finally:
        shipping.reset(token)


def unpack(job: Job) -> tuple[Job, Reach]:
    """For a job that has just been unpickled: its objects and the imports are new here."""
    user_rules.update(job.collate_rules)
    job.catalog.update(reach := job.reach(), scan=job.reseed)
    native_threads.limit(native_threads.find_libraries())
    return job, reach
