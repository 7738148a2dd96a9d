"""`soto explore`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from soto_agents.cli.options import Plugins, flag
from soto_env.errors import SotoError

MAX_SIDE = 32


@dataclass(frozen=True)
class Explore:
    """See what tokens mean: write first-tokens.png, and prefixes.png, one sequence decoded at 1, 2, 4... tokens."""

    prompt: Annotated[str | None, tyro.conf.Positional, flag("PROMPT")] = None
    """Take the tokens from the prior for this prompt. Default: random first tokens, and the world's first prompt."""
    image: Annotated[Path | None, flag("IMAGE")] = None
    """Encode this image, and show its sequence."""
    tokens: Annotated[tuple[int, ...] | None, flag("ID [ID ...]")] = None
    """Show this sequence, such as an answer's."""
    world: Annotated[str, flag("NAME|PATH")] = "sprites"
    """A world's name, folder or YAML file. Default: sprites."""
    count: Annotated[int, flag("N")] = 10
    """How many first tokens. Default: 10."""
    seeds: Annotated[int, flag("N")] = 4
    """How many seeds to decode under. Default: 4."""
    seed: Annotated[int, flag("N")] = 0
    """The first seed, which also picks the tokens. Default: 0."""
    device: Annotated[str | None, flag("DEVICE")] = None
    """Such as cpu or cuda:1. Default: the best one present."""
    out: Annotated[Path, flag("DIR")] = Path("runs/explore")
    """The folder for the two pictures, which replace those of an earlier call. Default: runs/explore."""
    plugin: Plugins = ()

    def run(self) -> None:
        from soto_agents.cli.pictures import check_replaceable, save_pictures
        from soto_env.prompts.sets import load_tasks
        from soto_env.reporting import explore
        from soto_env.search import Simulator

        if self.image is not None and self.tokens is not None:
            raise SotoError("Give --image or --tokens, not both.")
        if not (1 <= self.count <= MAX_SIDE and 1 <= self.seeds <= MAX_SIDE):
            raise SotoError(f"--count and --seeds go from 1 to {MAX_SIDE}, got {self.count} and {self.seeds}.")
        paths = self.out / "first-tokens.png", self.out / "prefixes.png"
        check_replaceable(paths, self.image)
        # Nothing is scored, and this verifier loads no model.
        simulator = Simulator(self.world, "likelihood", self.device)
        world, seeds = simulator.world.config, range(self.seed, self.seed + self.seeds)
        given = None if self.prompt is None else simulator.prepare([self.prompt])[0]

        task, original = given, None
        if self.image is not None:
            (tokens, original), title = explore.encode_image(simulator, self.image, given), self.image.name
        elif self.tokens is not None:
            tokens, title = list(self.tokens), self.prompt or "A sequence"
        else:
            if task is None and not world.prompts:
                raise SotoError(f"The world {world.name!r} has no prompts. Give a prompt, --image or --tokens.")
            task = task or simulator.prepare(load_tasks(world.prompts)[:1])[0]
            tokens, title = explore.sample_tokens(simulator, task, self.seed), task.prompt
        prefixes = explore.doubling_prefixes(simulator, tokens)
        firsts = {f"token {token}": [token] for token in explore.first_tokens(simulator, given, self.count, self.seed)}

        caption = f"{world.name}: each image is decoded from one token"
        first = explore.draw_sheet(simulator, given, firsts, seeds, self.prompt or "Random first tokens", caption)
        caption = f"{world.name}: one sequence, decoded from more and more of its tokens"
        growing = explore.draw_sheet(simulator, task, prefixes, seeds, title, caption, original)

        save_pictures(dict(zip(paths, (first, growing), strict=True)))
        print(f"Tokens: {' '.join(map(str, tokens))}\nWrote {paths[0]} and {paths[1]}")
