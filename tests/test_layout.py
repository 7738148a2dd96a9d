import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCES = [path for folder in ("soto_env", "agents") for path in (ROOT / folder).rglob("*.py")]
# Modules at the top of soto_env come first. Each package imports only those before it.
LAYERS = ["", "models", "verifiers", "worlds", "prompts", "search", "envs", "evaluation", "reporting", "soto_agents"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def installed_name(path):
    return ".".join(path.relative_to(ROOT).parts).replace("agents", "soto_agents", 1)


def layer(module):
    return max((LAYERS.index(part) for part in module.split(".")[:2] if part in LAYERS), default=0)


def test_imports_point_one_way():
    upward = {
        (path.relative_to(ROOT).as_posix(), module)
        for path in SOURCES
        for module in imports(path)
        if module.startswith("soto_") and layer(module) > layer(installed_name(path))
    }
    assert not {pair for pair in upward if pair[0] != "soto_env/__init__.py"}


def test_every_import_is_a_declared_dependency():
    def plain(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = PROJECT["project"]
    declared = set(map(plain, project["dependencies"] + project["optional-dependencies"]["ray"]))
    # The upstream backend drives the authors' packages, for a user who has installed them.
    modules = {name.split(".")[0] for path in SOURCES if path.stem != "upstream" for name in imports(path)}
    providers = packages_distributions()
    for module in modules - sys.stdlib_module_names - {"soto_env", "soto_agents"}:
        assert declared & set(map(plain, providers.get(module, [module]))), module


def test_importing_and_help_leave_torch_unloaded():
    code = "import sys, soto_env, soto_agents.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
