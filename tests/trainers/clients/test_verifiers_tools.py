"""A verifiers agent with a tool server, all in local processes."""

import asyncio
import sys
from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.runtimes import subprocess

from tests.server.calling import calling_model
from tests.server.serving import serving
from tests.tiny import open_engine
from tests.trainers.clients.adder import Adder


class Sum(vf.Task[vf.TaskData]):
    @classmethod
    def toolsets(cls, config):
        return [Adder(vf.ToolsetConfig())]

    @vf.reward
    async def is_right(self, trace):
        return float(trace.last_reply == "3")


def test_an_agent_calls_its_tool_and_is_rewarded(tmp_path, monkeypatch):
    async def in_this_environment(runtime, script, *others, **named):
        """verifiers would download uv, and the packages that are already here."""
        (tmp_path / "program.py").write_text(script)
        return [sys.executable, str(tmp_path / "program.py")]

    async def play(url):
        config = vf.AgentConfig(
            model="tiny", harness={"id": "null"}, runtime={"type": "subprocess"}, max_turns=3,
            client={"type": "eval", "base_url": f"{url}/v1", "api_key_var": "ROLLOUT_API_KEY"},
        )  # fmt: skip
        async with vf.make_agent(config) as agent:
            return await agent.run(Sum(vf.TaskData(prompt="Add one to 2.")))

    monkeypatch.setattr(subprocess.SubprocessRuntime, "prepare_uv_script", in_this_environment)
    monkeypatch.setattr(subprocess, "CACHE_DIR", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    model, tokenizer = calling_model()
    with open_engine(model, tokenizer=tokenizer) as engine, serving(engine) as http:
        trace = asyncio.run(play(http.base_url))
    assert trace.errors == []
    assert [each.content for each in trace.tool_messages] == ["It is 3."]
    assert trace.reward == 1
