import pytest
import torch
from safetensors.torch import load_file, save_file

from soto_agents import Beam, Direct, Halving, Learned
from soto_env import Simulator, SotoError, load_world
from soto_env.evaluation.runner import draw_answers
from soto_env.protocols import Feedback, Verdict
from soto_env.tasks import Clause, Record, Task
from soto_env.verifiers import load_verifier
from soto_env.worlds.sprites.grammar import parse
from soto_env.worlds.sprites.loader import SHIPPED, SpritesWorld
from soto_env.worlds.sprites.prompt_sets import prompt_set
from soto_env.worlds.sprites.training.art import NOTO_EMOJI, load_glyphs
from soto_env.worlds.sprites.training.scenes import EMPTY, NATURAL, Scenes, make_tiles, sample_scenes
from soto_env.worlds.sprites.vocabulary import CLASSES, COLORS
from soto_env.worlds.world import WorldConfig


@pytest.fixture(scope="module")
def tiles():
    if not NOTO_EMOJI.is_file():
        pytest.skip("needs fonts-noto-color-emoji")
    return make_tiles(load_glyphs())


@pytest.fixture(scope="module")
def sprites():
    return load_world("sprites", "cpu")


def picture(tiles, **objects):
    """Draw `cat=("red", 4)` as a red cat in cell 4."""
    classes, looks = torch.full((1, 9), EMPTY), torch.zeros(1, 9, dtype=torch.long)
    for name, (color, *cells) in objects.items():
        classes[0, cells], looks[0, cells] = CLASSES.index(name), COLORS.index(color)
    return Scenes(classes, looks, torch.zeros(1, dtype=torch.long)).render(tiles) / 2 + 0.5


def seen(world, images):
    return [[(found.name, found.color) for found in image] for image in world.judge.detect(images)]


def test_the_weights_fit_in_25_mb():
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*.safetensors")) < 25e6


def test_the_judge_reads_clean_scenes_exactly(sprites, tiles):
    scenes = sample_scenes(100, torch.Generator().manual_seed(0))
    names = (*COLORS, None)
    assert names[NATURAL] is None
    assert seen(sprites, scenes.render(tiles) / 2 + 0.5) == [
        [(CLASSES[kind], names[look]) for kind, look in zip(kinds, looks, strict=True) if kind != EMPTY]
        for kinds, looks in zip(scenes.classes.tolist(), scenes.looks.tolist(), strict=True)
    ]


def test_garbled_objects_fail_the_judge_and_score_lower(sprites, tiles):
    cat, empty = picture(tiles, cat=("red", 4)), picture(tiles)
    noise = torch.rand(cat.shape, generator=torch.Generator().manual_seed(0))
    blend, cut = cat.lerp(picture(tiles, bicycle=("red", 4)), 0.5), torch.cat([cat[..., :48], empty[..., 48:]], -1)
    images = torch.cat([cat, blend, cut, cat.lerp(empty, 0.7), cat.lerp(noise, 0.7), empty])
    tasks = [sprites.prepare(Task("a red cat"))] * len(images)
    assert [verdict.correct for verdict in sprites.judge.judge(images, tasks)] == [True] + [False] * 5
    scores = sprites.verifier().score(images, tasks)
    assert (scores[1:] < scores[0] - 0.2).all()


def test_the_verifier_gives_credit_for_each_part_of_a_prompt(sprites, tiles):
    better_to_worse = [
        picture(tiles, car=("red", 3), dog=("blue", 5)),
        picture(tiles, car=("red", 5), dog=("blue", 3)),
        picture(tiles, car=("blue", 5), dog=("red", 3)),
        picture(tiles, car=("blue", 5)),
        picture(tiles, cup=("red", 3)),
    ]
    scores = sprites.verifier().score(torch.cat(better_to_worse), [Task("a red car left of a blue dog")] * 5)
    assert (scores.diff() < -0.05).all()
    cats = torch.cat([picture(tiles, cat=("red", *range(count))) for count in (1, 2, 3)])
    assert sprites.verifier().score(cats, [Task("two cats")] * 3).argmax() == 1


@pytest.mark.parametrize(
    ("prompt", "objects", "reason"),
    [
        ("a cat", {"cat": ("red", 4), "airplane": ("white", 0)}, "airplane: 1 not asked for"),
        ("a cat", {"cat": ("red", 4, 5, 6)}, "cat: 2 not asked for"),
        ("two cats", {"cat": ("red", 4, 5), "cup": ("blue", 8)}, "cup: 1 not asked for"),
    ],
)
def test_extra_objects_fail_the_judge_and_score_lower(sprites, tiles, prompt, objects, reason):
    asked = picture(tiles, cat=("red", *range(4, 4 + parse(prompt).include[0].count)))
    images, tasks = torch.cat([asked, picture(tiles, **objects)]), [Task(prompt)] * 2
    assert sprites.judge.judge(images, tasks) == [Verdict(True, "", True), Verdict(False, reason, True)]
    right, wrong = sprites.verifier().score(images, tasks)
    assert wrong < right - 0.2


def test_a_garbled_extra_counts_too(sprites, tiles):
    images = picture(tiles, cat=("red", 4)).repeat(2, 1, 1, 1)
    images[1, :, :32, :32] = torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(0))
    tasks = [Task("a cat")] * 2
    assert sprites.judge.judge(images, tasks)[1] == Verdict(False, "garbled shape: 1 not asked for", True)
    scores, feedback = sprites.verifier().explain(images, tasks)
    assert scores[1] < scores[0] - 0.2
    assert feedback[1][1:] == (Feedback("no extra shape", 0.0, (0, 0, 1 / 3, 1 / 3)),)


def test_feedback_grades_and_locates_each_part(sprites, tiles):
    image = picture(tiles, car=("red", 5), dog=("green", 3), kite=("pink", 7))
    tasks = [Task("a red car left of a blue dog and a cup")]
    scores, (feedback,) = sprites.verifier().explain(image, tasks)
    assert torch.equal(scores, sprites.verifier().score(image, tasks))
    assert [(part.label, round(part.score), part.box and [3 * x for x in part.box]) for part in feedback] == [
        ("a dog", 1, [0, 1, 1, 2]),
        ("the dog is blue", 0, [0, 1, 1, 2]),
        ("a car", 1, [2, 1, 3, 2]),
        ("the car is red", 1, [2, 1, 3, 2]),
        ("the car is left of the dog", 0, [2, 1, 3, 2]),
        ("a cup", 0, None),
        ("no extra kite", 0, [1, 2, 2, 3]),
    ]


def test_beam_draws_nothing_that_was_not_asked_for(sprites):
    simulator, prompts = Simulator(sprites), ["a photo of a cat", "a photo of a red kite", "a photo of a bus"]
    images = draw_answers(simulator, Beam().search(simulator, prompts, 32))
    assert [[name for name, _ in image] for image in seen(sprites, images)] == [["cat"], ["kite"], ["bus"]]


def test_a_world_keeps_its_own_verifier_inside_an_ensemble(tmp_path):
    weights = load_file(SHIPPED / "verifier.safetensors")
    save_file(weights | {"words.bias": torch.zeros_like(weights["words.bias"])}, tmp_path / "verifier.safetensors")
    world = SpritesWorld(WorldConfig(options={"weights": tmp_path}, verifier="sprites"))
    (member, _), _ = world.verifier("sprites + likelihood").members
    assert not any(own.words.bias.any() for own in (member, world.verifier(), world.verifier({"name": "sprites"})))
    assert load_verifier("sprites").words.bias.all()


@pytest.mark.parametrize(("name", "length", "share"), [("sprites", 16, 0.95), ("sprites", 4, 0.85)])
def test_unseen_scenes_survive_the_round_trip(tiles, name, length, share):
    world, generator = load_world(name, "cpu"), torch.Generator().manual_seed(1)
    tokenizer, rows = world.detokenizer, torch.arange(100)
    images = sample_scenes(100, generator).render(tiles) / 2 + 0.5
    noise = torch.randn(100, *tokenizer.noise_shape, generator=generator)
    decoded = tokenizer.decode(tokenizer.encode(images), rows * 0 + length, noise, rows, world.config.quality)
    fields = 2 if length == 16 else 1  # Colours come after the first four tokens.
    before, after = ([[each[:fields] for each in image] for image in seen(world, x)] for x in (images, decoded))
    assert sum(a == b for a, b in zip(before, after, strict=True)) >= 100 * share


def test_search_beats_sampling_by_the_judge(sprites):
    simulator, tasks = Simulator(sprites), prompt_set("sprites-hard")[:12]

    def correct(agent, budget):
        images = draw_answers(simulator, agent.search(simulator, tasks, budget))
        return sum(verdict.correct for verdict in sprites.judge.judge(images, tasks))

    assert correct(Direct(), 1) + 2 < min(correct(Beam(), 64), correct(Halving(), 32), correct(Learned(), 16))


def test_a_word_that_cannot_be_drawn_is_named():
    with pytest.raises(SotoError, match=r"'dragon'.*flexar"):
        Simulator("sprites", device="cpu").prepare(["a red dragon"])


def test_a_record_that_the_judge_cannot_mark_is_refused(sprites):
    with pytest.raises(SotoError, match="no 'kitten'"):
        sprites.judge.check(Task("a cat", Record("single_object", (Clause("kitten"),))))
