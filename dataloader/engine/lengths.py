"""`len(loader)` for a stream. Some trainers stop there, so it must never be too small."""

from collections.abc import Iterable

from dataloader.data.samplers import count_batches
from dataloader.engine.config import Config
from dataloader.engine.layout import arrangement_of, ranks_of
from dataloader.resume.position import History, Standing, StreamPosition
from dataloader.worker.managed import ManagedStream, Seat


def count_stream_batches(config: Config, history: History, length: int) -> int:
    """This rank's, of a stream of `length` items. Each worker of a pipe has its own last batch."""
    job, (rank, world_size), pipe = config.job, ranks_of(config), config.job.dataset

    def batches(counts: Iterable[int | None]) -> int:
        return sum(count_batches(n or 0, job.batch_size or 1, job.drop_last) for n in counts)

    seat = Seat(rank, world_size, 0, job.num_workers or 1)
    if not isinstance(pipe, ManagedStream) or pipe.count_for(seat) is None:
        return batches([length])
    longest = seat._replace(rank=0) if config.even_ranks else seat
    whole = batches(map(pipe.count_for, longest.of_rank()))
    progress, saved = history.latest, history.layout
    if not (progress and saved and isinstance(position := progress.position, StreamPosition)):
        return whole
    if position.standing != Standing.OPEN or (
        not progress.refitted and saved.batch_size == job.batch_size
    ):
        return whole
    # The epoch began on another layout, and may have more batches in all than a new one.
    if config.even_ranks or len(position.readers) != seat.workers:
        return position.batches + whole  # which is the same on all ranks
    arrangement = arrangement_of(config, progress)
    left = (
        pipe.count_left(arrangement, one, reader.steps())
        for one, reader in zip(seat.of_rank(), position.readers, strict=True)
    )
    return max(whole, position.batches + batches(left))
