"""A text file about a refused checkpoint, to go with a bug report. It holds configs and shapes, and no weights."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open

from soto_env import hub
from soto_env.errors import CheckpointError
from soto_env.evaluation.provenance import package_versions
from soto_env.files import write_whole

CONFIG_FILES = ("config.json", "config.yaml")


def write_refusal(error: CheckpointError, folder: Path) -> Path:
    """Write the file into `folder`. It is named by its contents, so it replaces nothing else."""
    lines = [str(error), "", *(f"{name} {version}" for name, version in package_versions().items())]
    for path in error.paths:
        home = path if path.is_dir() else path.parent
        for config in filter(Path.is_file, (home / name for name in CONFIG_FILES)):
            lines += ["", f"# {config}", config.read_text(encoding="utf-8", errors="replace")]
        lines += ["", f"# Tensors of {home}"]
        try:
            lines += sorted(_tensors(path, home))
        except Exception as reason:  # The rest is still worth sending.
            lines.append(f"They could not be read: {type(reason).__name__}: {reason!s:.200}")
    data = "\n".join([*lines, ""]).replace(str(Path.home() / "_")[:-1], "~/").encode(errors="replace")
    report = folder / f"refused-checkpoint-{hashlib.sha256(data).hexdigest()[:8]}.txt"
    write_whole(report, [data])
    return report


def _tensors(path: Path, folder: Path) -> Iterator[str]:
    """Yield each tensor's name, type and shape. Those of weights that were not downloaded come from the hub."""
    is_weights = path.is_file() and path.name not in CONFIG_FILES
    files = [path] if is_weights else sorted(folder.glob("*model*.safetensors"))
    for file in files:
        if file.suffix != ".safetensors":
            yield from (f"{name} {t.dtype} {list(t.shape)}" for name, t in hub.read_tensors(file).items())
            continue
        with safe_open(file, framework="pt") as stored:
            for name in stored.keys():  # noqa: SIM118
                yield f"{name} {stored.get_slice(name).get_dtype()} {stored.get_slice(name).get_shape()}"
    if not files and folder.parent.name == "snapshots":
        from huggingface_hub import get_safetensors_metadata

        repository = folder.parents[1].name.removeprefix("models--").replace("--", "/")
        for header in get_safetensors_metadata(repository, revision=folder.name).files_metadata.values():
            yield from (f"{name} {t.dtype} {t.shape}" for name, t in header.tensors.items())
