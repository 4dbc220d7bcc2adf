"""A FastAPI service that handles a ticket with an OpenAI model. It can refund twice."""

import json

import httpx
from fastapi import FastAPI
from openai import OpenAI

api = FastAPI()
TOOLS = [{"type": "function", "name": "refund", "parameters": {"type": "object"}}]


def refund(order: str, amount: int) -> str:
    """Refund an order."""
    reply = httpx.post("https://api.shop.test/refunds", json={"order": order, "amount": amount})
    return reply.raise_for_status().json()["id"]


@api.post("/tickets")
def handle_ticket(ticket: dict) -> dict:
    response = OpenAI().responses.create(model="gpt-4.1-mini", input=ticket["text"], tools=TOOLS)
    calls = [item for item in response.output if item.type == "function_call"]
    return {"status": "committed", "effects": [refund(**json.loads(call.arguments)) for call in calls]}
