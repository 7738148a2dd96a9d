"""The verifier's feedback in `info`, and the planning calls that the envs offer."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList
from toy_world import ToyVerifier, toy_world

from soto_env import make_sb3_env
from soto_env.protocols import Feedback
from soto_env.search.frontier import EXPAND, PREVIEW, SCORE

TOKENS, SEARCH = "SoTo/Tokens-v0", "SoTo/Search-v0"


class Explaining(ToyVerifier):
    """Its feedback repeats its score. It has one part or two, so that rows differ in length."""

    def explain(self, images, tasks):
        scores = self.score(images, tasks)
        rows = zip(scores.tolist(), tasks, strict=True)
        return scores, [(Feedback(task.prompt, score),) * (1 + len(task.prompt) % 2) for score, task in rows]


def keywords(**others):
    return {"world": toy_world(), "verifier": Explaining(), "feedback": True} | others


@pytest.mark.parametrize("extra", [{}, {"reward": "final"}, {"observe": ["candidate_scores"]}, {"stop_action": True}])
def test_feedback_explains_the_score_in_info(extra):
    env = gym.make(TOKENS, **keywords(num_candidates=2, **extra))
    (seen, info), ended = env.reset(seed=0), False
    assert info["feedback"] == ()
    for action in (0, 1, env.action_space.n - 1, 0):
        if not ended:
            seen, _, ended, _, info = env.step(action)
        assert seen in env.observation_space
        expected = {Feedback(env.unwrapped.tasks[info["prompt_id"]].prompt, info["score"])}
        assert set(info["feedback"]) == (expected if ended or "reward" not in extra else set())


def test_a_search_step_gives_feedback_on_the_node_that_it_scored():
    env = gym.make(SEARCH, **keywords(frontier_size=4))
    env.reset(seed=0)
    for action, key in ((4 * PREVIEW + 1, "node_previews"), (4 * SCORE + 1, "node_scores")):
        assert env.step(4 * EXPAND)[4]["feedback"] == ()
        seen, *_, info = env.step(action)
        assert info["feedback"][0].score == seen[key][1]


@pytest.mark.parametrize("env_id", [TOKENS, SEARCH])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_native_rows_give_the_feedback_of_single_envs(env_id, mode):
    shared = keywords(**{"budget": 2, "frontier_size": 3} if env_id == SEARCH else {})
    native = DictInfoToList(gym.make_vec(env_id, 4, autoreset_mode=mode, **shared))
    stock = DictInfoToList(gym.make_vec(env_id, 4, "sync", vector_kwargs={"autoreset_mode": mode}, **shared))
    assert native.reset(seed=0)[1] == stock.reset(seed=0)[1]
    native.action_space.seed(0)
    told = 0
    for _ in range(10):
        actions = native.action_space.sample()
        for ours, theirs in zip(native.step(actions)[4], stock.step(actions)[4], strict=True):
            assert ours.pop("final_obs", {}).keys() == theirs.pop("final_obs", {}).keys()
            assert ours == theirs
            told += bool(ours.get("final_info", ours)["feedback"])
    assert told > 3


def test_sb3_gets_the_feedback_on_an_episodes_last_image():
    env = make_sb3_env(2, **keywords(schedule=[8]))
    env.reset()
    *_, infos = env.step(np.zeros(2, int))
    assert [info["feedback"][0].score for info in infos] == [info["score"] for info in infos]


def test_feedback_is_free_and_not_computed_unless_asked_for(monkeypatch):
    asked, plain = (gym.make(TOKENS, **keywords(feedback=feedback)) for feedback in (True, False))
    asked.reset(seed=0)
    reward = asked.step(0)[1]
    monkeypatch.setattr(Explaining, "explain", lambda *_: pytest.fail("Nobody asked for feedback."))
    plain.reset(seed=0)
    _, plain_reward, *_, info = plain.step(0)
    assert "feedback" not in info and plain_reward == reward
    assert plain.unwrapped.ledger.flops == asked.unwrapped.ledger.flops


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
def test_the_planning_calls_leave_the_episode_alone(make):
    env = make(TOKENS, **keywords(num_candidates=3)).unwrapped
    env.reset(seed=0)
    roots = env.state
    children = env.expand(roots)
    best = env.keep_best(children)
    assert len(children) == 3 and env.score(best) == env.score(children).max()
    finished = env.complete(env.rekey(best[[0, 0]], [1, 2]))
    assert finished.done.all() and not finished.tokens[0].equal(finished.tokens[1])
    rebuilt = env.from_tokens(roots[[0, 0]], finished.tokens)
    assert env.evaluate(rebuilt, feedback=True).feedback == env.evaluate(finished, feedback=True).feedback
    before = env.ledger.flops
    env.score(children[0])
    assert env.ledger.flops - before == env.price(0).score
    assert env.state is roots
