"""The COCO judge. Its released detector runs with `pytest -m hub`."""

from types import SimpleNamespace

import pytest
import torch
from matplotlib import cbook

from soto_env import SotoError, Task, load_world
from soto_env.geneval import COLORS
from soto_env.images import read_image
from soto_env.tasks import Clause, Record
from soto_env.verifiers.grounded.colors import crop
from soto_env.worlds import coco_judge
from soto_env.worlds.coco_judge import CocoJudge, CocoJudgeOptions

LABELS = {0: "N/A", 1: "cat", 2: "remote"}


def asking(*include, tag="two_object", exclude=()):
    return Task("a prompt", Record(tag, include, exclude))


class ScriptedDetr:
    """Sees a cat on the left, a doubtful cat in the middle and a remote on the right."""

    config = SimpleNamespace(id2label=LABELS)

    def __call__(self, pixels):
        chances = torch.tensor([[0, 0.5, 0, 0.5], [0, 0.95, 0, 0.05], [0, 0, 0.8, 0.2], [0, 0, 0.2, 0.8]])
        boxes = torch.tensor([[x, 0.5, 0.2, 0.4] for x in (0.6, 0.2, 0.8, 0.2)])
        return SimpleNamespace(
            logits=chances.log().expand(len(pixels), -1, -1), pred_boxes=boxes.expand(len(pixels), -1, -1)
        )


def red_or_blue(images, rows, boxes, names):
    red, _, blue = crop(images[rows], boxes, 4).mean((2, 3)).T
    return torch.eye(len(COLORS))[torch.where(red > blue, COLORS.index("red"), COLORS.index("blue"))]


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """The judge of a photographic world, with a scripted detector."""
    (tmp_path / "config.json").write_text('{"model_type": "detr"}')
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "world.yaml").write_text(f"family: janus\njudge: {{detector: {tmp_path}}}")
    monkeypatch.setattr(coco_judge, "load_pretrained", lambda *args: ScriptedDetr())
    monkeypatch.setattr(coco_judge, "SHORT_SIDE", 16)
    return load_world(tmp_path, "cpu").judge


def test_detections_are_judged_by_genevals_rules(judge):
    judge._colors = red_or_blue
    image = torch.zeros(3, 10, 20)
    image[0, :, :10] = image[2, :, 10:] = 1
    cases = {
        asking(Clause("cat", 2), Clause("tv remote")): "",
        asking(Clause("tv remote", 2)): "tv remote: expected at least 2, found 1",
        asking(Clause("cat"), tag="counting", exclude=(Clause("cat", 2),)): "",
        asking(Clause("cat"), Clause("tv remote", position=("right of", 0))): "",
        asking(Clause("cat", color="red"), Clause("tv remote", color="blue")): "",
        asking(Clause("cat", 2, "red")): "cat: expected red, found red, blue",
    }
    verdicts = judge.judge(image.expand(len(cases), -1, -1, -1), list(cases))
    assert [(verdict.correct, verdict.reason) for verdict in verdicts] == [(not r, r) for r in cases.values()]
    assert judge.label.startswith("unofficial")


def test_what_it_cannot_see_is_refused(judge):
    judge.check(asking(Clause("tv remote")))
    with pytest.raises(SotoError, match="no class 'remote'"):
        judge.check(asking(Clause("remote")))
    with pytest.raises(SotoError, match="got 'teal'"):
        judge.check(asking(Clause("cat", color="teal")))


def test_a_world_file_can_turn_it_off(tmp_path):
    (tmp_path / "world.yaml").write_text("family: janus\njudge: null")
    assert load_world(tmp_path, "cpu").judge is None


@pytest.mark.hub
def test_the_released_detector_agrees_with_transformers_own_pipeline():
    from PIL import Image
    from transformers import DetrImageProcessor

    from soto_env.worlds.sprites.vocabulary import CLASSES

    path = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    judge, images = CocoJudge(CocoJudgeOptions(), torch.device("cpu")), read_image(path)[None]
    for name in CLASSES:
        judge.check(asking(Clause(name)))
    # The two resizings differ by a grey level, which tips a detection that lies right at the threshold of 0.3.
    found = [detection for detection in judge.detect(images)[0] if detection.confidence > 0.35]
    assert {"person", "tie"} <= {detection.name for detection in found}

    processor = DetrImageProcessor()
    output = judge._model(**processor(Image.open(path), return_tensors="pt"))
    (wanted,) = processor.post_process_object_detection(output, 0.35, [images.shape[-2:]])
    # Objects are paired by their boxes, since nearly equal confidences may come in either order.
    gaps, pairs = torch.cdist(torch.tensor([d.box for d in found]), wanted["boxes"], p=torch.inf).min(1)
    assert sorted(pairs.tolist()) == list(range(len(wanted["boxes"])))
    assert gaps.max() < 2
    assert [d.confidence for d in found] == pytest.approx(wanted["scores"][pairs].tolist(), abs=0.02)
    assert [d.name for d in found] == [judge._names[label] for label in wanted["labels"][pairs].tolist()]
