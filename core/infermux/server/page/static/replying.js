// Asks a model for a reply, and times it.

import { chatEvents } from "./api.js";

export const newReply = (model) => ({ model, text: "", reasoning: "" });

/** In a comparison, each column's model sees its own earlier replies. */
export function messagesFor(turns, column, system) {
  const messages = turns.flatMap(({ text, images, replies }) => {
    const pictures = images.map((url) => ({ type: "image_url", image_url: { url } }));
    const user = { role: "user", content: images.length ? [...pictures, { type: "text", text }] : text };
    const reply = replies[column] ?? replies[0];
    return reply.text ? [user, { role: "assistant", content: reply.text }] : [user];
  });
  return system ? [{ role: "system", content: system }, ...messages] : messages;
}

/** Fills `reply` as it streams, and calls `onGrowth` after each piece. */
export async function generate(reply, request, signal, onGrowth) {
  const started = performance.now();
  let first;
  try {
    for await (const { choices, usage } of chatEvents({ ...request, model: reply.model }, signal)) {
      const now = performance.now();
      first ??= now;
      reply.firstTokenMs = first - started;
      if (usage) reply.tokens = usage.completion_tokens;
      if (reply.tokens > 1 && now > first) reply.tokensPerSecond = (1000 * (reply.tokens - 1)) / (now - first);
      for (const { delta, finish_reason: finish } of choices) {
        reply.text += delta.content ?? "";
        reply.reasoning += delta.reasoning_content ?? "";
        if (finish) reply.finish = finish;
      }
      onGrowth();
    }
  } catch (error) {
    if (!signal.aborted) reply.error = error.message;
  }
}
