"""From a user's description of a verifier to checked options. Nothing in a description is ever imported or run."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from soto_env.errors import SotoError, suggest
from soto_env.plugins import Extensions
from soto_env.settings import Settings, find_config, parse_yaml, read_yaml

if TYPE_CHECKING:
    import torch

    from soto_env.protocols import AnyVerifier, PrefixVerifier, Selection, Verifier
    from soto_env.tasks import Task

    Own = Mapping[str, Callable[[], AnyVerifier]]

GROUP = "soto_env.verifiers"

BUILT_IN = {
    "aesthetic": "soto_env.verifiers.aesthetic:Options",
    "clip": "soto_env.verifiers.similarity:ClipOptions",
    "cycle-reward": "soto_env.verifiers.cycle_reward:Options",
    "dino": "soto_env.verifiers.dino:Options",
    "dreamsim": "soto_env.verifiers.dreamsim:Options",
    "dual-encoder": "soto_env.verifiers.similarity:DualEncoderOptions",
    "grounded": "soto_env.verifiers.grounded.verifier:Options",
    "hpsv2": "soto_env.verifiers.hpsv2:Options",
    "image-reward": "soto_env.verifiers.image_reward:Options",
    "likelihood": "soto_env.verifiers.likelihood:Options",
    "pickscore": "soto_env.verifiers.pickscore:Options",
    "siglip": "soto_env.verifiers.similarity:SiglipOptions",
    "sprites": "soto_env.worlds.sprites.loader:SpriteVerifierOptions",
    "vqa": "soto_env.verifiers.vqa.verifier:Options",
}
SHIPPED_ENSEMBLES = ("paper",)
MAX_DEPTH = 8


class VerifierOptions(Settings):
    """The options of one verifier. A subclass adds fields and writes `load`.

    Attributes:
        precision: The working precision. Half precision is faster on a GPU, but its error can reorder siblings.
    """

    precision: Literal["float32", "float16", "bfloat16"] | None = None

    @abstractmethod
    def load(self, device: torch.device, dtype: torch.dtype) -> AnyVerifier:
        """Build the verifier on `device`, with `dtype` as its working precision."""

    def check(self, task: Task) -> None:
        """Raise `SotoError` if the verifier could not score the task. This runs before anything is downloaded."""


@dataclass(frozen=True)
class WeightedEnsemble:
    """The built-in `protocols.Ensemble`."""

    members: tuple[tuple[Verifier | PrefixVerifier, float], ...]
    selection: Selection = "sum"


class EnsembleOptions(VerifierOptions):
    """Verifiers with weights. `selection` is how agents compare candidates; the score is always the weighted sum."""

    members: tuple[Any, ...] = Field(min_length=1)
    selection: Literal["sum", "rank", "min-max"] = "sum"

    def load(self, device: torch.device, dtype: torch.dtype) -> AnyVerifier:
        return self.assemble(lambda options: _load(options, device, dtype, {}))

    def check(self, task: Task) -> None:
        for options, _ in self.members:
            options.check(task)

    def assemble(self, load: Callable[[VerifierOptions], AnyVerifier]) -> WeightedEnsemble:
        """Build each member with `load`. An inner ensemble adds its members."""
        from soto_env.protocols import Ensemble

        members: list[tuple[Verifier | PrefixVerifier, float]] = []
        for options, weight in self.members:
            member = load(options)
            if isinstance(member, Ensemble):
                members += [(inner, weight * share) for inner, share in member.members]
            else:
                members.append((member, weight))
        return WeightedEnsemble(tuple(members), self.selection)


class _Live(VerifierOptions):
    verifier: Any

    def load(self, device: torch.device, dtype: torch.dtype) -> AnyVerifier:
        return self.verifier


class _Named(VerifierOptions):
    """A user's verifier that takes no options: an object, or a class that takes no arguments."""

    name: str
    verifier: Any = Field(exclude=True)

    def load(self, device: torch.device, dtype: torch.dtype) -> AnyVerifier:
        import torch

        try:
            verifier = self.verifier() if isinstance(self.verifier, type) else self.verifier
        except TypeError as error:
            raise SotoError(f"Verifier {self.name!r}: {error}. For options, subclass VerifierOptions.") from error
        return _live(verifier.to(device) if isinstance(verifier, torch.nn.Module) else verifier).load(device, dtype)


def _is_options(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, VerifierOptions)


def _scores(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return hasattr(kind, "score") or hasattr(kind, "score_prefixes")


USERS_VERIFIERS = Extensions(
    GROUP, "verifier", lambda value: _is_options(value) or _scores(value), "a VerifierOptions subclass or a verifier"
)


class _Weight(Settings):
    weight: float


def load_verifier(
    spec: Any, device: torch.device | str = "cpu", dtype: torch.dtype | None = None, own: Own | None = None
) -> AnyVerifier:
    """Build the verifier that `spec` describes (see `parse_verifier`).

    It works in its own `precision`, or else in `dtype`, or else in float32. `own` maps names to the loaders of
    verifiers that a world supplies itself, which then stand for those names, in ensembles too.
    """
    import torch

    return _load(parse_verifier(spec), torch.device(device), dtype or torch.float32, own or {})


def describe_verifier(spec: Any) -> dict[str, Any]:
    """Return a spec as JSON with every option filled in and every file read, the same for all its spellings.

    `parse_verifier` accepts the result, unless the spec holds a live object: of that, only the class is named.
    """
    options = parse_verifier(spec)
    if isinstance(options, _Live):
        return {"name": _class_name(type(options.verifier))}
    if isinstance(options, _Named):
        return options.model_dump(mode="json")
    if isinstance(options, EnsembleOptions):
        members = [describe_verifier(member) | {"weight": weight} for member, weight in options.members]
        return {"members": members} | options.model_dump(mode="json", exclude={"members"})
    return {"name": _name_of(options)} | options.model_dump(mode="json")


def parse_verifier(spec: Any) -> VerifierOptions:
    """Check a spec without loading a model, or raise `SotoError`. A spec is one of these:

    - a name: `"clip"`, the repository or folder of a dual encoder, or a YAML file that holds a mapping;
    - a mapping with options: `{"name": "clip", "model": "openai/clip-vit-base-patch32"}`;
    - a list of specs, with weights as `{"name": "clip", "weight": 2}` or `("clip", 2)`;
    - a mapping with such a list: `{"members": [...], "selection": "rank"}`;
    - the same on one line: `"rank(2*clip:model=openai/clip-vit-base-patch32 + aesthetic)"`, or in YAML's flow style;
    - an object that follows `Verifier`, `PrefixVerifier` or `Ensemble`, or a `VerifierOptions`.
    """
    return _parse(spec, 0)


def verifier_names() -> list[str]:
    """Return the built-in names and those of plug-ins."""
    return sorted({*BUILT_IN, *SHIPPED_ENSEMBLES, *USERS_VERIFIERS.names()})


def _load(options: VerifierOptions, device: torch.device, dtype: torch.dtype, own: Own) -> AnyVerifier:
    import torch

    if options.precision:
        dtype = getattr(torch, options.precision)
    if isinstance(options, EnsembleOptions):
        return options.assemble(lambda member: _load(member, device, dtype, own))
    for name, load in own.items():
        if type(options) is _options_class(name):
            return load()
    return options.load(device, dtype)


def _name_of(options: VerifierOptions) -> str:
    """Return the name that stands for the options' class, or else the class's own."""
    path = _class_name(type(options))
    names = [name for name, target in BUILT_IN.items() if target == path]
    names = names or USERS_VERIFIERS.names_of(type(options))
    return names[0] if names else path


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _parse(spec: Any, depth: int) -> VerifierOptions:
    if depth > MAX_DEPTH:
        raise SotoError("The verifier's ensembles nest too deeply. Does a file name itself?")
    if isinstance(spec, VerifierOptions):
        return spec
    if spec is None:
        raise SotoError(f"No verifier is set. Choose one of: {', '.join(verifier_names())}.")
    if isinstance(spec, str):
        return _parse(_from_text(spec.strip()), depth)
    if isinstance(spec, Sequence):
        return _ensemble({"members": spec}, depth)
    if not isinstance(spec, Mapping):
        return _live(spec)
    if "members" in spec:
        return _ensemble(spec, depth)
    options = dict(spec)
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise SotoError(f"A verifier's mapping needs a 'name' or a list of 'members', got {spec!r:.80}.")
    if name in SHIPPED_ENSEMBLES or name.endswith((".yaml", ".yml")):
        return _parse(read_yaml(find_config("verifiers", name)) | options, depth + 1)
    if "/" in name:
        name, options = "dual-encoder", {"model": name} | options
    kind = _options_class(name)
    try:
        return kind.parse(options) if _is_options(kind) else _Named.parse(options | {"name": name, "verifier": kind})
    except SotoError as error:
        raise SotoError(f"Verifier {name!r}: {error}") from None


def _options_class(name: str) -> Any:
    """Return the class of a name's options, or a user's plain verifier or its class."""
    if (kind := USERS_VERIFIERS.find(name, built_in=name in BUILT_IN)) is not None:
        return kind
    if name not in BUILT_IN:
        raise SotoError(f"Unknown verifier {name!r}. Nearest: {suggest(name, verifier_names())}.")
    return EntryPoint(name, BUILT_IN[name], GROUP).load()


def _live(verifier: Any) -> VerifierOptions:
    scores = hasattr(verifier, "score") or hasattr(verifier, "score_prefixes")
    ensemble = hasattr(verifier, "members") and hasattr(verifier, "selection")
    if isinstance(verifier, type) or not (ensemble or (scores and hasattr(verifier, "flops"))):
        raise SotoError(f"{verifier!r:.80} is not a verifier: an object with `score(images, tasks)` and `flops`.")
    return _Live(verifier=verifier)


def _ensemble(spec: Mapping[str, Any], depth: int) -> VerifierOptions:
    options = EnsembleOptions.parse(spec)
    members = []
    for member in options.members:
        weight = 1.0
        if isinstance(member, Mapping):
            member = dict(member)
            weight = member.pop("weight", weight)
        elif isinstance(member, tuple | list) and len(member) == 2 and isinstance(member[1], int | float):
            member, weight = member
        parsed = _parse(member, depth + 1)
        if weight := _Weight.parse({"weight": weight}).weight:  # A member without a say is never loaded.
            members.append((parsed, weight))
    if not members:
        raise SotoError("An ensemble needs a member whose weight is not 0.")
    return options.model_copy(update={"members": tuple(members)})


def _from_text(text: str) -> Any:
    """Turn the one-line form into a mapping or a list."""
    if text.startswith(("{", "[")):
        return parse_yaml(text, f"the verifier {text!r:.80}")
    if match := re.fullmatch(r"([\w-]+)\((.*)\)", text):
        return {"selection": match[1], "members": [_term(term) for term in match[2].split("+")]}
    terms = [_term(term) for term in text.split("+")]
    return terms[0] if len(terms) == 1 and "weight" not in terms[0] else terms


def _term(text: str) -> dict[str, Any]:
    """Read `WEIGHT*NAME:KEY=VALUE,KEY=VALUE`, where only the name is needed."""
    head, _, tail = text.partition(":")
    weight, star, name = head.rpartition("*")
    term: dict[str, Any] = {"name": name.strip()} | ({"weight": weight.strip()} if star else {})
    for option in tail.split(",") if tail else ():
        key, equals, value = (part.strip() for part in option.partition("="))
        if not equals:
            raise SotoError(f"Write a verifier's options as NAME:KEY=VALUE,KEY=VALUE, got {text.strip()!r:.80}.")
        term[key] = None if value == "null" else value  # Settings convert text to each field's own type.
    return term
