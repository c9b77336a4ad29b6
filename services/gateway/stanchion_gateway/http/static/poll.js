// Keeps the page current.

const POLL_MS = 1000;
let round = 0; // a new key begins a new round, and the replies to the last one are dropped

const settled = (promise) => promise.then((value) => ({ value }), (error) => ({ error }));

function showFailure(error) {
  const isRefused = error.status === 401;
  if (isRefused) {
    showAccess({ isRefused });
    showModels([], "Enter a key to see the models");
    offerImages({});
  }
  const reason = error instanceof Refusal ? `unavailable (${error.status})` : "unreachable";
  showNoFleet(isRefused ? "needs a key" : reason, { isRefused });
}

async function poll(ownRound) {
  if (ownRound !== round) return;
  const { value: fleet, error } = await settled(read("fleet"));
  const usage = fleet?.is_admin ? await settled(read("admin/usage")) : null;
  if (ownRound !== round) return;
  setTimeout(poll, POLL_MS, ownRound);

  if (usage) showUsage(usage.value?.data ?? [], usage.error?.message);
  else hideUsage();
  if (error) return showFailure(error);
  showAccess({ isAdmin: fleet.is_admin });
  showFleet(fleet);
  const generators = fleet.models.filter((model) => fleet.tasks[model] === "generate");
  showModels(generators, "No model here generates text");
  offerImages(fleet.max_images ?? {});
}

async function linkToDocs() {
  const link = Object.assign(byId("docs-link"), { href: `${ROOT}docs` });
  const { error } = await settled(call("docs"));
  link.hidden = error instanceof Refusal; // they can be switched off
}

linkToDocs();
addEventListener("keychange", () => poll(++round));
poll(round);
