"""The public names, the layers, the manual's code and the flakiness report."""

import ast
import collections
import graphlib
import importlib
import inspect
import re

import pytest

import dataloader
from tests.helpers import ROOT, run_python, write_script

PUBLIC = {
    "shm": """SharedList Storage Tensor arange empty from_dlpack from_numpy frombuffer ones tensor
        zeros""",
    "dataloader": """BatchSampler BucketBatchSampler CachedDataset ChainDataset ChunkedDataset
        CheckpointError CollateError ConcatDataset DataLoader
        Dataset DistributedSampler IterableDataset Padded RandomSampler Sampler SequentialSampler
        StackDataset Stats Subset SubsetRandomSampler TensorDataset WeightedRandomSampler
        WorkerError WorkerInfo WorkerRestartWarning WorkerTimeoutError default_collate
        default_convert get_worker_info keep_state pad_collate random_split register_collate
        sample_rng""",
    "dataloader.pipes": "IterDataPipe IterableWrapper Shuffler",
}


def check_public_names(package, names):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == sorted(names.split()) and module.__doc__
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


@pytest.mark.parametrize("package", PUBLIC)
def test_public_names_are_these_and_have_docstrings(package):
    check_public_names(package, PUBLIC[package])


def test_every_option_is_documented_and_kept_as_an_attribute():
    loader = dataloader.DataLoader([0])
    for name in inspect.signature(dataloader.DataLoader).parameters:
        assert f" {name}: " in loader.__doc__ and name in vars(loader)


def imports_by_module():
    paths = [*(ROOT / "shm").rglob("*.py"), *(ROOT / "dataloader").rglob("*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                graph[name] |= {node.module, *(f"{node.module}.{a.name}" for a in node.names)}
    return graph


LAYERS = [  # from the bottom
    "shm",
    "bridge errors interrupts native_threads stats",
    "inspection",
    "seeding",
    "collate",
    "data",
    "resume",
    "worker",
    "executors",
    "engine",
    "options core loader",
    "torch ray bottleneck pipes",
    "__init__",
]


def layer_of(module):
    top, _, rest = module.partition(".")
    folder = top if top == "shm" else rest.partition(".")[0]
    return next(n for n, folders in enumerate(LAYERS) if folder in folders.split())


def test_folders_import_only_downwards():
    graph = imports_by_module()
    for module, imported in graph.items():
        for name in imported:
            if name in graph or f"{name}.__init__" in graph.keys() - {"dataloader.__init__"}:
                assert layer_of(name) <= layer_of(module), (module, name)


def test_no_class_name_means_two_things():
    paths = [*(ROOT / "shm").rglob("*.py"), *(ROOT / "dataloader").rglob("*.py")]
    text = "".join(path.read_text() for path in paths if "torch" not in path.parts[-2:])
    names = collections.Counter(re.findall(r"^class ([A-Z]\w+)", text, re.M))
    assert [name for name, count in names.items() if count > 1] == []


def test_extras_stay_in_their_folders_and_nothing_is_imported_in_a_cycle():
    graph = imports_by_module()
    homes = {"torch": "dataloader.torch.", "ray": "dataloader.ray.", "dataloader": "dataloader."}
    for module, imported in graph.items():
        for name in imported:
            assert module.startswith(homes.get(name.partition(".")[0], "")), (module, name)
            private = name.startswith(("shm.", "dataloader.")) and "._" in name
            assert not private, (module, name)
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def test_extras_are_neither_imported_nor_silently_missing(tmp_path):
    script = """
        import sys, dataloader, dataloader.pipes
        list(dataloader.DataLoader([0], num_workers=1, multiprocessing_context="fork"))
        assert not {"torch", "ray"} & sys.modules.keys()
        class Missing:
            def find_spec(self, name, *args):
                if name in ("torch", "ray"):
                    raise ModuleNotFoundError(name=name)
        sys.meta_path.insert(0, Missing())
        for options in ({"pin_memory": True}, {"backend": "ray", "num_workers": 1}):
            try:
                dataloader.DataLoader([0], **options)
            except ImportError as error:
                print(error)
    """
    pinning, backend = run_python(write_script(tmp_path, script)).stdout.splitlines()
    assert "needs torch, which is not installed" in pinning and "extra [ray]" in backend


def code_of(page):
    """A page's Python blocks, as one script."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def pages(*, with_extras):
    found = {page: code_of(page) for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
    needs = re.compile(r"^(import|from) (dataloader\.)?(torch|ray|jax|lightning|h5py)", re.M)
    return [p for p, code in found.items() if code and bool(needs.search(code)) == with_extras]


@pytest.mark.parametrize("page", pages(with_extras=False), ids=lambda page: page.name)
def test_the_manuals_code_runs(page, tmp_path):
    done = run_python("-W", "error", write_script(tmp_path, code_of(page)), cwd=tmp_path)
    assert not done.stderr


def test_disabled_tests_are_skipped_or_rerun_and_judged(tmp_path):
    source = """
        import itertools, pytest
        runs = itertools.count()
        def test_enabled(): pass
        @pytest.mark.disabled("was slow")
        def test_a(): pass
        @pytest.mark.disabled("a race")
        def test_b(): assert next(runs) % 2
        @pytest.mark.disabled("broken")
        def test_c(): assert False
    """
    command = "-m", "pytest", "-p", "tests.flaky_plugin", "--tb=no"
    write_script(tmp_path, source, "test_some.py")
    assert "1 passed, 3 skipped" in run_python(*command, cwd=tmp_path).stdout
    said = run_python(*command, cwd=tmp_path, RERUN_DISABLED_TESTS="1").stdout
    assert re.findall(r"(\d+) green +(\d+) red +(\w+) +test_some.py::(\w+)", said) == [
        ("50", "0", "fixed", "test_a"),
        ("25", "25", "flaky", "test_b"),
        ("0", "50", "failing", "test_c"),
    ]
