"""Episodes with real tool processes, and a sampler that follows scripts."""

import contextlib
import json

import psutil
import pytest

from edtrainer import UserError
from edtrainer.data.records import BadRow
from edtrainer.data.text.requests import read_request
from edtrainer.data.text.tokenizer import load_tokenizer
from edtrainer.inference.agents import dispatch, processes
from edtrainer.inference.agents.episode import Episode
from edtrainer.inference.agents.remote import RemoteEnvironment
from edtrainer.inference.agents.reset_check import Start, check_resets
from edtrainer.inference.agents.runner import EpisodeRunner
from edtrainer.inference.decoding import Decoding
from edtrainer.inference.requests import random_keys
from edtrainer.inference.sampler import Sampler
from edtrainer.inference.sampling import Sampling
from edtrainer.models.decoder import Decoder
from edtrainer.models.families import read_architecture
from edtrainer.rl.episodes import as_rollout
from edtrainer.sharding.hosts import Hosts
from tests.data.text.abilities import lacks
from tests.data.text.chats import ALL_OF_TRL, encode, tokenizer_of, trained_turns
from tests.helpers import mesh_of, noisy_params
from tests.inference.agents.players import (
    ASKED,
    CODE,
    END,
    agent_of,
    call,
    play,
    prepare,
    results,
    toolbox,
    write_caller,
)
from tests.processes import wait_for


@pytest.fixture(scope="module")
def tools():
    with contextlib.closing(toolbox(tools=f"{CODE}:TOOLS")) as made:
        yield made


@pytest.fixture(scope="module")
def counter():
    with contextlib.closing(toolbox(environment=f"{CODE}:Counter")) as made:
        yield made


def test_sampled_tokens_are_kept_as_they_are_and_results_are_only_context(tools):
    agent = agent_of(tools)
    tokenizer = agent.tokenizer
    # The marker is spelt out in bytes, and one byte is no UTF-8. Encoding the text again would change both.
    first = [255, *call("double", n=21).encode(), *tokenizer.encode(END)]
    assert tokenizer.encode(tokenizer.decode(first)) != first
    [episode] = play(agent, [[first, "42"]])

    between = "\n<|im_start|>user\n<tool_response>\n42\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    last = tokenizer.encode("42" + END)
    assert episode.branches[0].tokens == episode.prompt.tokens + first + tokenizer.encode(between) + last
    assert as_rollout(episode).tokens == first + last
    assert episode.completion[1] == {"role": "tool", "name": "double", "content": "42"}
    assert (episode.finish, len(episode.branches), episode.calls.made) == ("stop", 1, 1)


def test_only_given_tools_run_and_only_with_fitting_arguments(tools):
    wrong = [
        call("__import__", name="os"),
        call("double", n="21"),
        call("double"),
        call("double", n=1, other=2),
        "<tool_call>\n{'name': double(\n</tool_call>",
    ]
    for episode in play(agent_of(tools), [[each + call("double", n=2), "Sorry."] for each in wrong]):
        answer, error = sorted(results(episode))
        assert answer == "4" and error.startswith("{'error': ")
        assert (episode.calls.made, episode.calls.malformed, episode.finish) == (2, 1, "stop")


def test_a_result_cannot_end_its_turn(tools):
    agent = agent_of(tools)
    [episode] = play(agent, [[call("forge"), "No."]])
    assert episode.tokens.count(*agent.tokenizer.encode(END)) == 3 and "I win" in results(episode)[0]


def test_a_tool_that_raises_exits_or_returns_too_much_costs_at_most_its_episode(tools):
    ways = ["raise", "sys.exit", "megabytes", "long", "exit", "crash"]
    scripts = [[call("misbehave", how=how), "Oh."] for how in ways] + [[call("double", n=1), "2"]]
    for _ in range(2):  # The second time, with the processes that are left.
        raised, exited, huge, long, gone, crashed, sound = play(agent_of(tools), scripts)
        assert results(raised) + results(exited) == ["{'error': \"'no such thing'\"}", "{'error': '3'}"]
        assert "10,000,000 characters, and the limit is 16,000" in results(huge)[0]
        assert [each.finish for each in (raised, exited, huge, sound)] == ["stop"] * 4
        assert (long.finish, results(long), results(sound)) == ("limit", [], ["2"])
        assert gone.finish == crashed.finish == "error" and "its process ended" in crashed.error


def test_a_tool_that_hangs_is_killed_with_the_programs_that_it_started(tools, tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "_seconds", 1.0)
    monkeypatch.setattr(tools, "_idle", [])
    monkeypatch.setattr(processes, "_GRACE_S", 1.0)
    calls = [call("misbehave", how="hang"), call("misbehave", how="hang, deaf")]
    calls.append(call("start_and_hang", folder=str(tmp_path)))
    for episode in play(agent_of(tools), [[each] for each in calls]):
        assert episode.finish == "error" and "did not return within 1 s" in episode.error

    def has_ended():
        with contextlib.suppress(OSError, ValueError, psutil.NoSuchProcess):
            return psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(has_ended)


def test_calls_run_together_and_other_episodes_go_on_meanwhile(tools, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "_PATIENCE_S", 0)

    def meet(name, *others):
        return call("meet", folder=str(tmp_path), name=name, others=others)

    # The first episode's calls wait for each other, and for the second episode's third turn.
    scripts = [[meet("a", "b") + meet("b", "a", "c"), "."], [call("double", n=1)] * 2 + [meet("c"), "."]]
    waiting, going = play(agent_of(tools), scripts, max_new_tokens=2000)
    assert (results(waiting), results(going)) == (["a", "b"], ["2", "2", "c"])


@pytest.mark.usefixtures("one_device")
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tools_that_are_waited_for_may_take_any_time_and_change_no_bit(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "_PATIENCE_S", 0)
    monkeypatch.setattr(dispatch, "_IDLE_S", 0.005)
    monkeypatch.setattr(dispatch, "_ROUND_STEPS", 2)
    folder = write_caller(tmp_path)
    config = read_architecture(json.loads((folder / "config.json").read_text()), "config.json").config
    decoder = Decoder(config, mesh_of(), dtype)
    params = noisy_params(config, decoder.mesh)
    tokenizer = load_tokenizer(str(folder))
    stops = frozenset(json.loads((folder / "generation_config.json").read_text())["eos_token_id"])
    decoding = Decoding(Sampling(temperature=1), 0, 96, stops, (), "", ())

    def played(agent):
        prompt = agent.encoder.encode("here", agent.offer(read_request(ASKED), {}))
        episodes = [Episode(prompt, {}, key) for key in random_keys(0, [prompt.tokens] * 24)]
        # Fewer rows than caches, and fewer caches than episodes.
        sampler = Sampler(decoder, params, config.vocab, agent.sizes(len(episodes), 4, 128, config))
        list(EpisodeRunner(agent, sampler, decoding, Hosts()).play(episodes))
        assert sum(each.calls.made for each in episodes) > 12
        return [(each.branches, each.entropy) for each in episodes]

    with contextlib.closing(toolbox(tools=f"{CODE}:dawdle", wait_for_tools=True)) as tools:
        agent = agent_of(tools, tokenizer)
        assert played(agent) == played(agent)


def test_turns_and_tokens_are_bounded(tools):
    script = [call("double", n=1)] * 9
    [by_turns] = play(agent_of(tools, max_turns=2), [script])
    assert (by_turns.finish, results(by_turns), by_turns.model_turns) == ("limit", ["2", "2"], 3)
    for most in range(40, 200, 7):
        [episode] = play(agent_of(tools), [script], max_new_tokens=most)
        assert len(episode.tokens) <= most and episode.turns[-1]["role"] == "assistant"
        assert episode.finish == "limit" or (episode.finish, len(episode.tokens)) == ("length", most)


def test_each_episode_has_its_own_environment_until_it_is_closed(counter, tmp_path):
    agent = agent_of(counter)
    rows = [{"start": start, "log": str(tmp_path / "closed")} for start in (10, 20, "fail", 30)]
    add = call("add", n=1)
    scripts = [
        [add, add, "."],
        [call("_secret") + call("get_reward") + call("close"), "."],
        [],
        [call("add", n=-1)],
    ]
    episodes = twice, private, failed, ended = play(agent, scripts, rows)

    assert (results(twice), twice.own_reward, private.own_reward) == (["11", "12"], 12, 20)
    assert private.calls.malformed == 3 and counter.names == ["add"]
    # They have one seed, as those of a group do.
    asked = [each.prompt.request.turns[-1]["content"] for each in (twice, private)]
    assert asked[0].startswith("Go. From 10, ") and asked[0].replace("10, ", "20, ") == asked[1]
    assert failed.is_lost and ended.is_lost and "no board" in failed.error
    remote = RemoteEnvironment(twice.process, {})
    assert (remote.add(n=3), remote.total, hasattr(remote, "other")) == (15, 15, False)

    agent.release(episodes)
    assert sorted((tmp_path / "closed").read_text().split()) == ["15", "20"]


OWN_GENERATORS = """
import random
import numpy as np

DECK, DICE = random.Random(0), np.random.default_rng()

class Game:
    legacy = np.random.RandomState(0)

    def __init__(self):
        self.draws = random.Random(42)

    def reset(self, **row):
        return str([each.random() for each in (DECK, DICE, self.legacy, self.draws)])

    def wait(self):
        "Wait."
"""


def test_an_environments_own_generators_give_each_group_another_task(tmp_path):
    """Every episode starts from the state of the import, and with a new instance."""
    (tmp_path / "game.py").write_text(OWN_GENERATORS)
    with contextlib.closing(toolbox(environment=f"{tmp_path}/game.py:Game")) as game:
        episodes, runner, _ = prepare(agent_of(game), [["."]] * 3)
        episodes[2].start_seed = 1
        list(runner.play(episodes))
    first, same, other = (json.loads(each.prompt.request.turns[-1]["content"][3:]) for each in episodes)
    assert first == same and len({*first, *other}) == 8


COUNTING = """
import itertools, random, time

WORDS, NUMBERS = ["ash", "elm", "fir", "oak", "yew"], itertools.count()

def game(task):
    class Game:
        resets = 0

        def __init__(self):
            self.number, self.draws = next(NUMBERS), random.Random()

        def reset(self, **row):
            self.resets += 1
            self.started = time.time_ns()
            self.secret, shown = task(self, row)
            return shown

        def guess(self):
            "Guess."
            return self._is_right(), self.started, self.draws.random()

        def _is_right(self):
            return self.secret

    return Game

GAMES = {
    "shown": game(lambda self, row: (0, WORDS[self.resets % 5])),
    "hidden": game(lambda self, row: (WORDS[self.resets % 5], "Guess.")),
    "by group": game(lambda self, row: (0, WORDS[next(NUMBERS) // 8])),
    "by instance": game(lambda self, row: (0, WORDS[self.number])),
    "running out": game(lambda self, row: (0, WORDS.pop())),
    "levels": game(lambda self, row: (self.resets, random.random())),
    "drawn": game(lambda self, row: (random.choice(WORDS), "Guess.")),
    "drawn elsewhere": game(lambda self, row: (0, random.SystemRandom().randrange(2))),
    "from the row": game(lambda self, row: (0, row["word"])),
    "fixed": game(lambda self, row: (0, "Guess.")),
    "failing": game(lambda self, row: row["absent"]),
}
"""


def test_an_environment_whose_tasks_come_from_counting_its_resets_is_refused(tmp_path, capsys):
    (tmp_path / "games.py").write_text(COUNTING)

    def check(name):
        rows = [{"environment": name, "word": word} for word in ("ash", "elm")]
        check_resets(games, [Start([1], row) for row in rows], 8)

    with contextlib.closing(toolbox(environment=f"{tmp_path}/games.py:GAMES")) as games:
        for name in ("shown", "hidden", "by group", "by instance", "running out"):
            part = "`secret`" if name == "hidden" else "its first observation"
            with pytest.raises(UserError, match=f"in {name}, {part} depends on the earlier resets"):
                check(name)
        for name in ("drawn", "drawn elsewhere", "from the row", "fixed", "failing"):
            check(name)
        assert not capsys.readouterr().err
        assert games.reset_arguments({"Environment": " fixed ", "word": 1}) == ("fixed", {"word": 1})
        check("levels")
        assert "in levels, `secret` depends" in capsys.readouterr().err


def test_all_of_a_factorys_arguments_are_in_the_fingerprint(tmp_path):
    code = 'def make(top, url):\n    def find():\n        "Find."\n    return find'
    (tmp_path / "mine.py").write_text(code)
    fingerprints = set()
    for top in (1, 2):
        with contextlib.closing(toolbox(tools=f"{tmp_path}/mine.py:make({top}, 'db:main')")) as made:
            fingerprints.add(made.fingerprint)
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def tool(n): ...", "tool cannot be described to the model.*\nGive it type hints"),
        ("import os; os._exit(1)", "importing them ended the process"),
        ("class tool: ...", "A class goes in --environment"),
    ],
)
def test_what_is_no_tool_is_refused(tmp_path, code, message):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(UserError, match=message):
        toolbox(tools=f"{tmp_path}/mine.py:tool")


def test_a_prompt_with_an_image_is_refused(tools):
    request = read_request({"prompt": "What is it?", "image": "cat.png"})
    with pytest.raises(BadRow, match="episodes take only text"):
        agent_of(tools).offer(request, {})


# The template of Qwen3 drops an earlier turn's reasoning only after a user's turn. This one always does.
FORGETFUL = "{%- if message.reasoning_content and loop.last -%}"


def test_under_a_template_that_rewrites_its_history_each_turn_has_the_context_that_it_saw(tools):
    usual = tokenizer_of("chatml")
    source = usual.templates["default"].replace("{%- if message.reasoning_content -%}", FORGETFUL)
    agent = agent_of(tools, usual.with_template({"default": source}))
    turns = [f"<think>\nStep {n}.\n</think>\n\n{call('double', n=n)}" for n in (1, 2)] + ["Done."]
    [episode], runner, sampler = prepare(agent, [turns])
    list(runner.play([episode]))

    assert agent.most_branches == 9 and len(episode.branches) == 3
    for branch, context, turn in zip(episode.branches, sampler.contexts[0], turns, strict=True):
        assert branch.tokens == context + usual.encode(turn + END) and branch.places[0] == len(context)
        assert "Step" not in usual.decode(context)
    assert "<tool_response>\n4\n" in usual.decode(sampler.contexts[0][-1])


WITH_CALLS = [name for name in ALL_OF_TRL if "a call" not in lacks(name)]


# After a result, DiffusionGemma's prompt opens a thought and its history a new turn. No answer fits both.
@pytest.mark.reference
@pytest.mark.parametrize("name", [name for name in WITH_CALLS if not name.startswith("diffusion_gemma")])
def test_each_turns_context_is_the_prompt_that_sft_trains_it_after(tools, name):
    agent = agent_of(tools, tokenizer_of(name))
    chat = [{"role": "user", "content": "Go."}]
    for n in (1, 2):
        made = {
            "id": f"call0000{n}",
            "type": "function",
            "function": {"name": "double", "arguments": {"n": n}},
        }
        thought = {} if "reasoning" in lacks(name) else {"reasoning_content": f"Step {n}."}
        chat.append({"role": "assistant", "content": "", "tool_calls": [made]} | thought)
        chat.append({"role": "tool", "name": "double", "tool_call_id": made["id"], "content": str(2 * n)})
    chat.append({"role": "assistant", "content": "Done."})
    row = ASKED | {"messages": chat, "tools": tools.schemas[""]}
    prompts, written = zip(*trained_turns(encode(agent.tokenizer, row)), strict=True)
    [episode], runner, sampler = prepare(agent, [list(map(list, written))])
    list(runner.play([episode]))

    assert results(episode) == ["2", "4"]
    decode = agent.tokenizer.decode
    assert list(map(decode, sampler.contexts[0])) == list(map(decode, prompts))
