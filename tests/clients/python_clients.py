"""Each client as its own documentation uses it. Only the base URL, from the environment, is ours."""

import os
import sys
from typing import Literal

from pydantic import BaseModel, Field

MODEL = os.environ["MODEL"]
QUESTION = "What is the capital of France?"


class City(BaseModel):
    """A city and its continent."""

    name: str = Field(max_length=20)
    continent: Literal["Europe", "Asia", "Africa"]


def openai_sdk():
    from openai import OpenAI

    client, ask = OpenAI(), {"model": MODEL, "temperature": 0}
    messages = [{"role": "user", "content": QUESTION}]
    with client.chat.completions.stream(
        **ask, messages=messages, stream_options={"include_usage": True}
    ) as stream:
        chat = stream.get_final_completion()
    response = client.responses.create(**ask, input=QUESTION)
    assert "Paris" in response.output_text
    assert (chat.choices[0].message.role, chat.choices[0].message.content) == (
        "assistant",
        response.output_text,
    )
    assert chat.usage.total_tokens == response.usage.total_tokens
    parsed = (
        client.chat.completions.parse(**ask, messages=messages, response_format=City)
        .choices[0]
        .message.parsed
    )
    assert parsed == client.responses.parse(**ask, input=QUESTION, text_format=City).output_parsed
    assert isinstance(parsed, City)


def langchain():
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    chat = ChatOpenAI(model=MODEL, temperature=0, max_tokens=100)
    text = chat.invoke(QUESTION).content
    assert "Paris" in text
    assert "".join(chunk.content for chunk in chat.stream(QUESTION)) == text
    called = chat.bind_tools([City], tool_choice="any", parallel_tool_calls=False).invoke(QUESTION)
    (call,) = called.tool_calls
    City(**call["args"])
    history = [HumanMessage(QUESTION), called, ToolMessage("It is Paris.", tool_call_id=call["id"])]
    answer = chat.bind_tools([City]).invoke(history, max_tokens=40)
    assert answer.usage_metadata["input_tokens"] > called.usage_metadata["input_tokens"]
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(City, method=method).invoke(QUESTION), City)
    assert len(OpenAIEmbeddings(model=MODEL, check_embedding_ctx_length=False).embed_query("hi")) == 576


def pydantic_ai():
    from pydantic_ai import Agent

    agent = Agent(f"openai:{MODEL}", output_type=City, model_settings={"temperature": 0, "max_tokens": 200})
    assert isinstance(agent.run_sync(QUESTION).output, City)


{"openai_sdk": openai_sdk, "langchain": langchain, "pydantic_ai": pydantic_ai}[sys.argv[1]]()
print("passed")
