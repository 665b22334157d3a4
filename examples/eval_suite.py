"""Does a model call the right tool, and does it cope with a steer and with a restart?

    MODEL=qwen3 MODEL_URL=http://127.0.0.1:8080 harness eval evals.db examples/eval_suite.py

The server must speak OpenAI's and Anthropic's protocols, as llama.cpp's does. Kill the command at
any point and run it again: finished cells are not repeated.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from harness import Context, Extension
from harness.agent import Agent, Budget, Model
from harness_ext.anthropic import Anthropic
from harness_ext.evals import Candidate, Case, Restart, Steer, Suite, Trace
from harness_ext.openai import OpenAI

NAME = os.environ.get("MODEL", "local")
URL = os.environ.get("MODEL_URL", "http://127.0.0.1:8080")
travel = Extension("travel")


@travel.tool(replay="safe", read_only=True)
async def get_weather(city: str) -> str:
    """Get the weather for a city."""
    return f"It is sunny in {city}."


@travel.tool
async def book_hotel(ctx: Context, city: str) -> str:
    """Book a hotel in a city."""
    ctx.deps.append(city)
    return f"Booked a hotel in {city}."


@asynccontextmanager
async def no_bookings(case: Case) -> AsyncIterator[list[str]]:
    """Each attempt gets a world of its own."""
    yield []


def booked_once(trace: Trace) -> None:
    assert trace.deps == ["Rome"], f"the bookings are {trace.deps}"


def candidate(name: str, model: Model) -> Candidate:
    agent = travel.add(Agent(name, model=model, tools=[get_weather, book_hotel], turns_max=4))
    return Candidate(name, agent, budget=Budget(tokens=4000), setup=no_bookings)


greedy = {"temperature": 0}
suite = Suite(
    extensions=[travel],
    candidates=[
        candidate(
            "chat", OpenAI(NAME, base_url=f"{URL}/v1", options=greedy, output_tokens_max=100)
        ),
        candidate("messages", Anthropic(NAME, base_url=URL, options=greedy, output_tokens_max=100)),
    ],
    cases=[
        Case("told", "Call get_weather for the city Paris.", calls=[get_weather("Paris")]),
        Case("asked", "Do I need an umbrella in Oslo?", calls=[get_weather("Oslo")], text="sunny"),
        Case(
            "steered",
            "Call get_weather for the city Paris.",
            Steer("Call get_weather for the city Lima.", during=get_weather),
            calls=[get_weather("Paris"), get_weather("Lima")],
        ),
        Case(
            "restarted",
            "Call book_hotel for the city Rome.",
            Restart(during=book_hotel),
            calls=[book_hotel("Rome")],
            checks=[booked_once],
        ),
    ],
    concurrency=1,
)
