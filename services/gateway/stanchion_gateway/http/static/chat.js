// The chat. The conversation that is on the screen is the one that the next request carries.

const newConversation = () => ({ messages: [], openCalls: [] });
let conversation = newConversation();
let running = null; // the AbortController of the request in progress

// Not `disabled`, which would take the focus from a button that was just pressed.
function setRunning(controller) {
  running = controller;
  byId("send").ariaDisabled = Boolean(running);
  byId("stop").ariaDisabled = !running;
}

function showProblem(text) {
  changeTranscript(() => (byId("chat-problem").textContent = text));
}

// Fills the answer, and returns how it ended.
async function stream(body, answer, signal) {
  let warning = null;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal });
    warning = response.headers.get("x-stanchion-warning");
    for await (const event of serverSentEvents(response)) {
      if (event.error) throw new Error(event.error.message);
      changeTranscript(() => answer.add(event));
    }
    return { warning };
  } catch (failure) {
    return { warning, failure, isStopped: signal.aborted };
  }
}

async function takeTurn(text, images, added, request) {
  const own = conversation;
  const answer = new Answer(request);
  const question = element("div", "turn user", ...images.map(imageNode), element("p", "", text));
  const nodes = text || images.length ? [question, answer.node] : [answer.node];
  for (const call of own.openCalls) call.isAnswered = true;
  byId("prompt").value = "";
  setAttached([]);
  showProblem("");
  transcript.append(...nodes);
  scrollToEnd();

  setRunning(new AbortController());
  const ending = await stream(request.body, answer, running.signal);
  setRunning(null);
  if (own !== conversation) return; // it was cleared meanwhile

  if (answer.hasBegun) {
    changeTranscript(() => answer.end(ending));
    own.messages.push(...added, answer.message);
    own.openCalls = answer.calls;
    return;
  }
  // Nothing came of the turn, so all is put back as it was before Send.
  for (const node of nodes) node.remove();
  for (const call of own.openCalls) call.isAnswered = false;
  byId("prompt").value = [text, byId("prompt").value].filter(Boolean).join("\n");
  setAttached([...images, ...attached]);
  if (!ending.isStopped) showProblem(ending.failure?.message ?? "The server sent no answer.");
}

byId("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = typed("prompt");
  const results = conversation.openCalls.map((call) => call.resultMessage);
  const added = [...results, (text || attached.length) && userMessage(text, attached)].filter(Boolean);
  if (running || !added.length) return;
  try {
    takeTurn(text, attached, added, chosenRequest([...conversation.messages, ...added]));
  } catch (error) {
    showProblem(error.message);
  }
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("chat").requestSubmit();
});

byId("stop").addEventListener("click", () => running?.abort());

byId("clear").addEventListener("click", () => {
  running?.abort();
  conversation = newConversation();
  transcript.replaceChildren();
  setAttached([]);
  showProblem("");
});
