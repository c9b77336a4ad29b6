// What both halves of the page use. Whatever comes from the server enters the page as a text node.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// Paths are relative, so that the page also works under a proxy's prefix.
async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  byId("key-form").hidden = response.status !== 401;
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
  }
  return response;
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot hold other characters, and `fetch` would throw before the server could refuse.
  sessionStorage.setItem("key", byId("key").value.replace(/[^\x20-\x7e]/g, "").trim());
  byId("key").value = "";
});
