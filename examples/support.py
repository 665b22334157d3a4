"""A support agent behind FastAPI, with a budget, and a refund that needs an approval and a webhook.

Usage: uvicorn support:app. See models.py for choosing a model. It checks nobody's identity, so put
your own authentication in front of it.

    PUT  /chats/{chat}/messages/{id}   {"text": ...}  Sending it again does no harm.
    GET  /chats/{chat}/events          Server-sent events. It resumes from Last-Event-ID.
    GET  /approvals                    POST /approvals with {"id": ..., "approved": true}
    POST /webhooks/bank                {"reference": ..., "settled": true}
"""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from models import model_or

from harness import BadValue, Context, Extension, KeyConflict, Signal, aio
from harness.agent import Agent, Budget, Delta, Ended, ModelMessage, ToolResult, conversation
from harness.testing import ScriptedModel

desk = Extension("desk")


class Settled(Signal):
    ok: bool


@desk.tool(callers="code")
def pay_out(reference: str, cents: int) -> None:
    with Path("bank.txt").open("a") as bank:  # The bank, which later calls the webhook.
        print(reference, cents, file=bank)


@desk.tool(replay="safe", approval=True)
async def refund(ctx: Context, order: str, cents: int) -> str:
    """Refund an order, and wait until the bank has settled it."""
    await ctx.call(pay_out(ctx.id, cents))
    return "settled" if (await ctx.receive(Settled, timeout=86400)).ok else "refused by the bank"


def script(request: Any) -> object:
    if isinstance(last := request.messages[-1], ToolResult):
        return ["Thank you for waiting. ", f"Your refund: {last.text}."]
    return ["I am sorry. ", "I'll ask for a refund.", refund("order-1", 250)]


support = desk.add(
    Agent(
        "support",
        model=model_or(ScriptedModel(script)),
        instructions="You help the customers of a tea shop.",
        tools=[refund],
        budget=Budget(tokens=200_000),
    )
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with aio.open_harness("support.db", desk) as h:
        yield {"h": h}
        await h.drain(10)


app = FastAPI(lifespan=lifespan)


@app.exception_handler(BadValue)
@app.exception_handler(KeyConflict)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"error": str(error)}, 409 if isinstance(error, KeyConflict) else 422)


@app.put("/chats/{chat}/messages/{id}", status_code=202)
async def submit(
    request: Request, chat: str, id: str, text: Annotated[str, Body(embed=True)]
) -> str:
    return (await (await conversation(request.state.h, chat, support)).submit(text, id=id)).id


@app.get("/chats/{chat}/events")
async def events(
    request: Request, chat: str, last_event_id: Annotated[int, Header()] = 0
) -> StreamingResponse:
    items = (await conversation(request.state.h, chat, support)).watch(last_event_id)

    async def stream() -> AsyncIterator[bytes]:
        async with aclosing(items):
            async for item in items:
                if isinstance(item.entry, Delta | ModelMessage | Ended):
                    yield b"id: %d\ndata: %b\n\n" % (item.cursor, msgspec.json.encode(item.entry))

    return StreamingResponse(stream(), media_type="text/event-stream")


@app.get("/approvals")
async def approvals(request: Request) -> dict[str, str]:
    return {question.id: question.prompt for question in request.state.h.questions()}


@app.post("/approvals")
async def approve(
    request: Request,
    id: Annotated[str, Body(embed=True)],
    approved: Annotated[bool, Body(embed=True)],
) -> str:
    return await request.state.h.answer(id, approved)


@app.post("/webhooks/bank")
async def bank(
    request: Request,
    reference: Annotated[str, Body(embed=True)],
    settled: Annotated[bool, Body(embed=True)],
) -> str:
    return await request.state.h.send(reference, Settled(settled), key="settled")
