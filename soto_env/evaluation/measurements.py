"""What a study measures on a finished run, free of charge. Each measurement is kept in the run's folder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field

from soto_env.errors import SotoError
from soto_env.evaluation.run_folder import Run, key_name
from soto_env.evaluation.study_folder import Stored
from soto_env.isolation import isolated
from soto_env.search import Answer, Simulator
from soto_env.search.scoring import Scorer

LIKELIHOODS, PREFIXES = "likelihoods.json", "prefixes.json"
COMMON_SAMPLER: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 0.0}


class Likelihoods(Stored):
    """The mean log-probability of each answer's tokens, by its `key_name`.

    In version 1, each run measured it under its own sampler, so that runs could not be compared.
    """

    format_version: int = Field(default=2, ge=1, le=2)
    scores: dict[str, float]


class Foresight(Stored):
    """How well prefixes' scores predict final scores, by a result's `key_name` and then for each of `lengths`.

    A task whose samples all end with one score has nothing to predict, and is left out.

    Attributes:
        correlation: See `rank_correlation`.
        gain: See `share_of_gain`.
    """

    lengths: tuple[int, ...]
    correlation: dict[str, tuple[float, ...]]
    gain: dict[str, tuple[float, ...]]


@isolated
def measure_likelihoods(run: Run, world: str, device: str | None) -> None:
    """Score the answers' tokens under the world's own prior and guidance, whichever sampler drew them."""
    path = run.folder / LIKELIHOODS
    if path.exists():
        return
    simulator, results = Simulator(world, "likelihood", device, **COMMON_SAMPLER), list(run.results())
    scores: dict[str, float] = {}
    for start in range(0, len(results), simulator.micro_batch):
        part = results[start : start + simulator.micro_batch]
        state = simulator.from_tokens(simulator.start([r.task for r in part]), [r.tokens for r in part])
        scores.update(zip((key_name(r.key) for r in part), simulator.score(state).tolist(), strict=True))
    Likelihoods(scores=scores).write(path)


@isolated
def measure_foresight(run: Run, world: str, device: str | None, lengths: Sequence[int]) -> None:
    """Score the prefixes of a best-of-N run's samples, and compare the scores with the whole sequences'.

    A task's samples are all decoded from one noise, as in a beam search. Under their own noises, a lucky noise would
    lift a prefix and its sequence alike, and pass for foresight.
    """
    path = run.folder / PREFIXES
    if path.exists() and Foresight.read(path).lengths == tuple(lengths):
        return
    correlation, gain = {}, {}
    for result in run.results():
        answer, name = run.answer(result), key_name(result.key)
        simulator = simulator_of(answer, world, device, run.manifest.config["verifier"])
        samples = [node.tokens for node in answer.trace]
        if max(lengths) > len(answer.tokens):
            raise SotoError(f"prefix_lengths go to {max(lengths)}, but the samples have {len(answer.tokens)} tokens.")
        scores = {
            length: _score(simulator, answer, run.manifest.config["seed"], [tokens[:length] for tokens in samples])
            for length in {*lengths, len(answer.tokens)}
        }
        if np.ptp(final := scores[len(answer.tokens)]) > 0:
            correlation[name] = tuple(rank_correlation(scores[length], final) for length in lengths)
            gain[name] = tuple(share_of_gain(scores[length], final) for length in lengths)
    Foresight(lengths=tuple(lengths), correlation=correlation, gain=gain).write(path)


def rank_correlation(early: np.ndarray, final: np.ndarray) -> float:
    """Return Spearman's correlation, with ties sharing their mean rank. Scores that are all equal predict nothing."""
    if np.ptp(early) == 0:
        return 0.0
    ranks = [np.sort(x).searchsorted(x, "left") + np.sort(x).searchsorted(x, "right") for x in (early, final)]
    return float(np.corrcoef(ranks)[0, 1])


def share_of_gain(early: np.ndarray, final: np.ndarray) -> float:
    """Return what picking the best prefix gains over a random pick, as a share of what the best pick would gain."""
    return float((final[early == early.max()].mean() - final.mean()) / (final.max() - final.mean()))


def simulator_of(answer: Answer, world: str, device: str | None, verifier: object) -> Simulator:
    """Return a simulator with the env settings of a stored answer."""
    return Simulator(**{**answer.settings, "world": world, "device": device, "verifier": verifier})


def _score(simulator: Simulator, answer: Answer, seed: int, prefixes: Sequence[Sequence[int]]) -> np.ndarray:
    scorer = Scorer(simulator.world.verifier(simulator.keywords["verifier"]), simulator.device)
    if not all(hasattr(member, "score") for member in scorer.members):
        raise SotoError("prefix_lengths needs a verifier that scores only images.")
    # Each distinct prefix is scored once, so that rounding cannot break a tie.
    distinct, scores = list(dict.fromkeys(prefixes)), list[float]()
    for start in range(0, len(distinct), simulator.micro_batch):
        part = distinct[start : start + simulator.micro_batch]
        tasks = simulator.prepare([answer.task]) * len(part)
        images = simulator.draw(tasks, [seed] * len(part), part)
        unused = images.new_zeros(len(part))
        scores += scorer.total(scorer(images, tasks, unused, unused), tasks).tolist()
    by_prefix = dict(zip(distinct, scores, strict=True))
    return np.array([by_prefix[prefix] for prefix in prefixes])
