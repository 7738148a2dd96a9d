import json
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pytest
from toy_world import ToyVerifier

from soto_agents.run_config import EvalConfig
from soto_env.evaluation.study_folder import gather_runs
from soto_env.protocols import Feedback
from soto_env.reporting import search_tree
from soto_env.search import Answer

NASTY = '</p><script>document.title="run"</script><img src=x onerror=alert(1)> {{ 7*7 }} &amp; ' + "w" * 300
PROMPTS = ("a red car", NASTY, "two cats")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

# The page allows no script, so a second page looks at it through a frame.
PROBE = """<iframe src="report.html" width="420" height="900"></iframe><pre id="seen"></pre><script>
onload = () => {
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  seen.textContent = JSON.stringify({
    title: page.title, scripts: all("script").length, widths: all("img").map(image => image.naturalWidth),
    prompts: all(".run:last-of-type .gallery .prompt").map(p => p.textContent),
    nodes: all(".node image").map(node => node.getBoundingClientRect().width),
    strokes: new Set(all(".node rect").map(rect => frames[0].getComputedStyle(rect).stroke)).size,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};</script>"""


def evaluate(folder, **settings):
    return EvalConfig.parse({"world": "toy", "prompts": PROMPTS, "budget": 16} | settings).run(folder)


def test_the_page_holds_the_gallery_the_failures_and_every_node(soto):
    run = evaluate("one", budget=12)
    assert soto("report", "one", "--task", "1")[:2] == (0, "Wrote one/report.html\n")
    page, results = Path("one/report.html").read_text(), list(run.results())
    wrong, trace = sum(not result.correct for result in results), run.answer(results[1]).trace
    assert page.count("<figure") == 3 + wrong
    assert page.count('"reason">too far') == 2 * wrong > 0
    nodes = re.findall(r'class="node (\w+)">.*?>([\d.]+)</text>', page, re.DOTALL)
    assert sorted((fate != "dropped", score) for fate, score in nodes) == sorted(
        (node.kept, f"{node.score:.3f}") for node in trace
    )
    assert page.count("<path") == sum(node.parent >= 0 for node in trace)
    assert "<script" not in page
    assert "no longer decodes" not in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_chromium_shows_every_image_and_prompts_as_text(soto, tmp_path):
    runs = [evaluate(f"all/{budget}", budget=budget) for budget in (1, 24)]
    assert soto("report", "all", "--task", "1", "--out", "elsewhere/report.html")[0] == 0
    cards = sum(2 - result.correct for run in runs for result in run.results())
    nodes = sum(len(run.answer(list(run.results())[1]).trace) for run in runs)
    shutil.rmtree("all")
    (probe := tmp_path / "elsewhere" / "probe.html").write_text(PROBE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [CHROMIUM, *flags, f"--user-data-dir={tmp_path / 'profile'}", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert json.loads(unescape(re.search(r'id="seen">(.*?)</pre>', dom)[1])) == {
        "title": "all",
        "scripts": 0,
        "widths": [1200] * 2 + [8] * cards,
        "prompts": list(PROMPTS),
        "nodes": [72] * nodes,
        "strokes": 3,
        "overflow": 0,
    }


def test_a_verifiers_feedback_is_shown_as_text_and_boxes(soto, monkeypatch):
    box = (0.1, 0.2, 0.5, 1.0)
    parts = (Feedback("it is red", 0.25, box), Feedback("<b>a car", 0.9, box), Feedback("nothing else", 1.0))

    def explain(self, images, tasks):
        return self.score(images, tasks), [parts] * len(tasks)

    monkeypatch.setattr(ToyVerifier, "explain", explain, raising=False)
    (result,) = evaluate("one", prompts=["a red car"]).results()
    assert result.feedback == parts
    shutil.rmtree("toy")
    assert soto("report", "one")[0] == 0
    page = Path("one/report.html").read_text()
    assert set(re.findall(r'class="box (\w+)".*inset: (.*?)"', page)) == {("unmet", "20.0% 50.0% 0.0% 10.0%")}
    assert re.findall(r'<li class="(\w+)"><b>(.)</b>.*auto">(.*)</span><i>(.*)</i>', page)[:3] == [
        ("unmet", "1", "it is red", "0.25"),
        ("met", "1", "&lt;b&gt;a car", "0.90"),
        ("met", "·", "nothing else", "1.00"),
    ]


def test_an_answer_that_was_never_scored_has_no_tree(soto):
    class Guess:
        def search(self, env, tasks, budget, seed):
            return [Answer(task, (3,) * 8, 1.0, 0.0, seed, (), {}) for task in tasks]

    evaluate("one", agent=Guess())
    assert soto("report", "one", "--task", "0")[0] == 0
    page = Path("one/report.html").read_text()
    assert all(text in page for text in ("never scored its answer", "3 of the answers did not have the score"))


def test_runs_are_pooled_only_over_budgets_and_seeds(soto):
    evaluate("a/1", budget=1)
    evaluate("a/2", budget=2, seed=1)
    evaluate("a/3", budget=2, settings={"width": 1})
    assert [run.series for run in gather_runs([Path("a"), Path("a/1")])] == ["beam", "beam", "beam, settings.width 1"]
    shutil.copytree("a/1", "b")
    assert [run.series for run in gather_runs([Path("a/1"), Path("b")])] == ["beam, a/1", "beam, b"]


def test_a_study_shows_one_run_of_each_series(study, soto, no_plots):
    study(title="<My> study", grid={"agent": ["best-of-n", "beam"], "budget": [1, 4], "seed": [0, 1]})
    assert soto("report", "out", "--images", "0")[0] == 0
    page = Path("out/report.html").read_text()
    assert "<h1>&lt;My&gt; study</h1>" in page
    assert re.findall("<h2>(.*)</h2>", page) == [
        "Results",
        "Paired differences",
        "best-of-n, budget 4, seed 0",
        "beam, budget 4, seed 0",
    ]
    assert "<figure" not in page


def test_a_large_search_keeps_the_line_to_its_answer(soto, monkeypatch):
    monkeypatch.setattr(search_tree, "MAX_NODES", 8)
    evaluate("one", budget=64)
    assert soto("report", "one", "--task", "0")[0] == 0
    page = Path("one/report.html").read_text()
    assert (page.count('class="node '), page.count('class="node answer')) == (8, 4)
    assert ">2 of " in page


def test_an_unfinished_run_with_a_lost_image_is_shown_as_such(soto):
    evaluate("one")
    lines = Path("one/results.jsonl")
    lines.write_bytes(lines.read_bytes()[:-20])
    Path("one/images/00000.png").unlink()
    Path("toy").rename("moved")
    assert soto("report", "one")[0] == 0  # Without a search to draw, the world is not needed.
    assert soto("report", "one", "--task", "0", "--world", "moved")[0] == 0
    page = Path("one/report.html").read_text()
    assert all(text in page for text in ("1 unfinished", "2 of 3 tasks", "image is missing", "no longer decodes"))


def test_mistakes_are_named_and_no_other_file_is_replaced(soto):
    evaluate("one", budget=1)
    results = Path("one/results.jsonl").read_bytes()
    for args, message in [
        (["nowhere"], "nowhere is not a folder"),
        (["toy"], "toy holds no run or study"),
        (["one", "--task", "7"], "The finished tasks are 0, 1, 2"),
        (["one", "--images", "-1"], "--images goes from 0"),
        (["one", "--out", "one/results.jsonl"], "is not a report"),
    ]:
        status, _, err = soto("report", *args)
        assert status == 2
        assert message in err
    assert Path("one/results.jsonl").read_bytes() == results
    Path("one/results.jsonl").unlink()
    assert "No task has finished yet" in soto("report", "one")[2]
