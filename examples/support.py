"""A support agent for several shops, behind FastAPI, with a page that streams and approves.

Usage: uvicorn support:app --timeout-graceful-shutdown 2. See models.py for choosing a model.

Open /login/ann and ask for a refund. In another browser, open /login/sam, who works at her shop,
and grant, lower or refuse it. Kill the server at any point: both pages pick up where they were.
The login takes a name on trust, so put your own in its place.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from datetime import date
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, Cookie, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse, StreamingResponse
from models import model_or
from pydantic import BaseModel

from harness import Approval, BadValue, Context, Extension, KeyConflict, NoEffect, aio
from harness.agent import (
    Agent,
    Answered,
    Asked,
    Budget,
    Conversation,
    Delta,
    Ended,
    ModelMessage,
    Retracted,
    ToolResult,
    UserMessage,
    change_state,
    conversation,
    read_state,
)
from harness.testing import ScriptedModel


class User(BaseModel):
    name: str
    shop: str
    staff: bool = False


USERS = {
    user.name: user
    for user in (
        User(name="ann", shop="Tea House"),
        User(name="sam", shop="Tea House", staff=True),
        User(name="bob", shop="Bike Shed"),
        User(name="kim", shop="Bike Shed", staff=True),
    )
}
ORDERS = {("Tea House", "ann"): {"order-1": 900}, ("Bike Shed", "bob"): {"order-2": 4500}}
REFUNDING_SHOPS = {"Tea House"}
desk = Extension("desk")


class Refunds(BaseModel):
    """A conversation's state: the cents that have been paid back, by order."""

    cents: dict[str, int] = {}


# Whose orders a tool sees comes from `ctx.metadata`, which no model can write.
@desk.tool(replay="safe", read_only=True)
async def orders(ctx: Context) -> dict[str, int]:
    """List the customer's orders, with their prices in cents."""
    return ORDERS.get((ctx.metadata["shop"], ctx.metadata["name"]), {})


@desk.tool(approval=True)
async def refund(ctx: Context, order: str, cents: int) -> str:
    """Pay back some or all of an order's price, once a member of staff agrees."""
    async with change_state(ctx, Refunds) as refunds:
        paid = refunds.cents.get(order, 0)
        if not 0 < cents <= (left := (await orders.fn(ctx)).get(order, 0) - paid):
            raise NoEffect(f"{order} has {left} cents left to refund")
        with Path("bank.txt").open("a") as bank:
            print(ctx.metadata["name"], order, cents, file=bank)
        refunds.cents[order] = paid + cents
    return f"{cents} cents are on their way."


def instructions(ctx: Context) -> str:
    # What is the same for everybody comes first, where a provider can cache it.
    return (
        f"You are a shop's support agent. Be brief.\nThe shop is {ctx.metadata['shop']}, and the "
        f"customer {ctx.metadata['name']}. Today is {date.today()}. "
        f"Cents refunded so far: {read_state(ctx, Refunds).cents}."
    )


def tools(ctx: Context) -> list[Any]:
    return [orders, refund] if ctx.metadata["shop"] in REFUNDING_SHOPS else [orders]


def script(request: Any) -> list[object]:
    """Stands in for a model, a word at a time."""
    last, calls = request.messages[-1], []
    if not isinstance(last, ToolResult):
        text, calls = "I am sorry to hear that. Let me look.", [orders()]
    elif last.name == "orders":
        text = "I will ask for a refund."
        calls = [refund(order, cents) for order, cents in json.loads(last.text).items()]
    else:
        text = "I could not refund it." if last.error else last.parts[-1].text
    words = ((f"{word} ", lambda: asyncio.sleep(0.06)) for word in text.split())
    return [*(piece for word in words for piece in word), *calls]


support = desk.add(
    Agent(
        "support",
        model=model_or(ScriptedModel(script)),
        instructions=instructions,
        tools=tools,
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
    return JSONResponse({"detail": str(error)}, 409 if isinstance(error, KeyConflict) else 422)


async def signed_in(user: Annotated[str, Cookie()] = "") -> User:
    if user not in USERS:
        raise HTTPException(401, f"open /login/NAME, as one of {', '.join(USERS)}")
    return USERS[user]


Me = Annotated[User, Depends(signed_in)]


def customers_of(me: User) -> list[str]:
    """Whose conversations a user can read: their own or, for staff, their shop's."""
    ours = [user.name for user in USERS.values() if user.shop == me.shop and not user.staff]
    return ours if me.staff else [me.name]


async def chat_with(request: Request, me: Me, customer: str) -> Conversation[str]:
    if customer not in customers_of(me):
        raise HTTPException(404)
    return await conversation(request.state.h, f"{me.shop}/{customer}", support)


Chat = Annotated[Conversation[str], Depends(chat_with)]


@app.get("/login/{name}")
async def login(name: str) -> RedirectResponse:
    response = RedirectResponse("/")
    response.set_cookie("user", (await signed_in(name)).name, httponly=True, samesite="strict")
    return response


@app.get("/")
async def page(me: Me) -> FileResponse:
    return FileResponse(Path(__file__).with_name("support.html"))


@app.get("/me")
async def about(me: Me) -> dict[str, Any]:
    return {**me.model_dump(), "customers": customers_of(me)}


@app.put("/chats/{customer}/messages/{id}", status_code=202)
async def submit(me: Me, chat: Chat, id: str, text: Annotated[str, Body(embed=True)]) -> None:
    """The page picks the id, so it can send a message again until it hears back."""
    if me.staff:
        raise HTTPException(403, "only the customer writes here")
    await chat.submit(text, id=id, metadata=me.model_dump())


@app.post("/chats/{customer}/approvals")
async def approve(
    request: Request,
    me: Me,
    chat: Chat,
    question: Annotated[str, Body()],
    granted: Annotated[bool, Body()],
    cents: Annotated[int, Body()],
    reason: Annotated[str, Body()] = "",
) -> str:
    if not me.staff:
        raise HTTPException(403, "only staff approve refunds")
    if question not in [each.id for each in chat.questions()]:
        raise HTTPException(404, "this conversation has no such open question")
    approval = Approval(granted, reason=reason, arguments={"cents": cents} if granted else None)
    return await request.state.h.answer(question, approval)


def shown(entry: object) -> dict[str, Any] | None:
    """What a browser gets of an entry. It has no business with the rest, such as results."""
    match entry:
        case UserMessage(note=False):
            return {"kind": "user", "text": entry.text}
        case Delta(reasoning=False):
            return {"kind": "delta", "text": entry.text}
        case ModelMessage(stop="cut_off") | Retracted():
            return {"kind": "reply", "text": ""}
        case ModelMessage():
            return {"kind": "reply", "text": entry.text}
        case Asked():
            return {"kind": "asked", "question": entry.question, **(entry.arguments or {})}
        case Answered():
            return {"kind": "answered", "question": entry.question, "status": entry.status}
        case Ended(status="unanswered"):
            return {"kind": "problem", "text": f"No answer came ({entry.reason})."}
    return None


@app.get("/chats/{customer}/events")
async def events(chat: Chat, last_event_id: Annotated[int, Header()] = 0) -> StreamingResponse:
    """Server-sent events. A browser that reconnects says how far it had got."""

    async def stream() -> AsyncIterator[str]:
        yield "retry: 500\n\n"
        async with aclosing(chat.watch(last_event_id)) as items:
            async for item in items:
                if data := shown(item.entry):
                    yield f"id: {item.cursor}\ndata: {json.dumps(data)}\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream")
