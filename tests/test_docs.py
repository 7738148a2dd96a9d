import re
import shlex
from pathlib import Path

import pytest
import tyro

from soto_agents.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("soto ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for args in commands(page):
        assert isinstance(tyro.extras.subcommand_cli_from_dict(COMMANDS, args=args), COMMANDS[args[0]])
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize(
    "name", ["README.md", *(f"docs/{page}.md" for page in ("agents", "environments", "extending", "learned", "search"))]
)
def test_python_blocks_run_in_order(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in blocks(ROOT / name, "python"):
        exec(block.replace(".learn(10_000)", ".learn(0)"), scope)
    assert len(scope) > 1


def test_the_demo_draws_its_prompt(tmp_path, monkeypatch):
    from soto_env import Task, load_world
    from soto_env.images import read_image

    monkeypatch.chdir(tmp_path)
    (args,) = (shlex.split(line) for line in re.findall(r"/soto (search .*)", (ROOT / "Makefile").read_text()))
    assert main(args) == 0
    (image,) = Path().rglob("best.png")
    assert load_world().judge.judge(read_image(image)[None], [Task(args[1])])[0].correct


@pytest.mark.parametrize("name", ["README.md", "docs/agents.md", "docs/learned.md", "docs/training.md"])
def test_commands_for_sprites_run_in_order_at_a_small_size(name, tmp_path, monkeypatch):
    smaller = {
        "eval": ["--limit", "2"],
        "value": ["--set", "fitting.steps=2", "rounds=[{tasks: 2, budget: 4}]"],
        "ppo-tokens": ["--set", "steps=16", "num_envs=2", "grounding=16", "held_out=2", "ppo.batch_size=16"],
    }
    monkeypatch.chdir(tmp_path)
    for args in (args for args in commands(ROOT / name) if "--world" not in args):
        if "--set" in args:
            args.insert(args.index("--set") + 1, "fitting.steps=2")
        else:
            args += smaller.get(args[2] if args[0] == "train" else args[0], [])
        assert main(args) == 0, args
