"""Two processes under Accelerate: a shuffled dataset, a stream, and both ways of resuming."""

import sys

from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed

from dataloader.pipes import IterableWrapper
from dataloader.torch import DataLoader, IterableDataset, get_worker_info, use_in_accelerate
from tests.integration.programs.common import Noisy, report


class Stream(IterableDataset):
    def __iter__(self):
        info, samples = get_worker_info(), Noisy()
        return (samples[index] for index in range(info.id, len(samples), info.num_workers))


def make_pipe():
    return IterableWrapper(range(48)).map(Noisy().__getitem__)


def rows(batches):
    return [{name: column.tolist() for name, column in batch.items()} for batch in batches]


def prepare(dataset, **config):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    shuffle = not isinstance(dataset, Stream)
    return accelerator, accelerator.prepare(DataLoader(dataset, 4, shuffle, num_workers=2))


def main(folder):
    use_in_accelerate()
    set_seed(0)
    accelerator, loader = prepare(Noisy())
    report(folder, "epochs", [rows(loader), rows(loader)])
    for suffix, kind in ("", Stream), (" pipe", make_pipe):
        report(folder, f"dispatched{suffix}", rows(prepare(kind())[1]))
        report(folder, f"sharded{suffix}", rows(prepare(kind(), dispatch_batches=False)[1]))

    accelerator, loader = prepare(Noisy(), use_seedable_sampler=True)
    loader.set_epoch(1)
    whole = rows(loader)
    skipping = accelerator.skip_first_batches(loader, 2)
    skipping.set_epoch(1)
    report(folder, "skipped", [whole[2:], rows(skipping)])

    for name, kind in (
        ("restored", Noisy),
        ("restored stream", Stream),
        ("restored pipe", make_pipe),
    ):
        accelerator, loader = prepare(kind(), dispatch_batches=False)
        accelerator.register_for_checkpointing(loader)
        rows(loader)
        batches = iter(loader)
        next(batches), next(batches)
        accelerator.save_state(f"{folder}/{name}")
        rest = rows(batches)
        accelerator.wait_for_everyone()
        accelerator, loader = prepare(kind(), dispatch_batches=False)
        accelerator.register_for_checkpointing(loader)
        accelerator.load_state(f"{folder}/{name}")
        report(folder, name, [rest, rows(loader)])

    try:
        prepare(Noisy(), use_stateful_dataloader=True)
    except ValueError as error:
        report(folder, "one file", str(error))
    try:
        prepare(Stream())[1].state_dict()
    except RuntimeError as error:
        report(folder, "read ahead", str(error))
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])
