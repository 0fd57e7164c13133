"""Streams on several real ranks: ending together, and coming back on another layout."""

import gzip
import json
import re
import zlib

import numpy as np
import pyarrow as pa
import pytest
import webdataset as wds
from pyarrow import parquet

from tests.helpers import ROOT, run_python
from tests.integration.launching import joined, reports, torchrun
from tests.integration.programs import even_ranks

pytestmark = pytest.mark.timeout(280)
ALL = joined(map(even_ranks.documents, range(2)))
STREAMS = [f"{name}, {n}" for name in ("pipe", "hugging face", "webdataset") for n in (0, 2)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("even")
    for shard in range(2):
        with wds.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for number in even_ranks.documents(shard):
                writer.write({"__key__": str(number), "cls": number})
    torchrun(3, even_ranks.__file__, folder)
    return reports(folder, "even")


@pytest.mark.parametrize("name", STREAMS)
def test_ranks_end_together_and_count_what_they_repeat(ranks, name):
    assert [rank[name]["padded"] for rank in ranks] == [0, 2 * 4, 2 * 6]
    for epoch in range(2):
        first, second, third = (rank[name]["epochs"][epoch] for rank in ranks)
        assert joined(first + second[:2]) == ALL
        assert second == second[:2] * 3 and third == first[:1] * 6


def test_install_gives_the_option_to_torchs_loader(ranks):
    assert [len(rank["installed"]) for rank in ranks] == [6] * 3


def test_ranks_resume_together_also_while_one_repeats(ranks):
    assert [rank["resumed"] for rank in ranks] == [[[1, 5, 6]] * 3 + [[4, 2, 6]] * 3] * 3


def test_a_pass_that_was_left_does_not_disturb_the_next(ranks):
    assert [rank["again"] for rank in ranks] == [[2, 6]] * 3


def test_a_rank_without_batches_can_borrow_a_large_one(ranks):
    assert [rank["large"] for rank in ranks] == [[sum(range(3_000_000))]] * 3


def test_a_rank_that_never_comes_is_named(ranks):
    assert all("waited 3 seconds for rank 2" in rank["alone"] for rank in ranks[:2])


def write_corpus(folder):
    """Three sources of very unequal shards. Returns the model that has seen each document once."""
    rng, model = np.random.default_rng(0), np.zeros((256, 256), np.int64)
    sources = {"web": [1200, 300, 40, 40, 5], "books": [700, 9], "code": [400, 150, 0, 60]}
    for source, counts in sources.items():
        (folder / source).mkdir()
        for shard, count in enumerate(counts):
            texts = [rng.bytes(rng.integers(1, 60)).hex() + "é" for _ in range(count)]
            for text in texts:
                tokens = np.frombuffer(text.encode(), np.uint8)
                np.add.at(model, (tokens[:-1], tokens[1:]), 1)
            if source == "books":
                parquet.write_table(pa.table({"text": texts}), folder / source / f"{shard}.parquet")
                continue
            with gzip.open(folder / source / f"{shard}.jsonl.gz", "wt") as file:
                file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return f"{model.sum():,} pairs of bytes, checksum {zlib.crc32(model):08x}"


def test_the_language_model_is_killed_twice_and_learns_from_each_document_once(tmp_path):
    model = write_corpus(tmp_path)
    example = ROOT / "examples" / "language_model.py", tmp_path, tmp_path / "model.npz"
    first = torchrun(2, *example, "--workers", 2, "--kill-at", 25, check=False).stdout
    second = torchrun(3, *example, "--workers", 1, "--kill-at", 43, check=False).stdout
    assert "SIGKILL" in first and "SIGKILL" in second and "after step 20" in second, second
    saved = (tmp_path / "model.npz").read_bytes()
    last = run_python(*example, "--workers", 4).stdout
    assert "after step 40" in last and last.endswith(f"{model}\n")

    (tmp_path / "model.npz").write_bytes(saved)
    together = torchrun(2, *example, "--workers", 1).stdout
    ends = re.findall(r"(\d+) steps, (\d+) of them padded, (.*)", together)
    assert len(ends) == 2 and {(steps, found) for steps, _, found in ends} == {(ends[0][0], model)}
