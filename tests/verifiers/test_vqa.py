"""`vqa` and the Soft-TIFA judge, against one plain call of transformers for each spelling of each answer."""

import json
import math
import shutil
from functools import cache

import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from toy_world import ToyWorld, toy_world
from verifiers.tiny_vqa import BUILDERS, write

from soto_agents import Beam
from soto_env import Simulator, SotoError, Task, World
from soto_env.images import read_image
from soto_env.prompts import benchmarks
from soto_env.protocols import Explains
from soto_env.questions import questions_from_json, questions_to_json
from soto_env.tasks import Question
from soto_env.verifiers import load_verifier
from soto_env.verifiers.vqa.judge import QuestionJudge, QuestionJudgeOptions
from soto_env.verifiers.vqa.model import Answerer

CPU = torch.device("cpu")
PIXELS = torch.randint(256, (4, 3, 4, 4), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
IMAGES = PIXELS.repeat_interleave(12, 2).repeat_interleave(12, 3) / 255
CARS, RED, KIND = Question("How many cars?", "two"), Question("Are the cars red?"), Question("What is it?", "cab")
TASKS = [
    Task("a cat"),
    Task("two red cars", questions=(CARS, RED)),
    Task("a red cab", questions=(RED, KIND, CARS)),
    Task("red cars", questions=(RED, CARS)),
]

each = pytest.mark.parametrize("name", BUILDERS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda name: write(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def verifier(folder):
    return cache(lambda name, **options: load_verifier({"name": "vqa", "model": folder(name), "size": 48} | options))


@cache
def theirs(folder):
    return hf.AutoModelForImageTextToText.from_pretrained(folder), hf.AutoProcessor.from_pretrained(folder)


@torch.no_grad()
def probability(folder, row, question, answers):
    model, processor = theirs(folder)
    image = Image.fromarray((255 * IMAGES[row]).round().byte().permute(1, 2, 0).numpy())
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text, total = processor.apply_chat_template([turn], add_generation_prompt=True), 0
    for answer in answers:
        inputs = processor(images=[image], text=[text + answer], add_special_tokens=False, return_tensors="pt")
        ids = processor.tokenizer.encode(answer, add_special_tokens=False)
        assert inputs.input_ids[0, -len(ids) :].tolist() == ids
        total += model(**inputs).logits[0, -len(ids) - 1 : -1].softmax(-1)[range(len(ids)), ids].prod().item()
    return total


@each
def test_a_plain_prompt_gets_its_vqascore(name, folder, verifier):
    question = 'Does this image show "a cat"? Answer the question with Yes or No.'
    expected = [probability(folder(name), row, question, ["Yes", "yes", " Yes", " yes"]) for row in range(2)]
    assert verifier(name).score(IMAGES[:2], TASKS[:1] * 2).tolist() == pytest.approx(expected, rel=1e-3)
    assert expected[0] != pytest.approx(expected[1], rel=5e-3)


@each
def test_questions_get_their_soft_tifa(name, folder, verifier):
    space = " " * (name == "llava")
    spellings = {
        RED: ["Yes", "yes", " Yes", " yes"],
        KIND: [space + "cab", space + "Cab"],
        CARS: {"two", " two", " Two", "2", space + "Two", space + "2"},
    }
    expected = [probability(folder(name), 2, f"{q.text} Answer in one word.", spellings[q]) for q in spellings]
    scores, feedback = verifier(name).explain(IMAGES, TASKS)
    assert isinstance(verifier(name), Explains) and torch.equal(scores, verifier(name).score(IMAGES, TASKS))
    assert [part.score for part in feedback[2]] == pytest.approx(expected, rel=1e-3)
    assert [part.label for part in feedback[0] + feedback[1]] == [
        "a cat",
        "How many cars? two",
        "Are the cars red? Yes",
    ]
    assert scores[2] == pytest.approx(math.prod(expected) ** (1 / 3), rel=1e-3)
    assert verifier(name, mean="arithmetic").score(IMAGES, TASKS)[2] == pytest.approx(sum(expected) / 3, rel=1e-3)


@each
def test_a_score_depends_on_neither_its_batch_nor_the_sharing_of_the_image(name, verifier, monkeypatch):
    vqa = verifier(name)
    together = vqa.score(IMAGES, TASKS)
    alone = torch.cat([vqa.score(image[None], [task]) for image, task in zip(IMAGES, TASKS, strict=True)])
    torch.testing.assert_close(alone, together, rtol=1e-4, atol=0)
    assert vqa.answerer.shares_image
    monkeypatch.setattr(vqa.answerer, "shares_image", False)
    torch.testing.assert_close(vqa.score(IMAGES, TASKS), together, rtol=1e-4, atol=0)


@each
@pytest.mark.parametrize("shares", [True, False])
def test_flops_are_those_of_the_calls_made(name, shares, verifier, monkeypatch):
    vqa = verifier(name)
    monkeypatch.setattr(vqa.answerer, "shares_image", shares)
    for task in TASKS[:3]:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            vqa.score(IMAGES[:1], [task])
        # Attention, which matters in so narrow a model, is not linear in the length.
        assert vqa.task_flops(task) == pytest.approx(counter.get_total_flops(), rel=0.08)


def test_an_image_is_encoded_once_for_all_its_questions(verifier):
    vqa, seen = verifier("llava"), []
    with vqa.answerer._model.model.vision_tower.register_forward_pre_hook(lambda _, args: seen.append(len(args[0]))):
        vqa.score(IMAGES, TASKS)
    assert sum(seen) == len(IMAGES)


def test_a_model_that_answers_otherwise_from_its_cache_gets_whole_passes(folder, monkeypatch):
    shared = Answerer._shared_passes
    monkeypatch.setattr(Answerer, "_shared_passes", lambda *args: (1.1 * logits for logits in shared(*args)))
    assert not Answerer.load(folder("llava"), 48, CPU, torch.float32).shares_image


@each
def test_half_precision_keeps_float32_logits(name, verifier):
    half = verifier(name, precision="bfloat16")
    assert half.answerer.shares_image and half.answerer._head.weight.dtype == torch.float32
    assert half.answerer._model.get_input_embeddings().weight.dtype == torch.bfloat16
    torch.testing.assert_close(half.score(IMAGES, TASKS), verifier(name).score(IMAGES, TASKS), rtol=0.2, atol=0)


@each
@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_same_scores(name, folder, verifier):
    vqa = load_verifier({"name": "vqa", "model": folder(name), "size": 48}, "cuda")
    assert vqa.answerer.shares_image
    expected = verifier(name).score(IMAGES, TASKS)
    torch.testing.assert_close(vqa.score(IMAGES.cuda(), TASKS).cpu(), expected, rtol=0.02, atol=0)


def test_a_control_token_in_a_prompt_stays_text(verifier):
    scores = verifier("llava").score(IMAGES[[0, 0]], [Task("an <image> of<end>"), Task("an < image> of< end>")])
    assert scores[0] == pytest.approx(scores[1])


def test_it_runs_a_search(folder, verifier):
    simulator = Simulator(toy_world(max_length=4), verifier=f"vqa:model={folder('qwen')},size=48")
    answers = Beam().search(simulator, TASKS[:2], budget=6)
    images = simulator.draw(TASKS[:2], [answer.seed for answer in answers], [answer.tokens for answer in answers])
    expected = verifier("qwen").score(images, TASKS[:2]).tolist()
    assert [answer.score for answer in answers] == pytest.approx(expected, rel=1e-3)


def test_the_ledgers_total_follows_the_number_of_questions(verifier):
    vqa, totals = verifier("llava"), []
    for task in TASKS[0], TASKS[2]:
        simulator = Simulator(toy_world(max_length=4), verifier=vqa)
        simulator.score(simulator.start([task]))
        totals.append(simulator.ledger.flops)
    assert totals[1] - totals[0] == pytest.approx(vqa.task_flops(TASKS[2]) - vqa.task_flops(TASKS[0]))
    assert totals[1] > totals[0]


def test_a_model_without_a_chat_template_is_refused_before_its_weights_are_needed(folder, tmp_path):
    copy = shutil.copytree(folder("llava"), tmp_path / "copy", ignore=shutil.ignore_patterns("chat*", "model.*"))
    with pytest.raises(SotoError, match="with a chat template"):
        load_verifier(f"vqa:model={copy}")


def test_the_judge_needs_every_answer_to_be_likely(folder, monkeypatch):
    judge = QuestionJudge(QuestionJudgeOptions(model=folder("qwen")), CPU)
    assert not any(verdict.correct for verdict in judge.judge(IMAGES.repeat(2, 1, 1, 1)[:6], TASKS[1:] * 2))
    monkeypatch.setattr(Answerer, "logprobs", lambda *_: list(torch.tensor([[0.9, 0.4], [0.8, 0.8]]).log()))
    wrong, right = judge.judge(IMAGES[:2], [TASKS[1]] * 2)
    assert (wrong.correct, wrong.reason, wrong.score) == (False, "Are the cars red? Yes: 0.40", pytest.approx(0.6))
    assert (right.correct, right.reason, right.score) == (True, "", pytest.approx(0.8))
    with pytest.raises(SotoError, match="needs questions"):
        judge.judge(IMAGES[:1], TASKS[:1])


def test_an_evaluation_of_questions_is_judged_by_soft_tifa(folder, soto, tmp_path, monkeypatch):
    monkeypatch.setattr(ToyWorld, "prepare", World.prepare)  # It would add a record.
    with (tmp_path / "toy" / "world.yaml").open("a") as world:
        world.write(f"question_judge: {{model: {folder('qwen')}, precision: float32}}")
    line = {"prompt": "two red cars", "atom_count": 3, "vqa_list": questions_to_json(TASKS[1].questions)}
    (tmp_path / "prompts.jsonl").write_text(json.dumps(line))
    status, _, error = soto("eval", "--world", "toy", "--prompts", "prompts.jsonl", "--budget", "2", "--out", "run")
    assert status == 0, error
    result = json.loads((tmp_path / "run" / "results.jsonl").read_text())
    judge = QuestionJudge(QuestionJudgeOptions(model=folder("qwen"), precision="float32"), CPU)
    (verdict,) = judge.judge(read_image(tmp_path / "run" / result["image"])[None], TASKS[1:2])
    assert (result["tag"], result["correct"]) == ("3 atoms", False)
    assert result["judge_score"] == pytest.approx(verdict.score, rel=1e-3)


def test_geneval2_is_searched_with_feedback_on_each_question(folder, soto, tmp_path, monkeypatch):
    monkeypatch.setattr(ToyWorld, "prepare", World.prepare)
    with (tmp_path / "toy" / "world.yaml").open("a") as world:
        world.write("question_judge: null")
    lines = ({"prompt": task.prompt, "vqa_list": questions_to_json(task.questions)} for task in TASKS[1:3])
    (tmp_path / "copy.jsonl").write_text("\n".join(map(json.dumps, lines)))
    monkeypatch.setattr(benchmarks, "fetch", {"geneval2": tmp_path / "copy.jsonl"}.get)
    search = ("--agent", "revise", "--budget", "7", "--verifier", f"vqa:model={folder('llava')},size=48")
    status, _, error = soto("eval", "--world", "toy", "--prompts", "geneval2", *search, "--out", "run")
    assert status == 0, error
    results = [json.loads(line) for line in (tmp_path / "run" / "results.jsonl").read_text().splitlines()]
    assert [len(result["feedback"]) for result in results] == [2, 3]
    assert all(6 < result["spent"] <= 7 and result["claimed_score"] is None for result in results)


def test_questions_are_read_as_people_write_them():
    questions = questions_from_json([[" Is it red? ", "Yes"], ["How many?", 2], ["Is it blue?", False]])
    assert questions_to_json(questions) == [["Is it red?", "Yes"], ["How many?", "2"], ["Is it blue?", "No"]]


@pytest.mark.parametrize("pairs", [[], "Is it red?", ["ab"], [["Is it red?"]], [["", "Yes"]], [["Is it red?", None]]])
def test_other_lists_of_questions_are_refused(pairs):
    with pytest.raises(SotoError, match="vqa_list"):
        questions_from_json(pairs)


@pytest.mark.hub
def test_smolvlm_tells_colours_shapes_and_counts_apart(tmp_path):
    red, blue = Image.new("RGB", (256, 256), "white"), Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(red).circle((128, 128), 80, "red")
    for x in 20, 146:
        ImageDraw.Draw(blue).rectangle((x, 83, x + 90, 173), "blue")
    for name, image in ("red", red), ("blue", blue):
        image.save(tmp_path / f"{name}.png")
    images = torch.stack([read_image(tmp_path / f"{name}.png") for name in ("red", "blue")])
    vqa = load_verifier("vqa:model=HuggingFaceTB/SmolVLM-256M-Instruct")
    assert vqa.answerer.shares_image
    circle, squares = vqa.score(images, [Task("a red circle")] * 2)
    assert circle > 0.5 > squares
    questions = (Question("How many shapes are in the image?", "two"), Question("What colour is the shape?", "blue"))
    _, (wrong, right) = vqa.explain(images, [Task("two blue squares", questions=questions)] * 2)
    assert all(no.score < 0.5 < yes.score for no, yes in zip(wrong, right, strict=True)), (wrong, right)
