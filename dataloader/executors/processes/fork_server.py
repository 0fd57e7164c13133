"""Starting multiprocessing's fork server with the libraries that workers would each import."""

import json
import os
import site
import sys
import types
from multiprocessing import forkserver

import psutil

from dataloader.errors import private_name
from dataloader.inspection.objects import class_name, module_name
from dataloader.inspection.reach import Reach
from dataloader.worker.messages import Job

REQUEST = "DATALOADER_PRELOAD"
"""The variable that tells `preload` what to import, and which variables to put back."""


def ensure_running(job: Job, reach: Reach) -> None:
    server = private_name(forkserver, "_forkserver")
    pid, users = private_name(server, "_forkserver_pid"), private_name(server, "_preload_modules")
    if pid and psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        return
    # Else it would look for modules in other folders than this process does.
    folders = os.pathsep.join([*map(str, sys.path), os.getcwd()])
    variables = {"PYTHONPATH": folders, "PYTHONSAFEPATH": "1"}
    before = {name: os.environ.get(name) for name in (*variables, REQUEST)}
    try:
        os.environ.update(variables, **{REQUEST: json.dumps([_libraries(job, reach), before])})
        forkserver.set_forkserver_preload([*users, f"{__package__}.preload"])
        forkserver.ensure_running()
    finally:
        forkserver.set_forkserver_preload(users)
        set_variables(before)


def set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _libraries(job: Job, reach: Reach) -> list[str]:
    """The installed modules that the user's modules name. Each worker runs the user's itself."""
    installed = (*site.getsitepackages(), site.getusersitepackages())
    names = [
        "__main__",
        *map(_home, [*job.roots().values(), *reach.classes]),
        *(name[:-1] for name in sorted(reach.modules)),
    ]
    seen, libraries = set(), []
    for name in names:
        module = sys.modules.get(name)
        if name in seen or type(module) is not types.ModuleType:
            continue
        seen.add(name)
        package, path = name.partition(".")[0], str(vars(module).get("__file__") or "")
        if package == "dataloader" or (path.startswith(installed) and name != "__main__"):
            libraries.append(name)
        elif path and package not in sys.stdlib_module_names - {"__main__"}:
            names += dict.fromkeys(map(_home, list(vars(module).values())))
    return libraries


def _home(value: object) -> str:
    if type(value) is types.ModuleType:
        return module_name(vars(value))[:-1]
    if type(value) is types.FunctionType:
        return module_name(value.__globals__)[:-1]
    cls = value if issubclass(type(value), type) else type(value)
    return class_name(cls).rpartition(".")[0]  # type: ignore[arg-type]
