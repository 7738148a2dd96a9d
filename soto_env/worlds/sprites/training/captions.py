"""Captions for the priors. Like the web's, they are loose, and the looser the longer they are."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from soto_env.geneval import relations
from soto_env.worlds.sprites.grammar import cell_box
from soto_env.worlds.sprites.training.scenes import EMPTY, NATURAL, Scenes
from soto_env.worlds.sprites.vocabulary import CELLS, MAX_OBJECTS, RELATIONS

UNCONDITIONAL = 0.1
NAME_OBJECT = 0.9
NAME_COLOR = 0.85
NAME_RELATION = 0.4
# By the number of classes named: how often colours and relations are dealt out among them at random.
MUDDLED = (0.0, 0.0, 0.5, 1.0, 1.0)

_HOLDS = [[[r in relations(cell_box(a), cell_box(b)) for r in RELATIONS] for b in range(CELLS)] for a in range(CELLS)]


def caption(scenes: Scenes, generator: Generator) -> Tensor:
    """Describe scenes as `text.phrases` [B, MAX_OBJECTS, 5]."""
    device = generator.device

    def uniform(*shape: int) -> Tensor:
        return torch.rand(len(scenes.classes), *shape, generator=generator, device=device)

    def shuffle(first: Tensor) -> Tensor:
        """Return a random order of each row that starts with the entries marked `first`."""
        return (uniform(first.shape[1]) - first.float()).argsort(1)

    # The first object of each class speaks for all of them.
    same = scenes.classes[:, None] == scenes.classes[..., None]
    speaks = (scenes.classes != EMPTY) & ~same.tril(-1).any(-1)
    named = speaks & (uniform(CELLS) < NAME_OBJECT) & (uniform(1) >= UNCONDITIONAL)
    one_color = (~same | (scenes.looks[:, None] == scenes.looks[..., None])).all(-1) & (scenes.looks != NATURAL)
    colors = (scenes.looks + 1) * (one_color & (uniform(CELLS) < NAME_COLOR))

    cells = shuffle(named)[:, :MAX_OBJECTS]
    named, nouns, colors, counts = (x.gather(1, cells) for x in (named, scenes.classes + 1, colors, same.sum(-1)))
    holds = torch.tensor(_HOLDS, device=device)[cells[:, 1:], cells[:, :-1]]
    relation = (holds + uniform(MAX_OBJECTS - 1, len(RELATIONS))).argmax(-1) + 1
    related = (counts[:, 1:] == 1) & (counts[:, :-1] == 1) & (uniform(MAX_OBJECTS - 1) < NAME_RELATION)
    relation = F.pad(relation * related, (1, 0))

    slots = torch.arange(MAX_OBJECTS, device=device)
    muddled = uniform(1) < torch.tensor(MUDDLED, device=device)[named.sum(1, keepdim=True)]
    order = torch.where(muddled, shuffle(named), slots)
    fields = [nouns.gather(1, order), colors, counts.gather(1, order), relation, slots * (relation > 0)]
    return torch.stack(fields, -1) * named[..., None]
