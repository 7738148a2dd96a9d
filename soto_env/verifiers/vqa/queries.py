"""From a question and its right answer to the tokens that a model reads, and those whose probabilities count."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from soto_env.tasks import Question

NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
BLANK_SIZE = 64

Prefix = tuple[dict[str, Tensor], dict[str, Tensor]]
"""A model's inputs for a batch of images: those that describe the pixels, and those with an entry for each token."""


@dataclass(frozen=True)
class Query:
    """One continuation of an image's tokens.

    Attributes:
        ids: The question, the opening of the model's turn, and all but the last token of the longest answer.
        start: The position in `ids` that predicts an answer's first token.
        answers: Spellings of the right answer. But for its last token, each is the start of the longest.
    """

    ids: tuple[int, ...]
    start: int
    answers: tuple[tuple[int, ...], ...]


class Chat:
    """A model's processor and chat template. Every conversation is one image, and then one question."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._tokenizer = processor.tokenizer
        markers = [re.escape(token) for token in self._tokenizer.get_added_vocab() if token.startswith(("<", "["))]
        self._markers = re.compile("|".join(markers) or "(?!)")
        self._space = "" if self._text("A")[-1].isspace() else " "
        # Everything before the question is the same for all questions.
        first, second = self._ids("A"), self._ids("Z")
        self._shared = next(place for place, (a, z) in enumerate(zip(first, second, strict=False)) if a != z)
        self._ending = len(first) - self._shared
        self.queries = lru_cache(maxsize=4096)(self._queries)

    def prefix(self, pixels: Tensor) -> Prefix:
        """Return the inputs for uint8 images [B, 3, H, W], up to and including the first token of some question."""
        inputs = self._inputs(pixels, "A")
        rows, length = inputs["input_ids"].shape
        tokens = {
            name: t[:, : length - self._ending + 1] for name, t in inputs.items() if t.shape[:2] == (rows, length)
        }
        return {name: tensor for name, tensor in inputs.items() if name not in tokens}, tokens

    def _queries(self, question: Question) -> tuple[Query, ...]:
        """Cover the answer's spellings with as few queries as possible: one, unless it takes several tokens."""
        asked = tuple(self._ids(self._as_text(question.text))[self._shared :])
        paths: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        for answer in sorted(self._spell(self._as_text(question.answer)), key=lambda ids: (-len(ids), ids)):
            path = next((path for path in paths if path[: len(answer) - 1] == answer[:-1]), answer[:-1])
            paths.setdefault(path, []).append(answer)
        return tuple(Query(asked + path, len(asked) - 1, tuple(answers)) for path, answers in paths.items())

    def _spell(self, answer: str) -> set[tuple[int, ...]]:
        """Return the tokens of an answer in lower case and capitalised, and of a number as a word and in digits.

        Each has the leading space that the template calls for. The other spacing counts too where it is one token.
        """
        words = {answer, answer.lower(), answer.capitalize()}
        for number, word in enumerate(NUMBERS):
            if answer.lower() in (word, str(number)):
                words |= {word, word.capitalize(), str(number)}
        spellings = set()
        for word in words:
            for space in "", " ":
                ids = tuple(self._tokenizer.encode(space + word, add_special_tokens=False))
                if space == self._space or len(ids) == 1:
                    spellings.add(ids)
        return spellings

    def _as_text(self, text: str) -> str:
        """Break up what the tokenizer would take for a control token, such as `<image>` in a prompt."""
        return self._markers.sub(lambda marker: f"{marker[0][0]} {marker[0][1:]}", text)

    def _ids(self, question: str) -> list[int]:
        blank = torch.zeros(1, 3, BLANK_SIZE, BLANK_SIZE, dtype=torch.uint8)
        return self._inputs(blank, question)["input_ids"][0].tolist()

    def _inputs(self, pixels: Tensor, question: str) -> dict[str, Tensor]:
        text, bos = self._text(question), self._tokenizer.bos_token
        return self._processor(
            images=[[image] for image in pixels.cpu()],  # Not every processor works on a GPU.
            text=[text] * len(pixels),
            add_special_tokens=not (bos and text.startswith(bos)),
            return_tensors="pt",
        )

    def _text(self, question: str) -> str:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        return self._processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
