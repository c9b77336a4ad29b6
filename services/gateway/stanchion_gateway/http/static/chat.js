// The chat box.

let messages = [];
let running = null; // the AbortController of the request in progress

async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The connection closed before the answer ended.");
}

function requestBody(question) {
  const body = {
    model: byId("model").value,
    messages: [...messages, question],
    stream: true,
    stream_options: { include_usage: true },
  };
  const source = byId("schema").value.trim();
  if (!source) return body;
  try {
    const json_schema = { name: "answer", schema: JSON.parse(source) };
    return { ...body, response_format: { type: "json_schema", json_schema } };
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
}

function describe(usage, firstTokenMs, totalMs) {
  const { prompt_tokens: prompt, completion_tokens: generated } = usage;
  const parts = [
    `first token in ${firstTokenMs.toFixed(0)} ms`,
    `${usage.prompt_tokens_details.cached_tokens} of ${prompt} prompt tokens cached`,
    `${generated} generated`,
  ];
  const decodeS = (totalMs - firstTokenMs) / 1000;
  if (generated > 1 && decodeS > 0.05) parts.push(`${((generated - 1) / decodeS).toFixed(0)}/s`);
  return parts.join(" · ");
}

function show(node) {
  byId("transcript").append(node);
  scrollToEnd();
}

function scrollToEnd() {
  byId("transcript").scrollTop = byId("transcript").scrollHeight;
}

async function ask(text, signal) {
  const question = { role: "user", content: text };
  const [thinking, content, note] = ["quiet", "content", "note quiet"].map((c) => element("p", c));
  const turn = element("div", "turn assistant", thinking, content, note);
  show(element("div", "turn user", element("p", "", text)));
  show(turn);
  try {
    const body = requestBody(question);
    turn.classList.toggle("json", "response_format" in body);
    const startedAt = performance.now();
    const options = { method: "POST", body: JSON.stringify(body), signal };
    let firstTokenMs = null;
    for await (const event of serverSentEvents(await call("v1/chat/completions", options))) {
      if (event.error) throw new Error(event.error.message);
      const elapsedMs = performance.now() - startedAt;
      const delta = event.choices[0]?.delta ?? {};
      if (delta.content || delta.reasoning_content) firstTokenMs ??= elapsedMs;
      thinking.append(delta.reasoning_content ?? "");
      content.append(delta.content ?? "");
      if (event.usage) note.textContent = describe(event.usage, firstTokenMs ?? elapsedMs, elapsedMs);
      scrollToEnd();
    }
    messages.push(question, { role: "assistant", content: content.textContent });
  } catch (error) {
    note.textContent = signal.aborted ? "stopped" : error.message;
    note.classList.toggle("error", !signal.aborted);
    scrollToEnd();
  }
}

byId("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const text = byId("prompt").value.trim();
  if (!text) return;
  byId("prompt").value = "";
  byId("send").textContent = "Stop";
  running = new AbortController();
  await ask(text, running.signal);
  running = null;
  byId("send").textContent = "Send";
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("chat").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("transcript").replaceChildren();
});
