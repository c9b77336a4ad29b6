"""The server under test is at $BASE_URL. The libraries are told to contact nothing else."""

import os

import pytest

# Set before the test modules are imported, which is when the libraries read them.
os.environ |= {
    "ANTHROPIC_API_KEY": "unused",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",  # the server has downloaded the model
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": "unused",
}

import openai


@pytest.fixture(scope="session")
def base_url():
    return os.environ["BASE_URL"]


@pytest.fixture(scope="session")
def root_url(base_url):
    """As Anthropic's clients take it."""
    return base_url.removesuffix("/v1")


@pytest.fixture(scope="session")
def client(base_url):
    with openai.OpenAI(base_url=base_url, max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def model(client):
    return client.models.list().data[0].id
