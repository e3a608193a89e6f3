"""Whether real clients, with only their base URL changed, complete a tool call and its answer.

It needs a running server, and: pip install anthropic langchain langchain-anthropic langchain-openai
openai-agents "pydantic-ai-slim[anthropic,openai]". Some of those report usage, so cut them off the network.
"""

import argparse
import asyncio
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import agents
import anthropic
import langchain.agents
import openai
import pydantic_ai

QUESTION = "What is the weather in Paris? Use the tool, then tell me the temperature."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city."}
cities: list[str] = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return "17 degrees Celsius and cloudy"


def chat_completions(model: str, stream: bool) -> Any:
    client, messages = openai.OpenAI().chat.completions, list[Any]([{"role": "user", "content": QUESTION}])
    tools = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA, "strict": stream}}]

    def reply() -> Any:
        if not stream:
            return client.create(model=model, messages=messages, tools=tools).choices[0].message
        with client.stream(model=model, messages=messages, tools=tools) as events:
            return events.get_final_completion().choices[0].message

    messages.append(message := reply())
    for call in message.tool_calls or ():
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply().content


def responses(model: str, stream: bool) -> Any:
    client, tools = openai.OpenAI().responses, [{"type": "function", "parameters": SCHEMA, **FUNCTION}]

    def reply(**request: Any) -> Any:
        if not stream:
            return client.create(model=model, tools=tools, **request)
        with client.stream(model=model, tools=tools, **request) as events:
            return events.get_final_response()

    first, results = reply(input=QUESTION), []
    for call in (item for item in first.output if item.type == "function_call"):
        result = get_weather(**json.loads(call.arguments))
        results.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return reply(input=results, previous_response_id=first.id).output_text


def anthropic_messages(model: str, stream: bool) -> Any:
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=model,
        max_tokens=1024,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(get_weather)],
        stream=stream,
    )
    return runner.until_done().content[-1].text


async def agents_sdk(model: str, stream: bool) -> Any:
    # It takes whatever precedes a name's first slash for the provider.
    agent = agents.Agent(name="Weather", model=f"openai/{model}", tools=[agents.function_tool(get_weather)])
    if not stream:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    run = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def pydantic_agent(provider: str, model: str, stream: bool) -> Any:
    agent = pydantic_ai.Agent(f"{provider}:{model}", tools=[get_weather])
    if not stream:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as run:
        return await run.get_output()


def langchain_agent(provider: str, model: str, stream: bool) -> Any:
    agent = langchain.agents.create_agent(f"{provider}:{model}", [get_weather])
    question = {"messages": [{"role": "user", "content": QUESTION}]}
    if not stream:
        return agent.invoke(question)["messages"][-1].text
    return "".join(c.text for c, _ in agent.stream(question, stream_mode="messages") if c.type != "tool")


CLIENTS: dict[str, Callable[[str, bool], Any]] = {
    "openai, chat completions": chat_completions,
    "openai, responses": responses,
    "anthropic": anthropic_messages,
    "OpenAI Agents SDK": agents_sdk,
    "pydantic-ai, openai": partial(pydantic_agent, "openai"),
    "pydantic-ai, anthropic": partial(pydantic_agent, "anthropic"),
    "LangChain, openai": partial(langchain_agent, "openai"),
    "LangChain, anthropic": partial(langchain_agent, "anthropic"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--api-key", default="unused")
    parser.add_argument("--only", default="", help="Only the clients with this in their name.")
    arguments, failures = parser.parse_args(), 0
    os.environ |= {"OPENAI_BASE_URL": f"{arguments.url}/v1", "ANTHROPIC_BASE_URL": arguments.url}
    os.environ |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), arguments.api_key)
    agents.set_tracing_disabled(True)  # Traces go to OpenAI, whatever the base URL.
    model = openai.OpenAI().models.list().data[0].id
    with asyncio.Runner() as loop:
        for name in (name for name in CLIENTS if arguments.only in name):
            for stream in (False, True):
                cities.clear()
                try:
                    answer = CLIENTS[name](model, stream)
                    answer = loop.run(answer) if asyncio.iscoroutine(answer) else answer
                except Exception as error:
                    answer = error
                passed = isinstance(answer, str) and "17" in answer and set(cities) == {"Paris"}
                failures += not passed
                print(f"{'ok' if passed else 'FAILED'}: {name}{', streamed' * stream}: {answer!r:.400}")
    sys.exit(failures)


if __name__ == "__main__":
    main()
