import httpx

from tests.harness.servers import MODEL


def ask(port, **fields):
    """Returns the answer, which should name Paris."""
    body = {
        "model": MODEL,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
        "max_tokens": 40,
    }
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    response = httpx.post(url, json=body | fields, timeout=200, trust_env=False)
    return response.raise_for_status().json()["choices"][0]["message"]["content"]
