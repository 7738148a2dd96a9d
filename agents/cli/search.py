"""`soto search`."""

import json
import sys
import time
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from soto_agents.cli.options import RunOptions, flag, progress_bar
from soto_env.errors import SotoError

if TYPE_CHECKING:
    from soto_agents.one_prompt import SearchConfig
    from soto_env.search import Answer, Simulator

PICTURE = "search.png"
STOPS = {"until": "on reaching the score", "seconds": "when time was up", "interrupt": "by Ctrl-C"}


@dataclass(frozen=True)
class Search(RunOptions):
    """Search for one prompt's image, and write best.png and search.png, a picture of the search.

    Ctrl-C stops the search, and writes the best image so far.
    """

    prompt: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="PROMPT")]
    """What to draw."""
    reference: Annotated[Path | None, flag("IMAGE")] = None
    """An image to search towards. It makes dino the default verifier."""
    keep: Annotated[int | None, flag("K")] = None
    """Share the budget among K different images: best.png, best-2.png and so on. Default: 1."""

    def run(self) -> None:
        from soto_agents.cli.pictures import check_replaceable
        from soto_agents.one_prompt import SearchConfig, make_task
        from soto_agents.registry import resolve_agent

        task = make_task(self.prompt, self.reference)
        config = self.resolve(SearchConfig, keep=self.keep).for_tasks([task])
        agent, simulator = config.build()
        if self.out is not None:  # A folder that cannot take the pictures should not cost a search.
            check_replaceable([self.out / PICTURE, *_image_paths(self.out, config.keep)], self.reference)
        if reading := simulator.world.explain_prompt(*simulator.prepare([task])):
            print(f"Read as: {reading}", file=sys.stderr)
        if self.reference is not None:
            with suppress(SotoError):  # A verifier that compares with a reference refuses a task without one.
                simulator.prepare([self.prompt])
                print("This verifier needs no --reference. To search towards it, use --verifier dino.", file=sys.stderr)
        if self.out is not None:
            self.make_folder("")

        agent, simulator = resolve_agent(agent, simulator)
        costs, started = simulator.costs, time.perf_counter()
        with progress_bar() as progress, redirect_stdout(sys.stderr):  # A user's agent may print.
            bar = progress.add_task("Searching", total=config.budget)
            simulator.ledger.listener = lambda flops: progress.update(bar, completed=costs.in_units(flops))
            answer = config.run(agent, simulator, task, interrupt=True)
            progress.update(bar, completed=answer.spent if answer.stopped else config.budget)
        self._write(config, simulator, answer, time.perf_counter() - started)

    def _write(self, config: "SearchConfig", simulator: "Simulator", answer: "Answer", seconds: float) -> None:
        from soto_agents.cli.pictures import is_ours, save_pictures
        from soto_agents.one_prompt import MAX_KEEP
        from soto_env.reporting.search_picture import draw_search

        folder, answers = self.make_folder(f"search {self.prompt}"), [answer, *answer.others]
        paths, picture = _image_paths(folder, len(answers)), folder / PICTURE
        if paths[0].exists():
            print(f"Replacing the earlier result in {folder}.", file=sys.stderr)
        if len(answers) < config.keep:
            print(f"The search found only {len(answers)} of {config.keep} different images.", file=sys.stderr)
        world = simulator.world.config.name
        caption = f"{config.agent_name} in {world}, spent {answer.spent:.1f} of {config.budget:g}"
        caption += f", stopped {STOPS[answer.stopped]}" if answer.stopped else ""
        images = {path: kept.image for path, kept in zip(paths, answers, strict=True)}
        save_pictures(images | {picture: draw_search(simulator, answer, caption)})
        for stale in filter(is_ours, _image_paths(folder, MAX_KEEP)[len(answers) :]):
            if not (self.reference and stale.samefile(self.reference)):
                stale.unlink()  # An earlier search kept more images.

        if self.json:
            kept = [each.to_json() | {"image": str(path)} for each, path in zip(answers, paths, strict=True)]
            extras = {"search_image": str(picture), "seconds": seconds, "stopped": answer.stopped, "others": kept[1:]}
            print(json.dumps(kept[0] | extras | {"settings": answer.settings}))
        else:
            scores = ", ".join(f"{each.score:.3f}" for each in answers)
            print(f"Score {scores}: {caption}, {seconds:.1f} s.\nWrote {', '.join(map(str, paths))} and {picture}")


def _image_paths(folder: Path, count: int) -> list[Path]:
    return [folder / "best.png", *(folder / f"best-{place}.png" for place in range(2, count + 1))]
