import gymnasium as gym
import pytest
from tiny_worlds import Brightness

from soto_agents import Beam
from soto_env import Simulator, SotoError
from soto_env.evaluation.runner import Batch, Evaluator
from soto_env.tasks import Task

FREE = "a dragon at sunset"


@pytest.mark.parametrize("prior", ["uniform", "unconditional"])
def test_only_prompts_in_the_grammar_are_judged(prior):
    tasks = [Task(FREE), Task("a red car")]
    evaluator = Evaluator(Beam(), Simulator("sprites", Brightness(), "cpu", prior=prior), 4)
    evaluator.load(tasks)
    assert [done.result.correct for done in evaluator.run(Batch(tasks=dict(enumerate(tasks)), seed=0))] == [None, False]


@pytest.mark.parametrize("name", ["SoTo/Tokens-v0", "SoTo/Search-v0"])
def test_envs_take_free_text_and_tell_prompts_apart(name):
    embeddings = set()
    for prompt in (FREE, "a wizard", "a red car"):
        env = gym.make(name, prior="uniform", verifier=Brightness(), prompts=[prompt], device="cpu")
        observation, _ = env.reset(seed=0)
        assert env.step(0)[0] in env.observation_space
        embeddings.add(tuple(observation["prompt_embedding"]))
    assert len(embeddings) == 3
    assert len(set(map(len, embeddings))) == 1


@pytest.mark.parametrize(
    ("prior", "verifier"), [("conditional", Brightness()), ("uniform", None), ("uniform", ["sprites", Brightness()])]
)
def test_a_prior_or_verifier_that_needs_the_grammar_refuses_it(prior, verifier):
    with pytest.raises(SotoError, match=r"'dragon at sunset'.*--prior uniform --verifier clip"):
        Simulator("sprites", verifier, "cpu", prior=prior).prepare([FREE])


def test_the_world_says_how_it_read_a_prompt():
    world = Simulator("sprites", device="cpu").world
    reading = world.explain_prompt(Task("Two red cars left of an orange!"))
    assert reading == "1 x orange; 2 x car (red); car left of orange"
    assert world.explain_prompt(Task(FREE)).startswith("free text")
