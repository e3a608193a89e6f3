// Chats are in IndexedDB, since one photograph would fill localStorage.
//
//   chat:  { id, title, updated, turns }
//   turn:  { text, images: data URLs, replies: one for each model }
//   reply: { model, text, html, reasoning, finish, error, tokens, firstTokenMs, tokensPerSecond }

import { notify } from "./dom.js";

const VERSION = 1;
let database;

export const saveChat = (chat) => transact("readwrite", (chats) => chats.put(chat));
export const deleteChat = (id) => transact("readwrite", (chats) => chats.delete(id));
export const loadChat = (id) => transact("readonly", (chats) => chats.get(id));

/** Each chat's id and title, newest first. It reads only an index, and so no chat's images. */
export async function listChats() {
  const listed = [];
  await transact("readonly", (chats) => {
    const request = chats.index("listing").openKeyCursor(null, "prev");
    request.onsuccess = ({ target: { result: cursor } }) => {
      if (cursor) listed.push({ id: cursor.primaryKey, title: cursor.key[1] });
      cursor?.continue();
    };
    return request;
  });
  return listed;
}

async function transact(mode, act) {
  try {
    const transaction = (await (database ??= open())).transaction("chats", mode);
    const request = act(transaction.objectStore("chats"));
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    notify(`This browser cannot keep the chat, so a reload will lose it. ${error}`);
  }
}

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("infermux", VERSION);
    request.onupgradeneeded = () =>
      request.result.createObjectStore("chats", { keyPath: "id" }).createIndex("listing", ["updated", "title"]);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
