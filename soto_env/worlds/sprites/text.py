"""The miniature's stand-in for T5: one vector for each noun phrase of a parsed prompt."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.tasks import Record
from soto_env.worlds.sprites.grammar import parse
from soto_env.worlds.sprites.vocabulary import CLASSES, COLORS, MAX_OBJECTS, RELATIONS

WIDTH = 128
# A phrase is five numbers, each 0 for "none" or an index from 1: class, colour, count, relation, the target phrase.
FIELDS = tuple(1 + size for size in (len(CLASSES), len(COLORS), MAX_OBJECTS, len(RELATIONS), MAX_OBJECTS))


def phrases(records: Sequence[Record], device: torch.device) -> Tensor:
    """Number the `include` clauses of records, as [B, MAX_OBJECTS, 5]."""
    table = [[[0] * len(FIELDS)] * MAX_OBJECTS for _ in records]
    for row, record in zip(table, records, strict=True):
        for index, clause in enumerate(record.include):
            color = COLORS.index(clause.color) if clause.color else -1
            relation, target = (
                (RELATIONS.index(clause.position[0]), clause.position[1]) if clause.position else (-1, -1)
            )
            row[index] = [CLASSES.index(clause.name) + 1, color + 1, clause.count, relation + 1, target + 1]
    return torch.tensor(table, device=device)


def parse_phrases(prompts: Sequence[str], device: torch.device) -> Tensor:
    """Return the `phrases` of prompts. The empty prompt has none."""
    return phrases([parse(prompt) if prompt else Record("", ()) for prompt in prompts], device)


def one_hot(table: Tensor) -> Tensor:
    """Spell `phrases` out as floats [B, E], for a policy."""
    fields = zip(table.unbind(-1), FIELDS, strict=True)
    return torch.cat([F.one_hot(field, size)[..., 1:] for field, size in fields], -1).flatten(1).float()


class PhraseEncoder(nn.Module):
    """A phrase's vector sums those of its words, and of its relations to other phrases with their nouns."""

    SIZES = (*FIELDS[:4], FIELDS[0], FIELDS[3], FIELDS[0])

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(sum(self.SIZES), WIDTH)
        self.start = nn.Parameter(torch.zeros(1, 1, WIDTH))

    def forward(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """Encode `phrases` as vectors [B, 1 + MAX_OBJECTS, WIDTH], and a mask of those that exist."""
        noun, color, count, relation, target = table.unbind(-1)
        target_noun = F.pad(noun, (1, 0)).gather(1, target)
        aimed, subject = (target[:, None] == 1 + torch.arange(MAX_OBJECTS, device=table.device)[:, None]).max(-1)
        inverse = [aimed * field.gather(1, subject) for field in (relation, noun)]
        fields = torch.stack([noun, color, count, relation, target_noun, *inverse], -1)
        offsets = torch.tensor([0, *accumulate(self.SIZES[:-1])], device=table.device)
        vectors = (self.words(fields + offsets) * (fields > 0)[..., None]).sum(-2) / 2
        return torch.cat([self.start.expand(len(table), -1, -1), vectors], 1), F.pad(noun > 0, (1, 0), value=True)

    def encode(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        return self(parse_phrases(prompts, self.start.device))
