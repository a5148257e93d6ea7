"""An ordinary LangGraph agent that answers questions about parcels. It works with any chat model."""

import random

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

SYSTEM = "Track the parcel, then answer in one word."
FIELDS = {
    "city": ["Paris", "London", "Rome", "Berlin", "Madrid", "Vienna", "Dublin", "Athens"],
    "due": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"],
    "driver": ["Anna", "David", "Maria", "Peter", "Sarah", "Tom", "Emma", "James"],
}


def look_up(parcel: int) -> dict[str, str]:
    """In place of a database: every number has a made-up record, the same each time."""
    choose = random.Random(parcel)
    return {name: choose.choice(values) for name, values in FIELDS.items()}


def track(parcel: int) -> str:
    """Look up a parcel."""
    return ", ".join(f"{name} {value}" for name, value in look_up(parcel).items())


TOOLS = [track]


async def answer(model: BaseChatModel, question: str) -> str:
    with_tools = model.bind_tools(TOOLS)

    async def think(state: MessagesState) -> MessagesState:
        return {"messages": [await with_tools.ainvoke([SystemMessage(SYSTEM), *state["messages"]])]}

    graph = StateGraph(MessagesState)
    graph.add_node("think", think)
    graph.add_node("tools", ToolNode(TOOLS))
    graph.add_edge(START, "think")
    graph.add_conditional_edges("think", tools_condition)
    graph.add_edge("tools", "think")
    state = await graph.compile().ainvoke({"messages": [("user", question)]})
    return state["messages"][-1].text
