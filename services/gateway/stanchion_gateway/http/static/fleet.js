// Polls /fleet and plots the last minute.

const POLL_MS = 1000;
const NUM_POINTS = 60;
const RATE_POLLS = 3; // totals travel in heartbeats, so the change over a single poll is jumpy
const HIT_RATE_POLLS = 30;

const polls = []; // {at, services}, oldest first
const series = new Map(); // by tile or worker id

const sum = (items, read) => items.reduce((total, item) => total + (read(item) ?? 0), 0);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

// Gateway by gateway, so that one that comes or goes does not look like traffic.
function growth(field, numPolls) {
  const first = polls.at(-1 - numPolls) ?? polls[0];
  const last = polls.at(-1);
  const before = new Map(first.services.map((service) => [service.id, service[field]]));
  const amount = sum(last.services, (s) => Math.max(s[field] - before.get(s.id), 0) || 0);
  return { amount, seconds: (last.at - first.at) / 1000 };
}

function plot(name, value, leastTop) {
  const values = [...(series.get(name) ?? []), value].slice(-NUM_POINTS);
  series.set(name, values);
  const top = Math.max(leastTop, ...values);
  const start = NUM_POINTS - values.length;
  const line = values.map((each, i) => `${start + i},${1 - each / top}`).join(" ");
  const shape = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const pair of Object.entries(attributes)) node.setAttribute(...pair);
    return node;
  };
  const svg = shape("svg", { viewBox: `0 0 ${NUM_POINTS - 1} 1`, preserveAspectRatio: "none" });
  svg.append(
    shape("polygon", { points: `${start},1 ${line} ${NUM_POINTS - 1},1` }),
    shape("polyline", { points: line }),
  );
  return svg;
}

function showTile(id, text, value, leastTop) {
  const tile = byId(id);
  tile.querySelector("output").textContent = text;
  tile.querySelector("svg")?.remove();
  tile.append(plot(id, value, leastTop));
}

function showTiles(services) {
  const generated = growth("generated_tokens", RATE_POLLS);
  const rate = generated.amount / generated.seconds || 0;
  showTile("rate", rate.toFixed(0), rate, 10);

  const prompted = growth("prompt_tokens", HIT_RATE_POLLS).amount;
  const hitRate = growth("cached_tokens", HIT_RATE_POLLS).amount / prompted || 0;
  showTile("hits", prompted ? percent(hitRate) : "–", hitRate, 1);

  const usage = sum(services, (s) => s.kv_used_tokens) / sum(services, (s) => s.kv_pool_tokens) || 0;
  showTile("kv", percent(usage), usage, 1);

  const [running, waiting] = ["running", "waiting"].map((field) => sum(services, (s) => s[field]));
  showTile("sequences", `${running} / ${waiting}`, running + waiting, 4);
}

function workerRow(worker) {
  const usage = worker.kv_used_tokens / worker.kv_pool_tokens || 0;
  const state = element("span", "state", worker.state);
  state.dataset.state = worker.state;
  const pool = `${percent(usage)} of ${worker.kv_pool_tokens.toLocaleString("en")}`;
  const cells = [
    [worker.id.slice(0, 8), element("small", "", worker.backend ?? "")],
    [worker.model],
    [state],
    [worker.running],
    [plot(worker.id, usage, 1), element("small", "", pool)],
  ];
  return element("tr", "", ...cells.map((children) => element("td", "", ...children)));
}

function showHealth(text, state) {
  byId("health").textContent = text;
  byId("health").dataset.state = state;
}

function showFleet({ version, missing, models, services }) {
  polls.push({ at: performance.now(), services });
  if (polls.length > HIT_RATE_POLLS + 1) polls.shift();
  const ofRole = (role) => services.filter((service) => service.role === role);

  byId("version").textContent = version;
  showHealth(missing.join("; ") || "serving", missing.length ? "failed" : "ready");
  byId("services").textContent = ["gateway", "scheduler", "grammar", "worker"]
    .map((role) => `${role} ×${ofRole(role).length}`)
    .join(" · ");
  showTiles(services);

  const workers = ofRole("worker").sort((a, b) => (a.model + a.id).localeCompare(b.model + b.id));
  byId("workers").replaceChildren(...workers.map(workerRow));
  for (const name of series.keys()) {
    if (!byId(name) && !workers.some((worker) => worker.id === name)) series.delete(name);
  }

  const menu = byId("model");
  if (String([...menu.options].map((option) => option.value)) !== String(models)) {
    menu.replaceChildren(...models.map((m) => new Option(m, m, false, m === menu.value)));
  }
}

async function poll() {
  try {
    showFleet(await (await call("fleet", { signal: AbortSignal.timeout(5000) })).json());
  } catch (error) {
    showHealth(byId("key-form").hidden ? `unreachable: ${error.message}` : "locked", "failed");
  }
  setTimeout(poll, POLL_MS);
}

poll();
