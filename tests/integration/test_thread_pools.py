"""Libraries whose thread pools the trainer has used before its workers start."""

import pytest

from tests.helpers import run_python, write_script

LIBRARIES = {
    "polars": """
        import polars as pl
        def compute(n):
            table = pl.DataFrame({"key": [0, 1] * 50_000, "value": [n] * 100_000})
            return table.group_by("key").agg(pl.col("value").max())["value"][0]
    """,
    "numba": """
        import numba, numpy as np
        @numba.njit(parallel=True)
        def fill(values, n):
            for at in numba.prange(len(values)):
                values[at] = n
            return values
        def compute(n):
            return fill(np.full(1000, -1), n)[-1]
    """,
    "tokenizers": """
        from tokenizers import Tokenizer, models
        def compute(n):
            tokenizer = Tokenizer(models.WordLevel({str(n): n}, str(n)))
            return tokenizer.encode_batch([str(n)] * 1000)[-1].ids[0]
    """,
}
PROGRAM = """
        import signal, time, warnings, dataloader as dl
        class Data:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return compute(index)
        if __name__ == "__main__":
            compute(0)
            signal.signal(signal.SIGTERM, print)  # as a trainer that can be preempted does
            warnings.simplefilter("ignore")
            signal.alarm(10)  # the promised deadline
            try:
                list(dl.DataLoader(Data(), num_workers=2, multiprocessing_context="fork"))
            except dl.WorkerError as error:
                print(error)
            signal.alarm(0)
            cured = dl.DataLoader(Data(), 2, num_workers=2, multiprocessing_context="forkserver")
            print([batch.tolist() for batch in cured])
"""


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_fork_is_an_error_within_ten_seconds_and_the_cure_works(library, tmp_path):
    script = write_script(tmp_path, LIBRARIES[library] + PROGRAM)
    variables = {"TOKENIZERS_PARALLELISM": "true", "NUMBA_THREADING_LAYER": "omp"}
    said = run_python(script, timeout=200, **variables).stdout
    assert 'multiprocessing_context="forkserver"' in said and said.endswith("[[0, 1], [2, 3]]\n")
    assert f"The likely library is {library}" in said or library == "numba"
