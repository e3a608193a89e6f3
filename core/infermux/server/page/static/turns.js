// Draws a message and its replies.

import { copyButton, element } from "./dom.js";
import { GrowingMarkdown, nodesOf } from "./markdown.js";

export function drawTurn({ text, images, replies }) {
  const pictures = images.map((src) => element("img", { src, alt: "Attached image" }));
  const views = replies.map((reply) => new ReplyView(reply));
  const node = element(
    "section",
    { className: replies.length > 1 ? "turn compared" : "turn" },
    element("div", { className: "message" }, ...pictures, element("p", { className: "plain", dir: "auto" }, text)),
    element("div", { className: "replies" }, ...views.map((view) => view.node)),
  );
  return { node, views };
}

class ReplyView {
  #thoughts = element("p", { className: "plain", dir: "auto" });
  #folded = element("details", {}, element("summary", {}, "Reasoning"), this.#thoughts);
  #answer = element("div", { className: "answer", dir: "auto" });
  #markdown = new GrowingMarkdown(this.#answer);
  #footer = element("footer");

  constructor(reply) {
    this.reply = reply;
    const heading = element("h3", { className: "model" }, reply.model);
    this.node = element("article", { className: "reply" }, heading, this.#folded, this.#answer, this.#footer);
    // A reply that a reload cut off has no HTML yet.
    if (reply.html === undefined) this.#markdown.show(reply.text);
    else this.#answer.append(...nodesOf(reply.html));
    this.#showThoughts();
    this.#showOutcome();
  }

  wait(status) {
    this.node.ariaBusy = "true";
    this.#footer.replaceChildren(status);
  }

  grow() {
    this.#showThoughts();
    this.#markdown.show(this.reply.text);
    this.wait(this.reply.reasoning && !this.reply.text ? "Thinking…" : "Writing…");
  }

  async finish() {
    this.reply.html = await this.#markdown.finish();
    this.node.ariaBusy = "false";
    this.#showOutcome();
  }

  #showThoughts() {
    this.#folded.hidden = !this.reply.reasoning;
    if (this.#thoughts.textContent !== this.reply.reasoning) this.#thoughts.textContent = this.reply.reasoning;
  }

  #showOutcome() {
    const { text, error, finish, tokens, tokensPerSecond, firstTokenMs } = this.reply;
    const facts = [
      !finish && "Stopped",
      finish === "length" && "Cut off at the token limit",
      tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
      tokens && (tokens === 1 ? "1 token" : `${tokens} tokens`),
      firstTokenMs && `first after ${(firstTokenMs / 1000).toFixed(2)} s`,
    ];
    const outcome = error
      ? element("p", { className: "error", role: "alert" }, error)
      : element("span", {}, facts.filter(Boolean).join(" · "));
    this.#footer.replaceChildren(outcome, text && copyButton(() => text));
  }
}
