"""Scoring answers again from their seeds and tokens, so that no result rests on an agent's word."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from torch import Tensor

from soto_env.errors import SotoError
from soto_env.protocols import Feedback, PrefixVerifier
from soto_env.search import Answer, Simulator
from soto_env.search.scoring import Scorer

TOLERANCE = 1e-4  # Another batch rounds a score differently.


def check_answer(simulator: Simulator, answer: Answer) -> None:
    """Refuse an answer that cannot be decoded, or whose score is no number."""
    (vocab_size, max_length), tokens = simulator.world.token_space(), answer.tokens
    if len(tokens) > max_length or not all(isinstance(t, Integral) and 0 <= t < vocab_size for t in tokens):
        raise SotoError(
            f"The answer to {answer.task.prompt!r:.60} must have up to {max_length} tokens, each an int from 0 to "
            f"{vocab_size - 1}; got {tokens!r:.80}."
        )
    if not (isinstance(answer.score, Real) and math.isfinite(answer.score)):
        raise SotoError(f"The answer to {answer.task.prompt!r:.60} has the score {answer.score!r:.40}.")


def rescore(
    simulator: Simulator, scorer: Scorer, answers: Sequence[Answer], images: Tensor
) -> list[tuple[float, tuple[Feedback, ...]]]:
    """Return each answer's score and feedback, given its decoded image. A claim within the tolerance is kept."""
    tasks = simulator.prepare(answer.task for answer in answers)
    logprobs = lengths = images.new_zeros(len(tasks))
    if any(isinstance(member, PrefixVerifier) for member in scorer.members):
        roots = simulator.start(tasks, [answer.seed for answer in answers])
        state = simulator.from_tokens(roots, [answer.tokens for answer in answers])
        logprobs, lengths = state.logprobs, state.lengths
    members, feedback = scorer.explain(images, tasks, logprobs, lengths)
    scores = [
        answer.score if math.isclose(answer.score, score, rel_tol=TOLERANCE, abs_tol=TOLERANCE) else score
        for answer, score in zip(answers, scorer.total(members, tasks).tolist(), strict=True)
    ]
    return list(zip(scores, feedback, strict=True))
