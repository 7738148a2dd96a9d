import pytest
import torch

from soto_agents import Beam, Direct, Halving, Learned
from soto_env import Simulator, SotoError, load_world
from soto_env.evaluation.runner import draw_answers
from soto_env.tasks import Clause, Record, Task
from soto_env.worlds.sprites.loader import SHIPPED
from soto_env.worlds.sprites.prompt_sets import prompt_set
from soto_env.worlds.sprites.training.art import NOTO_EMOJI, load_glyphs
from soto_env.worlds.sprites.training.scenes import EMPTY, NATURAL, Scenes, make_tiles, sample_scenes
from soto_env.worlds.sprites.vocabulary import CLASSES, COLORS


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
