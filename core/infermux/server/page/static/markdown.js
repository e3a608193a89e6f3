// The server renders Markdown, with any HTML in it escaped. Nothing else here turns a string into markup.

import { renderMarkdown } from "./api.js";
import { copyButton, element } from "./dom.js";

const RULES = { createHTML: (html) => html };
const policy = globalThis.trustedTypes?.createPolicy("markdown", RULES) ?? RULES;
const PAUSE_MS = 100;

export function nodesOf(html) {
  const { content } = element("template", { innerHTML: policy.createHTML(html) });
  for (const link of content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const code of content.querySelectorAll("pre > code")) {
    const language = code.className.replace("language-", "");
    const figure = element("figure", {}, element("figcaption", {}, language, copyButton(() => code.textContent)));
    code.parentNode.replaceWith(figure);
    figure.append(element("pre", {}, code));
  }
  return [...content.childNodes];
}

/** Shows a text while it grows. Only its last blocks are rendered again, so the work stays linear. */
export class GrowingMarkdown {
  #container;
  #text = "";
  #shownLength = 0;
  #settled = { html: "", lines: 0 };
  #open = { html: "", nodes: [] };
  #rendering = null;

  constructor(container) {
    this.#container = container;
  }

  show(text) {
    this.#text = text;
    if (text.length > this.#shownLength) this.#rendering ??= this.#catchUp();
  }

  /** Resolves, once all of the text is shown, to its HTML. */
  async finish() {
    await this.#rendering;
    return this.#settled.html + this.#open.html;
  }

  async #catchUp() {
    while (this.#text.length > this.#shownLength) {
      this.#shownLength = this.#text.length;
      await this.#render(this.#text.split(/\r\n?|\n/).slice(this.#settled.lines).join("\n"));
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
    this.#rendering = null;
  }

  async #render(text) {
    // A server that is busy or gone, or a block that is too long for it, must not hide the reply.
    const plain = () => ({ open: element("p", { className: "plain" }, text).outerHTML });
    const { settled = "", settled_lines: lines = 0, open } = await renderMarkdown(text).catch(plain);
    for (const node of this.#open.nodes) node.remove();
    this.#settled = { html: this.#settled.html + settled, lines: this.#settled.lines + lines };
    this.#open = { html: open, nodes: nodesOf(open) };
    this.#container.append(...nodesOf(settled), ...this.#open.nodes);
  }
}
