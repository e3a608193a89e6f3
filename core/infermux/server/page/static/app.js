// The open chat and the list of chats. The address's fragment names the open one.

import { draft, setDraft } from "./composer.js";
import { byId, element, notify } from "./dom.js";
import { generate, messagesFor, newReply } from "./replying.js";
import { chosenModels, chosenSettings, offerModels } from "./settings.js";
import { deleteChat, listChats, loadChat, saveChat } from "./storage.js";
import { drawTurn } from "./turns.js";

const SAVE_EVERY_MS = 1000;
const [turns, scroller] = [byId("turns"), byId("scroller")];
let chat;
let running = null; // { stopper, ended } while replies are being written

async function openChat() {
  await stop();
  const id = location.hash.slice(1);
  chat = (id && (await loadChat(id))) || { id: crypto.getRandomValues(new Uint32Array(2)).join(""), turns: [] };
  turns.replaceChildren(...chat.turns.map((turn) => drawTurn(turn).node));
  scroller.scrollTop = scroller.scrollHeight;
  byId("sidebar").hidePopover();
  byId("message").focus();
  showButtons();
  await showChats();
}

async function showChats() {
  const rows = (await listChats()).map(({ id, title }) => {
    const link = element("a", { href: `#${id}`, dir: "auto", ariaCurrent: String(id === chat.id) }, title);
    const onclick = () => confirm(`Delete “${title}”?`) && remove(id);
    return element("li", {}, link, element("button", { className: "quiet", ariaLabel: `Delete ${title}`, onclick }, "×"));
  });
  byId("chats").replaceChildren(...rows);
}

function showButtons() {
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
  byId("edit").hidden = byId("regenerate").hidden = Boolean(running) || !chat.turns.length;
}

async function remove(id) {
  if (id === chat.id) await stop(); // Or the reply would save it again.
  await deleteChat(id);
  if (id === chat.id) location.hash = "";
  else await showChats();
}

function save() {
  history.replaceState(null, "", `#${chat.id}`);
  const title = [...chat.turns[0].text.trim()].slice(0, 80).join("") || "Image";
  return saveChat(Object.assign(chat, { title, updated: Date.now() }));
}

function takeLastTurn() {
  turns.lastChild.remove();
  return chat.turns.pop();
}

/** `takeMessage` is called only once it is sure that the message can be asked. */
async function ask(takeMessage) {
  notify();
  if (!chosenModels().length) await offerModels();
  if (running || !chat) return;
  const turn = { ...takeMessage(), replies: chosenModels().map(newReply) };
  const { node, views } = drawTurn(turn);
  chat.turns.push(turn);
  turns.append(node);
  scroller.scrollTop = scroller.scrollHeight;
  const stopper = new AbortController();
  const ended = fill(views, stopper.signal).finally(() => {
    running = null;
    showButtons();
  });
  running = { stopper, ended };
  showButtons();
  byId("message").focus();
}

/** One model after the other, so that each has the whole machine and their speeds compare. */
async function fill(views, signal) {
  const { system, ...sampling } = chosenSettings();
  for (const view of views) view.wait("Waiting for the other model…");
  save().then(showChats);
  let saved = performance.now();
  for (const [column, view] of views.entries()) {
    view.wait("Waiting for the model…");
    await generate(view.reply, { ...sampling, messages: messagesFor(chat.turns, column, system) }, signal, () => {
      view.grow();
      if (performance.now() - saved < SAVE_EVERY_MS) return;
      saved = performance.now();
      save();
    });
    await save();
    await view.finish();
  }
  await save();
}

async function stop() {
  running?.stopper.abort();
  await running?.ended;
}

function followReplies() {
  let height = 0;
  new ResizeObserver(() => {
    const wasAtEnd = height - scroller.scrollTop - scroller.clientHeight < 48;
    height = scroller.scrollHeight;
    if (wasAtEnd) scroller.scrollTop = height;
  }).observe(turns);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const message = draft();
  if (!message.text.trim() && !message.images.length) return;
  ask(() => {
    setDraft({ text: "", images: [] });
    return message;
  });
};
byId("edit").onclick = () => {
  const [last, begun] = [takeLastTurn(), draft()];
  setDraft({ text: [last.text, begun.text].filter(Boolean).join("\n\n"), images: [...last.images, ...begun.images] });
  showButtons();
};
byId("regenerate").onclick = () => ask(takeLastTurn);
byId("stop").onclick = () => stop().then(() => byId("message").focus());
byId("new-chat").onclick = () => (location.hash ? (location.hash = "") : openChat());
document.onkeydown = (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open], :popover-open")) stop();
};
window.onhashchange = openChat;
window.onunhandledrejection = ({ reason }) => notify(reason.message);
followReplies();
await openChat();
offerModels();
