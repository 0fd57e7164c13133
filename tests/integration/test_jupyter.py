import textwrap

import psutil
import pytest
import zmq
from jupyter_client import KernelManager
from jupyter_core.utils import ensure_event_loop

from tests.helpers import environment, eventually, is_gone

pytestmark = pytest.mark.timeout(120)
each_start_method = pytest.mark.parametrize("method", ["fork", "spawn"])

DEFINITIONS = """
    import collections, dataclasses, os, time
    import numpy as np
    from dataloader import DataLoader, get_worker_info
    from dataloader.pipes import IterableWrapper

    SCALE = {scale}

    @dataclasses.dataclass
    class Sample:
        value: int
        noise: float

    class Numbers:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __len__(self):
            return 12

        def __getitem__(self, index):
            while index == 6 and os.path.exists("stall"):
                time.sleep(0.01)
            return Sample(index * SCALE, self.rng.random())

    def values(loader):
        return [int(value) for batch in loader for value in batch.value]
"""


class CellError(Exception):
    pass


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def start(self, cell):
        self.request = self.client.execute(textwrap.dedent(cell), stop_on_error=False)

    def outputs(self):
        """The kind and the content of each output of the cell, until it has ended."""
        while True:
            message = self.client.get_iopub_msg(timeout=40)
            if message["parent_header"].get("msg_id") == self.request:
                if message["content"].get("execution_state") == "idle":
                    return
                yield message["msg_type"], message["content"]

    def finish(self):
        """The value of the cell's last line, as text."""
        outputs = list(self.outputs())
        if error := dict(outputs).get("error"):
            raise CellError(f"{error['ename']}: {error['evalue']}", *error["traceback"])
        assert not [content for _, content in outputs if content.get("name") == "stderr"]
        return dict(outputs).get("execute_result", {}).get("data", {}).get("text/plain")

    def run(self, cell):
        self.start(cell)
        return self.finish()

    def workers(self):
        children = psutil.Process(self.manager.provisioner.pid).children()
        return {
            child.pid
            for child in children
            if not is_gone(child.pid) and "resource_tracker" not in " ".join(child.cmdline())
        }


@pytest.fixture(scope="module", autouse=True)
def event_loop_of_the_client():
    """jupyter_client opens one on first use and keeps it, so it exists before anything counts."""
    loop = ensure_event_loop()
    yield
    loop.close()


@pytest.fixture
def notebook(tmp_path):
    with zmq.Context() as context:
        manager = KernelManager(
            context=context,
            transport="ipc",
            ip=str(tmp_path / "k"),
            connection_file=str(tmp_path / "kernel.json"),
        )
        manager.start_kernel(cwd=tmp_path, env=environment(IPYTHONDIR=str(tmp_path)))
        client = manager.client(context=context)
        try:
            client.start_channels(hb=False)
            client.wait_for_ready(timeout=40)
            notebook = Notebook(manager, client)
            notebook.run(DEFINITIONS.format(scale=1))
            yield notebook
        finally:
            client.stop_channels()
            manager.shutdown_kernel()
            context.destroy(linger=0)


def make_loader(method, options=""):
    return (
        "loader = DataLoader("
        f"Numbers(), 2, num_workers=2, multiprocessing_context={method!r}, {options})"
    )


@each_start_method
def test_classes_from_a_cell_go_to_workers_and_come_back(notebook, method):
    notebook.run(make_loader(method))
    assert notebook.run("values(loader)") == str(list(range(12)))
    assert notebook.run("{type(batch) is Sample for batch in loader}") == "{True}"
    assert notebook.run("len({n for _ in 'ab' for batch in loader for n in batch.noise})") == "24"


@each_start_method
def test_lambdas_from_a_cell_run_in_workers(notebook, method):
    cell = f"""
        pipe = IterableWrapper(range(8)).filter(lambda n: n % 2).map(lambda n: n * 10 * SCALE)
        loader = DataLoader(
            pipe, 1, num_workers=2, multiprocessing_context={method!r},
            collate_fn=lambda items: items[0] + 1, worker_init_fn=lambda worker: None,
        )
        sorted(loader)
    """
    assert notebook.run(cell) == "[11, 31, 51, 71]"


@each_start_method
def test_an_exception_from_a_cell_is_caught_by_its_class(notebook, method):
    cell = f"""
        class Unreadable(Exception):
            pass

        class Broken(Numbers):
            def __getitem__(self, index):
                raise Unreadable(index)

        try:
            list(DataLoader(Broken(), num_workers=1, multiprocessing_context={method!r}))
        except Unreadable as error:
            caught = error.args
        caught
    """
    assert notebook.run(cell) == "(0,)"


@each_start_method
def test_rerun_cells_take_the_new_definitions_and_leave_no_workers(notebook, method):
    for scale in 2, 3, 4:
        notebook.run(DEFINITIONS.format(scale=scale))
        notebook.run(make_loader(method, "persistent_workers=True"))
        assert notebook.run("values(loader)") == str(list(range(0, 12 * scale, scale)))
        assert notebook.run("batches = iter(loader); len(next(batches).value)") == "2"
        eventually(lambda: len(notebook.workers()) == 2)
    notebook.run("del loader, batches")
    eventually(lambda: not notebook.workers())


@each_start_method
def test_a_loader_works_after_its_classes_are_defined_again(notebook, method):
    notebook.run(make_loader(method))
    notebook.run(DEFINITIONS.format(scale=1))
    assert notebook.run("values(loader)") == str(list(range(12)))


@each_start_method
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("pause", [0, 60], ids=["waiting", "training"])
def test_the_loader_works_again_after_an_interrupt(notebook, tmp_path, method, persistent, pause):
    notebook.run(make_loader(method, f"persistent_workers={persistent}"))
    (tmp_path / "stall").touch()
    notebook.start(f"""
        for batch in loader:
            if batch.value[0] == 4:
                print("here", flush=True)
                for _ in range({pause} * 100):
                    time.sleep(0.01)
    """)
    assert any(kind == "stream" for kind, _ in notebook.outputs())
    notebook.manager.interrupt_kernel()  # signals the workers too: they are in its process group
    with pytest.raises(CellError, match="KeyboardInterrupt"):
        notebook.finish()
    (tmp_path / "stall").unlink()
    assert notebook.run("values(loader)") == str(list(range(12)))
    assert notebook.run("loader.stats().restarts") == "0"
    eventually(lambda: len(notebook.workers()) == 2 * persistent)


@each_start_method
def test_a_restart_of_the_kernel_ends_its_workers(notebook, method):
    notebook.run(make_loader(method, "persistent_workers=True") + "; values(loader)")
    workers = notebook.workers()
    assert len(workers) == 2
    notebook.manager.restart_kernel()
    eventually(lambda: all(map(is_gone, workers)))
