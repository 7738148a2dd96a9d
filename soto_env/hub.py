"""From a Hugging Face repository or a local folder to local files, and from those to tensors and settings."""

import hashlib
import json
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from soto_env.errors import ModelError, SotoError
from soto_env.files import user_path

File = str | tuple[str, ...]
"""A file's name, or alternatives in order of preference. A name that ends in `.index.json` brings its shards."""

WEIGHTS: File = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""The weights of a transformers model."""

CONNECT_SECONDS = 4.0
REPLY_SECONDS = 30.0
# By name, as the hub's releases differ in their HTTP client.
UNREACHABLE = ("ConnectError", "ConnectTimeout", "ProxyError")


def fetch(
    source: str | Path, files: Sequence[File], *, optional: Sequence[str] = (), licence: str | None = None
) -> Path:
    """Return a folder that holds `files`, and those of `optional` that exist.

    `source` is a local folder, or a repository as `owner/name` or `owner/name@revision`. If `files` are all in the
    hub's cache, the network is not touched. Otherwise their size and `licence` go to stderr before the download.
    """
    folder = user_path(source)
    if folder.is_dir():
        if missing := _first_missing(files, lambda name: folder / name if (folder / name).is_file() else None):
            raise ModelError(f"The folder {folder} lacks {missing}.")
        return folder
    remote = _Repository(str(source))
    if _first_missing(files, remote.cached):
        remote.download(files, optional, licence)
    name, path = next((name, path) for name in _names(files[0]) if (path := remote.cached(name)))
    return path.parents[name.count("/")]


def fetch_file(source: str | Path, file: File, *, licence: str | None = None, sha256: str | None = None) -> Path:
    """Return one file of a folder or repository, as `fetch` does. `source` may also be the file itself.

    `sha256` pins a file whose authors publish it outside the hub.
    """
    path = user_path(source)
    if not path.is_file():
        folder = fetch(source, [file], licence=licence)
        path = next(folder / name for name in _names(file) if (folder / name).is_file())
    if sha256:
        with path.open("rb") as stream:
            found = hashlib.file_digest(stream, "sha256").hexdigest()
        if found != sha256:
            raise SotoError(f"{path} is not the released file: its SHA-256 is {found}, expected {sha256}.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file of settings."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SotoError(f"Cannot read {path}: {error}") from error
    if not isinstance(values, dict):
        raise SotoError(f"{path} must hold a JSON object.")
    return values


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, or a pickle without running its code, to the CPU. A `state_dict` entry is unwrapped."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, KeyError, IndexError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise SotoError(f"Cannot read {path}: it is damaged, or holds more than tensors.") from error
    if isinstance(state, dict):
        state = state.get("state_dict", state)
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise SotoError(f"{path} does not hold named tensors.")
    return state


def describe_size(count: float) -> str:
    """Word a number of bytes."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 0.1):.1f} MB"


class _Repository:
    def __init__(self, source: str) -> None:
        import huggingface_hub.utils  # Slow, and local folders do without it.

        self._client: Any = huggingface_hub
        self.name, _, revision = source.partition("@")
        self.revision = revision or "main"
        self._reached = False
        try:
            self._client.utils.validate_repo_id(self.name)
        except self._client.errors.HFValidationError:
            raise ModelError(f"{source!r} is neither a folder nor the name of a Hugging Face repository.") from None

    def cached(self, file: str) -> Path | None:
        path = self._client.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def download(self, files: Sequence[File], optional: Sequence[str], licence: str | None) -> None:
        with self._explained():
            needed = dict(self._choose(file) for file in files)
            for index in [name for name in needed if name.endswith(".index.json")]:
                needed |= dict(self._choose(shard) for shard in _shards(index, self._get(index)))
            # Optional files go first, so that an interrupted download never looks complete.
            sizes = {name: size for name in optional if (size := self._size(name)) is not None} | needed
            total = sum(size for name, size in sizes.items() if not self.cached(name))
            terms = licence or f"see {self._client.constants.ENDPOINT}/{self.name}"
            print(f"Downloading {describe_size(total)} from {self.name}. Licence: {terms}.", file=sys.stderr)
            # Cached files are asked for too: if the branch has moved, they must join the others in its new snapshot.
            for name in sizes:
                self._get(name)

    def _choose(self, file: File) -> tuple[str, int]:
        for name in _names(file):
            if (size := self._size(name)) is not None:
                return name, size
        raise self._refusal(f"it does not offer {' or '.join(_names(file))}")

    def _size(self, file: str) -> int | None:
        """Return a file's size, or None if it is not on offer."""
        errors = self._client.errors
        try:
            return self._metadata(self._client.hf_hub_url(self.name, file, revision=self.revision)).size or 0
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if error.response.status_code in (403, 404):  # Mirrors answer 403 for files that they lack.
                return None
            raise

    def _metadata(self, url: str) -> Any:
        """Ask for a file's metadata, with the client's own retries after a 429, a 5xx or a stall.

        The client also retries on a machine with no network, so a first request that cannot connect fails at once.
        """
        ask, reply = self._client.get_hf_file_metadata, min(self._client.constants.HF_HUB_ETAG_TIMEOUT, REPLY_SECONDS)
        if not self._reached:
            try:
                return ask(url, timeout=(CONNECT_SECONDS, reply))
            except Exception as error:
                if type(error).__name__ in UNREACHABLE:
                    raise
            finally:
                self._reached = True
        return ask(url, timeout=reply, retry_on_errors=True)

    def _get(self, file: str) -> Path:
        download = partial(self._client.hf_hub_download, self.name, file, revision=self.revision)
        try:
            return Path(download())
        except self._client.errors.HfHubHTTPError as error:
            if error.response.status_code < 500:
                raise
        # The client retries a 5xx for a file's metadata but not for its contents, so have it wait for those.
        utils, url = self._client.utils, self._client.hf_hub_url(self.name, file, revision=self.revision)
        with utils.http_stream_backoff("GET", url, headers=utils.build_hf_headers(), timeout=REPLY_SECONDS):
            pass
        return Path(download())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        errors = self._client.errors
        try:
            yield
        except SotoError:
            raise
        except errors.GatedRepoError as error:
            raise self._refusal("it is gated, so accept its terms and run `hf auth login`") from error
        except errors.RepositoryNotFoundError as error:
            raise self._refusal("there is no such folder or public repository") from error
        except errors.RevisionNotFoundError as error:
            raise self._refusal(f"it has no revision {self.revision!r}") from error
        except errors.OfflineModeIsEnabled as error:
            raise self._refusal("HF_HUB_OFFLINE is set") from error
        except errors.HfHubHTTPError as error:
            raise self._refusal(f"the hub answered {error.response.status_code}") from error
        except Exception as error:
            raise self._refusal(f"{type(error).__name__}: {error!s:.120}") from error

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(f"Cannot download {self.name}: {reason}. A local folder with its files also works.")


def _names(file: File) -> tuple[str, ...]:
    return (file,) if isinstance(file, str) else file


def _shards(name: str, index: Path) -> list[str]:
    """Return the files that the index called `name` lists."""
    return sorted(
        {str(PurePosixPath(name).parent / shard) for shard in read_json(index).get("weight_map", {}).values()}
    )


def _first_missing(files: Sequence[File], find: Callable[[str], Path | None]) -> str | None:
    for file in files:
        found = [(name, path) for name in _names(file) if (path := find(name))]
        if not found:
            return " or ".join(_names(file))
        if found[0][0].endswith(".index.json") and (shard := _first_missing(_shards(*found[0]), find)):
            return shard
    return None
