"""`soto search`."""

import json
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from soto_agents.cli.options import RunOptions, flag, progress_bar
from soto_env.errors import SotoError
from soto_env.tasks import Task


@dataclass(frozen=True)
class Search(RunOptions):
    """Search for one prompt's image, and write best.png and search.png, a picture of the search."""

    prompt: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="PROMPT")]
    """What to draw."""
    reference: Annotated[Path | None, flag("IMAGE")] = None
    """An image to search towards, for verifiers that compare with one."""

    def run(self) -> None:
        from soto_agents.cli.pictures import check_replaceable, save_pictures
        from soto_agents.run_config import RunConfig
        from soto_env.evaluation.runner import draw_answers
        from soto_env.images import read_image
        from soto_env.reporting.canvas import enlarge, to_pictures
        from soto_env.reporting.search_picture import draw_search

        config = self.resolve(RunConfig)
        agent, simulator = config.build()
        if self.reference is not None:
            if not self.reference.is_file():
                raise SotoError(f"The reference image {self.reference} does not exist.")
            read_image(self.reference)
        task = Task(self.prompt, reference=self.reference)
        simulator.prepare([task])
        if self.reference is not None:
            with suppress(SotoError):  # A verifier that compares with a reference refuses a task without one.
                simulator.prepare([self.prompt])
                print("This verifier needs no --reference. To search towards it, use --verifier dino.", file=sys.stderr)
        if self.out is not None:
            # A folder that cannot take the pictures should not cost a search.
            check_replaceable([self.make_folder("") / name for name in ("best.png", "search.png")], self.reference)

        costs, started = simulator.costs, time.perf_counter()
        with progress_bar() as progress:
            bar = progress.add_task("Searching", total=config.budget)
            simulator.ledger.listener = lambda flops: progress.update(bar, completed=costs.in_units(flops))
            (answer,) = agent.search(simulator, [task], config.budget, config.seed)
            progress.update(bar, completed=config.budget)
        seconds = time.perf_counter() - started

        folder = self.make_folder(f"search {self.prompt}")
        image, picture = folder / "best.png", folder / "search.png"
        if image.exists():
            print(f"Replacing the earlier result in {folder}.", file=sys.stderr)
        caption = f"{config.agent_name} in {simulator.world.config.name}, spent {answer.spent:.1f} of {config.budget:g}"
        (best,) = to_pictures(enlarge(draw_answers(simulator, [answer])))
        save_pictures({image: best, picture: draw_search(simulator, answer, caption)})

        if self.json:
            extras = {"image": str(image), "search_image": str(picture), "seconds": seconds}
            print(json.dumps(answer.to_json() | extras | {"settings": answer.settings}))
        else:
            print(f"Score {answer.score:.3f}: {caption}, {seconds:.1f} s.\nWrote {image} and {picture}")
