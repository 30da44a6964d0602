// Persistence in the browser. Records are in IndexedDB, and short values are in Web Storage.
//
// Each message is a separate record, so the cost of a write does not depend on the conversation's
// length, and two tabs that add messages do not overwrite each other.

import { getElement, setText } from "./dom.js";
import { openDB } from "./vendor/libraries.js";

const NAMESPACE = "tiercel-console";

const databasePromise = Promise.try(openDB, NAMESPACE, 1, {
  upgrade(database) {
    database.createObjectStore("conversations", { keyPath: "id" });
    for (const storeName of ["messages", "draftAttachments"]) {
      const store = database.createObjectStore(storeName, { keyPath: "id" });
      store.createIndex("conversationId", "conversationId");
    }
  },
});
const changeChannel = new BroadcastChannel(NAMESPACE);
const failedWrites = new Map(); // by record id or value name: {error, retry}

/** `crypto.randomUUID` is unavailable over plain HTTP. */
export const generateId = () =>
  crypto.getRandomValues(new BigUint64Array(1))[0].toString(36).padStart(13, "0");

function showStorageError(error) {
  const message =
    error?.name === "QuotaExceededError"
      ? "The browser's storage is full, so recent changes are not saved. " +
        "Export this conversation, or delete older ones to free space."
      : error && `The browser's storage failed, so recent changes are not saved: ${error.message}`;
  setText(getElement("storage-error"), message ?? "");
}

/** Runs `write`. If it fails, shows an error until a later write with the same `key` succeeds. */
async function runWrite(key, write) {
  try {
    await write();
    failedWrites.delete(key);
  } catch (error) {
    failedWrites.set(key, { error, retry: () => runWrite(key, write) });
  }
  showStorageError(failedWrites.values().next().value?.error);
}

export function retryFailedWrites() {
  for (const { retry } of [...failedWrites.values()]) retry();
}

/** Stores `record`, or deletes it if `isDeleted`, and notifies the other tabs. */
export function writeRecord(storeName, record, isDeleted = false) {
  return runWrite(`${storeName}/${record.id}`, async () => {
    const transaction = (await databasePromise).transaction(storeName, "readwrite");
    const { store, done } = transaction;
    const request = isDeleted ? store.delete(record.id) : store.put(record);
    transaction.commit(); // An immediate reload could abort an automatic commit.
    await Promise.all([request, done]);
    changeChannel.postMessage({ storeName, record, isDeleted });
  });
}

/** Returns the records of one conversation, or all records if `conversationId` is undefined. */
export async function readRecords(storeName, conversationId) {
  try {
    const database = await databasePromise;
    return await (conversationId === undefined
      ? database.getAll(storeName)
      : database.getAllFromIndex(storeName, "conversationId", conversationId));
  } catch (error) {
    showStorageError(error);
    return [];
  }
}

/** Calls `listener` with the arguments of each `writeRecord` in another tab, as an object. */
export function watchOtherTabs(listener) {
  changeChannel.onmessage = ({ data }) => listener(data);
}

/**
 * Returns this tab's value. At the first read, that is the value that any tab wrote last, or else
 * `defaultValue`. The tab keeps it across reloads, whatever other tabs write later.
 */
export function readValue(name, defaultValue = null) {
  const key = `${NAMESPACE}/${name}`;
  const value = sessionStorage.getItem(key) ?? localStorage.getItem(key) ?? defaultValue;
  if (value !== null) runWrite(name, () => sessionStorage.setItem(key, value));
  return value;
}

/** Writes synchronously, so an immediate reload keeps `value`. A null `value` deletes the entry. */
export function writeValue(name, value) {
  runWrite(name, () => {
    for (const storage of [sessionStorage, localStorage]) {
      if (value === null) storage.removeItem(`${NAMESPACE}/${name}`);
      else storage.setItem(`${NAMESPACE}/${name}`, value);
    }
  });
}

addEventListener("beforeunload", (event) => failedWrites.size && event.preventDefault());
