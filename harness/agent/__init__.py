"""Durable agents: conversations with a model, on the kernel's tasks and streams."""

from harness.agent.agent import Agent
from harness.agent.background import Background
from harness.agent.budget import Budget
from harness.agent.calls import result_of
from harness.agent.conversations import Answer, Conversation, Submission, conversation
from harness.agent.entries import Began, Delta, Ended, Item, Setback, Spend, Summary
from harness.agent.exchange import Exchange, Send, around_request
from harness.agent.model import (
    Content,
    ContextOverflow,
    Document,
    Emit,
    Image,
    InputRejected,
    Message,
    Model,
    ModelError,
    ModelMessage,
    Part,
    Price,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
)
from harness.agent.prices import cost_of
from harness.agent.submitting import describe_submission
from harness.agent.toolbox import Toolbox, agent_of, name_of
from harness.agent.transcript import (
    Spent,
    Transcript,
    conversation_of,
    list_conversations,
    read_conversation,
)

__all__ = [
    "Agent",
    "Answer",
    "Background",
    "Began",
    "Budget",
    "Content",
    "ContextOverflow",
    "Conversation",
    "Delta",
    "Document",
    "Emit",
    "Ended",
    "Exchange",
    "Image",
    "InputRejected",
    "Item",
    "Message",
    "Model",
    "ModelError",
    "ModelMessage",
    "Part",
    "Price",
    "Reasoning",
    "Request",
    "Send",
    "Setback",
    "Spend",
    "Spent",
    "Submission",
    "Summary",
    "Text",
    "ToolCall",
    "ToolResult",
    "ToolSpec",
    "Toolbox",
    "Transcript",
    "Usage",
    "UserMessage",
    "agent_of",
    "around_request",
    "conversation",
    "conversation_of",
    "cost_of",
    "describe_submission",
    "list_conversations",
    "name_of",
    "read_conversation",
    "result_of",
]
