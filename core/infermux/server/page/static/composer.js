// The message that is being written, and its images.

import { byId, element, notify } from "./dom.js";

// As base64, this is just within what a server takes by default.
const MOST_IMAGE_BYTES = 20 << 20;
const [box, files] = [byId("message"), byId("files")];
let images = [];

export const draft = () => ({ text: box.value, images });

export function setDraft(message) {
  box.value = message.text;
  setImages(message.images);
  fitBox();
  box.focus();
}

function setImages(urls) {
  images = urls;
  const buttons = urls.map((src, index) => {
    const onclick = () => setDraft({ text: box.value, images: images.toSpliced(index, 1) });
    const label = `Remove image ${index + 1}`;
    return element("button", { type: "button", title: label, onclick }, element("img", { src, alt: label }));
  });
  byId("attachments").replaceChildren(...buttons);
}

async function attach(file) {
  if (file.size > MOST_IMAGE_BYTES) return notify(`${file.name} is over the limit of 20 MiB. Make it smaller.`);
  try {
    const src = await new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
      reader.readAsDataURL(file);
    });
    await element("img", { src }).decode();
    setImages([...images, src]);
  } catch {
    notify(`${file.name} is not an image that this browser can open. Save it as PNG or JPEG.`);
  }
}

async function attachAll(event, given) {
  if (!given.length) return;
  event.preventDefault();
  notify();
  for (const file of [...given]) await attach(file);
  files.value = "";
}

function fitBox() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

box.oninput = fitBox;
box.onkeydown = (event) => {
  // Enter also accepts a word in Chinese and Japanese input, which Safari marks only by the key code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  box.form.requestSubmit();
};
// Office programs put a picture of any copied text on the clipboard too.
box.onpaste = (event) => {
  if (!event.clipboardData.types.includes("text/plain")) attachAll(event, event.clipboardData.files);
};
byId("attach").onclick = () => files.click();
files.onchange = (event) => attachAll(event, files.files);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => attachAll(event, event.dataTransfer.files);
