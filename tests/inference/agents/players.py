"""Stand-ins for a model that calls tools: a scripted sampler, and a vocabulary of whole calls."""

import datetime
import json
from pathlib import Path

import numpy as np

from edtrainer.config.rl import ToolOptions
from edtrainer.data.text.requests import read_request
from edtrainer.data.text.tokenizer import load_tokenizer
from edtrainer.inference.agents.agent import Agent
from edtrainer.inference.agents.episode import Episode
from edtrainer.inference.agents.runner import EpisodeRunner
from edtrainer.inference.agents.toolbox import Toolbox
from edtrainer.inference.decoding import Decoding
from edtrainer.inference.requests import Token
from edtrainer.inference.sampling import Sampling
from edtrainer.io.folders import write_files
from edtrainer.sharding.hosts import Hosts
from tests.data.text.chats import tokenizer_of
from tests.helpers import write_config, write_weights

CODE = Path(__file__).with_name("tools.py")
END = "<|im_end|>"
ASKED = {"messages": [{"role": "user", "content": "Go."}], "chat_template_kwargs": {"enable_thinking": True}}


def call(tool, **arguments):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


class ScriptedSampler:
    """A request's key is the number of its script, which lists each turn's tokens."""

    slots, sequences = 6000, 64

    def __init__(self, scripts):
        self.scripts = [list(script) for script in scripts]
        # By script, the context of each turn.
        self.contexts = [[] for _ in scripts]
        self._left = {}

    def __len__(self):
        return len(self._left)

    def submit(self, request):
        self.contexts[request.key[0]].append(list(request.prompt))
        self._left[request] = iter(self.scripts[request.key[0]].pop(0))

    def extend(self, request, tokens, max_new_tokens):
        request.prompt = [*request.prompt, *request.tokens, *tokens]
        request.max_new_tokens, request.tokens, request.finish = max_new_tokens, [], None
        self.submit(request)

    def cancel(self, request):
        self._left.pop(request, None)

    def step(self):
        tokens = [Token(request, next(left), -0.5, 0.0, 0.0) for request, left in self._left.items()]
        for request, token, *_ in tokens:
            request.tokens.append(token)
            if token in request.stop_ids or len(request.tokens) == request.max_new_tokens:
                request.finish = "stop" if token in request.stop_ids else "length"
                del self._left[request]
        return tokens


def toolbox(**options):
    return Toolbox(ToolOptions(**options))


def agent_of(tools, tokenizer=None, max_turns=None):
    return Agent(tools, tokenizer or tokenizer_of("chatml"), datetime.date.today(), max_turns)


def prepare(agent, scripts, rows=None, max_new_tokens=1000):
    """Return the episodes, their runner and its sampler. A turn is a text, or tokens that end in a stop."""
    encode = agent.tokenizer.encode
    scripts = [[encode(turn + END) if isinstance(turn, str) else turn for turn in each] for each in scripts]
    episodes = []
    for number, row in enumerate(rows or [{}] * len(scripts)):
        request = agent.offer(read_request(ASKED), row)
        episodes.append(Episode(agent.encoder.encode("here", request), row, np.array([number, 0], "<u4")))
    stops = frozenset(turn[-1] for script in scripts for turn in script)
    decoding = Decoding(Sampling(), 0, max_new_tokens, stops, (), "", ())
    sampler = ScriptedSampler(scripts)
    return episodes, EpisodeRunner(agent, sampler, decoding, Hosts()), sampler


def play(agent, scripts, rows=None, max_new_tokens=1000):
    episodes, runner, _ = prepare(agent, scripts, rows, max_new_tokens)
    list(runner.play(episodes))
    return episodes


def results(episode):
    return [turn["content"] for turn in episode.turns if turn["role"] == "tool"]


# A short ChatML, which prints only the tools' names.
SHORT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for turn in messages %}{{ turn.role[0] + turn.content }}{% for call in turn.tool_calls or [] %}"
    '{{ \'<tool_call>\\n{"name": "\' + call.function.name + \'", "arguments": \' }}'
    "{{ call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ 'a' if add_generation_prompt }}"
)
# In this one the model goes on right after a result.
BARE_RESULTS = (
    SHORT_TEMPLATE.replace("turn.role[0] +", "(turn.role[0] if 'tool' not in roles else '') +")
    .replace("in messages %}", "in messages %}{% set roles = [turn.role, (loop.previtem or turn).role] %}")
    .replace("{% endfor %}<|im_end|>", "{% endfor %}{{ '<|im_end|>' if turn.role != 'tool' }}")
    .replace("if add_generation_prompt", "if add_generation_prompt and messages[-1].role != 'tool'")
)


def write_caller(folder, calls=None, weights=False, template=SHORT_TEMPLATE, **settings):
    """A third of the ids are whole calls, and a third end a turn. So even random weights play episodes."""
    calls = calls or [call("look", n=n) for n in range(124)]
    tokenizer = load_tokenizer("bytes").with_tokens([END, *calls], special=[END])
    tokenizer = tokenizer.with_template({"default": template})
    settings |= {"vocab_size": 384, "max_position_embeddings": 512}
    write_weights(folder, **settings) if weights else write_config(folder, **settings)
    write_files(folder, tokenizer.saved_files)
    stops = [*tokenizer.added_ids([END]), *range(128, 259)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return folder
