export const byId = (id) => document.getElementById(id);

/** Children that are strings become text, never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function copyButton(text) {
  const button = element("button", { className: "quiet", hidden: !navigator.clipboard }, "Copy");
  button.onclick = async () => {
    await navigator.clipboard.writeText(text());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

/** Shows a failure that belongs to no reply. Without a message, it clears the last one. */
export function notify(message = "") {
  Object.assign(byId("notice"), { textContent: message, hidden: !message });
}
