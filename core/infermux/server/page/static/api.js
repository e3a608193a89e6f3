// Calls to the server. Their paths are relative, so that the page works behind a proxy's prefix.

import { byId } from "./dom.js";

const KEY = "infermux.key";
const UNREACHABLE = "The server does not answer. Is infermux serve still running?";

export async function chatModels() {
  const { data } = await (await call("v1/models")).json();
  return data.filter(({ kind }) => kind === "chat" || kind === null).map(({ id }) => id);
}

export async function renderMarkdown(text) {
  return (await call("page/markdown", { text })).json();
}

/** Yields each event of a streamed chat completion. */
export async function* chatEvents(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the reply did.");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function call(path, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
    const response = await fetch(path, options).catch(() => Promise.reject(new Error(UNREACHABLE)));
    if (response.ok) return response;
    if (response.status !== 401 || !(await askForKey(key !== null))) {
      const failure = await response.json().catch(() => ({}));
      throw new Error(failure.error?.message ?? `The server answered with status ${response.status}.`);
    }
  }
}

/** Resolves to whether the user gave one. */
function askForKey(wasWrong) {
  const dialog = byId("key");
  byId("wrong-key").hidden = !wasWrong;
  dialog.returnValue = "";
  dialog.showModal();
  dialog.querySelector("input").select();
  return new Promise((resolve) => {
    const closed = () => {
      if (dialog.returnValue) sessionStorage.setItem(KEY, dialog.querySelector("input").value.trim());
      resolve(Boolean(dialog.returnValue));
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}
