"""Servers built with OpenEnv's own classes. Each takes two sessions at a time."""

import threading
import time
from contextlib import contextmanager

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

#: A slow step lasts until its server is stopped.
stopping = threading.Event()


class Say(Action):
    text: str


class Move(Action):
    steps: int


class Seen(Observation):
    text: str = ""


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, secret=0):
        self.secret = secret
        return Seen(text="Guess my number.", metadata={"secret": secret})

    def step(self, action, timeout_s=None):
        guess = int(action.text) if isinstance(action, Say) else action.steps
        if guess < 0:
            stopping.wait(60)
        if guess == self.secret:
            return Seen(text="Right", reward=1.0, done=True)
        return Seen(text="Higher" if guess < self.secret else "Lower", reward=-0.25)

    @property
    def state(self):
        return State()


class Adding(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server = FastMCP("adding")

        @server.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **_):
        return Observation()

    def _step_impl(self, action, timeout_s=None, **_):
        raise ValueError("only tools")

    @property
    def state(self):
        return State()


KINDS = {
    "text": (Guessing, Say, Seen),
    "structured": (Guessing, Move, Seen),
    "mcp": (Adding, CallToolAction, CallToolObservation),
}


@contextmanager
def serving(kind):
    stopping.clear()
    app = create_app(*KINDS[kind], max_concurrent_envs=2)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_level="critical"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    while not server.started:
        assert thread.is_alive()
        time.sleep(0.01)
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        stopping.set()
        server.should_exit = True
        thread.join()
