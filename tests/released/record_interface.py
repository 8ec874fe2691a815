"""Write `interface.json`: all that a released program or notebook may call.

Run it in a checkout of the release, so that `specdec_lab` is the released package:

    PYTHONPATH=. python PATH/TO/tests/released/record_interface.py
"""

import ast
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import nbformat
from signatures import command_options, members, parameters

import specdec_lab

ALSO_PUBLIC = [
    "specdec_lab.models.base:Request",
    "specdec_lab.models.base:Output",
    "specdec_lab.models.cache:Cache",
    "specdec_lab.draft:Node",
    "specdec_lab.draft:Load",
    "specdec_lab.trace:Pass",
]
# Callers get these and never make them, so only the members that are used or documented count.
HANDED_OUT = [
    "specdec_lab.auditing.findings:Comparison",
    "specdec_lab.bench.answer:Answer",
    "specdec_lab.bench.load:Served",
    "specdec_lab.bench.server:Reply",
    "specdec_lab.drafters.adapter:Adapter",
    "specdec_lab.profiles:Profile",
    "specdec_lab.recording:Recording",
    "specdec_lab.studies:Skipping",
    "specdec_lab.studies:Surveyed",
    "specdec_lab.training.corpus:Text",
    "specdec_lab.tuning.engines:Setting",
    "specdec_lab.tuning.replay:Tally",
    "specdec_lab.viz.trees:Watched",
]


def notebook_code():
    for path in sorted(Path("notebooks").glob("*.ipynb")):
        cells = nbformat.read(path, as_version=4).cells
        yield ast.parse("\n".join(cell.source for cell in cells[2:] if cell.cell_type == "code"))


def names_used(code):
    """Each "module:name" that a notebook imports, or reads from a module that it imports."""
    modules = {"sl": "specdec_lab"}
    for node in ast.walk(code):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("specdec_lab"):
            for alias in node.names:
                path = f"{node.module}:{alias.name}"
                if inspect.ismodule(resolve(path)):
                    modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    yield path
    for node in ast.walk(code):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            path = f"{modules[node.value.id]}:{node.attr}"
            if resolve(path) is not None:  # else a variable has taken the module's name
                yield path


def resolve(path):
    module, name = path.split(":")
    return getattr(__import__(module, fromlist=[name]), name, None)


def defined_in(module_name):
    for name, value in vars(importlib.import_module(module_name)).items():
        defined_here = getattr(value, "__module__", None) == module_name
        if defined_here and not name.startswith("_"):
            yield f"{module_name}:{name}"


def describe(value):
    if inspect.isclass(value):
        return {"parameters": parameters(value), "members": members(value)}
    return {"parameters": parameters(value)} if inspect.isfunction(value) else {}


NOTEBOOKS = list(notebook_code())
WORDS_USED = {
    node.attr for code in NOTEBOOKS for node in ast.walk(code) if isinstance(node, ast.Attribute)
}
WORDS_USED |= set(re.findall(r"`(\w+)", Path("docs/api.md").read_text(encoding="utf-8")))

paths = {f"specdec_lab:{name}" for name in specdec_lab.__all__}
paths |= {*defined_in("specdec_lab.theory"), *defined_in("specdec_lab.costs"), *ALSO_PUBLIC}
paths |= {path for code in NOTEBOOKS for path in names_used(code)}
names = {path: describe(resolve(path)) for path in paths}

for path in HANDED_OUT:
    used = {name: member for name, member in members(resolve(path)).items() if name in WORDS_USED}
    names[path] = {"members": used}

modules = [module.name for module in pkgutil.walk_packages(specdec_lab.__path__, "specdec_lab.")]
commands = command_options(importlib.import_module("specdec_lab.cli")._parser())
lines = [f"{json.dumps(path)}: {json.dumps(names[path])}" for path in sorted(names)]
Path(__file__).with_name("interface.json").write_text(
    f'{{"modules": {json.dumps(modules)},\n"commands": {json.dumps(commands)},\n"names": {{\n'
    + ",\n".join(lines)
    + "\n}}\n"
)
