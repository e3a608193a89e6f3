// The choice of models and the sampling settings, which every chat in this browser shares.

import { chatModels } from "./api.js";
import { byId, element } from "./dom.js";

const KEY = "infermux.settings.1";
const [dialog, compare] = [byId("settings"), byId("compare")];
const pickers = [byId("model"), byId("second-model")];
const fields = [...dialog.querySelectorAll("[name]")];
const stored = { models: [], compares: false, fields: {}, ...JSON.parse(localStorage.getItem(KEY)) };

export const chosenModels = () => pickers.filter((p) => !p.hidden && p.value).map((p) => p.value);

/** `system`, and the others as the chat route names them. */
export function chosenSettings() {
  const given = fields.filter((field) => field.value !== "");
  return Object.fromEntries(given.map((f) => [f.name, f.type === "number" ? f.valueAsNumber : f.value]));
}

export async function offerModels() {
  const names = await chatModels();
  if (!names.length) throw new Error("This server has no chat model. Start it with --model.");
  for (const [index, picker] of pickers.entries()) {
    picker.replaceChildren(...names.map((value) => element("option", { value }, value)));
    picker.value = names.includes(stored.models[index]) ? stored.models[index] : (names[index] ?? names[0]);
  }
}

function store(changes) {
  localStorage.setItem(KEY, JSON.stringify(Object.assign(stored, changes)));
}

function showComparison() {
  compare.ariaPressed = String(stored.compares);
  pickers[1].hidden = !stored.compares;
}

for (const field of fields) field.value = stored.fields[field.name] ?? "";
for (const picker of pickers) picker.onchange = () => store({ models: pickers.map((p) => p.value) });
compare.onclick = () => {
  store({ compares: !stored.compares });
  showComparison();
};
byId("show-settings").onclick = () => dialog.showModal();
dialog.onclose = () => store({ fields: chosenSettings() });
showComparison();
