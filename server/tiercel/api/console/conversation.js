// The conversations' state. Each change is stored, and is dispatched on `conversationEvents`.
//
// Records are immutable, so a view detects a change by identity:
//   summary:     {id, title, isRenamed, updatedAt}
//   message:     {id, conversationId, role, position, versions, versionIndex}
//   version:     {id, text, attachments} in a user message, which has one version;
//                {id, text, reasoning, model, status, statistics} in a reply
//   attachment:  {id, conversationId, position, file, fileId}; `fileId` is null until the upload

import * as storage from "./storage.js";

const MAX_TITLE_LENGTH = 80;

/** "change": a conversation changed. "progress": its reply grew. "list": `summaries` changed. */
export const conversationEvents = new EventTarget();
export const summaries = new Map(
  (await storage.readRecords("conversations")).map((summary) => [summary.id, summary]),
);
const conversationPromises = new Map(); // by id

export const getContent = (message) => message.versions[message.versionIndex];
export const getReplyId = (userMessage) => `${userMessage.id}-reply`;
export const sortByPosition = (records) =>
  [...records.values()].sort((a, b) => a.position - b.position);

/** Returns a copy of `message` in which `version` is selected, and replaces any with its id. */
export function withVersion(message, version) {
  let versionIndex = message.versions.findIndex(({ id }) => id === version.id);
  if (versionIndex < 0) versionIndex = message.versions.length;
  const versions = message.versions.toSpliced(versionIndex, 1, version);
  return { ...message, versions, versionIndex };
}

function applyChange(records, record, isDeleted) {
  if (isDeleted) records.delete(record.id);
  else records.set(record.id, record);
}

function applySummaryChange(summary, isDeleted) {
  applyChange(summaries, summary, isDeleted);
  conversationEvents.dispatchEvent(new Event("list"));
}

function writeSummary(summary, isDeleted = false) {
  applySummaryChange(summary, isDeleted);
  return storage.writeRecord("conversations", summary, isDeleted);
}

class Conversation {
  // Both are by id, and are named after their object stores.
  messages = new Map();
  draftAttachments = new Map();
  generation = null; // set while this tab streams a reply
  error = null;
  #draftText;
  #lastPosition = 0;

  constructor(id, messages, draftAttachments) {
    this.id = id;
    this.#draftText = storage.readValue(`draft/${id}`) ?? "";
    for (const message of messages) this.#applyRecord("messages", message);
    for (const attachment of draftAttachments) this.#applyRecord("draftAttachments", attachment);
  }

  get draftText() {
    return this.#draftText;
  }

  setDraftText(text) {
    this.#draftText = text;
    storage.writeValue(`draft/${this.id}`, text || null);
    if (!this.messages.size) this.#updateSummary();
  }

  setError(error) {
    this.error = error;
    this.dispatchEvent("change");
  }

  dispatchEvent(type) {
    conversationEvents.dispatchEvent(new CustomEvent(type, { detail: this }));
  }

  /** Returns the common fields of a new record, which is ordered after every existing one. */
  createRecord() {
    this.#lastPosition = Math.max(Date.now(), this.#lastPosition + 1);
    return { id: storage.generateId(), conversationId: this.id, position: this.#lastPosition };
  }

  /** Returns the user message that it added. */
  addMessageFromDraft() {
    const attachments = sortByPosition(this.draftAttachments);
    const version = { id: storage.generateId(), text: this.#draftText.trim(), attachments };
    const message = withVersion({ ...this.createRecord(), role: "user", versions: [] }, version);
    this.saveRecords("messages", [message]);
    this.deleteRecords("draftAttachments", attachments);
    this.setDraftText("");
    return message;
  }

  /** Merges `fields` into the selected version of a message, unless it has been removed. */
  updateContent(messageId, fields) {
    const message = this.messages.get(messageId);
    if (!message) return;
    this.saveRecords("messages", [withVersion(message, { ...getContent(message), ...fields })]);
  }

  saveRecords(storeName, records) {
    return this.#writeRecords(storeName, records, false);
  }

  deleteRecords(storeName, records) {
    return this.#writeRecords(storeName, records, true);
  }

  applyRemoteChange({ storeName, record, isDeleted }) {
    this.#applyRecord(storeName, record, isDeleted);
    this.dispatchEvent("change");
  }

  setTitle(title) {
    if (summaries.has(this.id)) writeSummary({ ...summaries.get(this.id), title, isRenamed: true });
  }

  async deleteAll() {
    this.error = null;
    this.setDraftText("");
    await Promise.all(
      ["messages", "draftAttachments"].map((storeName) =>
        this.deleteRecords(storeName, [...this[storeName].values()]),
      ),
    );
    storage.retryFailedWrites();
  }

  #applyRecord(storeName, record, isDeleted = false) {
    applyChange(this[storeName], record, isDeleted);
    this.#lastPosition = Math.max(this.#lastPosition, record.position);
  }

  #writeRecords(storeName, records, isDeleted) {
    const writes = records.map((record) => {
      this.#applyRecord(storeName, record, isDeleted);
      return storage.writeRecord(storeName, record, isDeleted);
    });
    this.#updateSummary();
    this.dispatchEvent("change");
    return Promise.all(writes);
  }

  /** A conversation is listed while it has a message or a draft. */
  #updateSummary() {
    const previous = summaries.get(this.id);
    const [firstMessage] = sortByPosition(this.messages);
    const { text, attachments } = firstMessage
      ? getContent(firstMessage)
      : { text: this.#draftText, attachments: sortByPosition(this.draftAttachments) };
    const source = (text.trim() || attachments?.[0]?.file.name) ?? "";
    if (!source && !firstMessage) {
      if (previous) writeSummary(previous, true);
      return;
    }
    const excerpt = source.slice(0, MAX_TITLE_LENGTH).toWellFormed().replace(/\s+/g, " ");
    const defaultTitle = firstMessage ? excerpt : `Draft: ${excerpt}`;
    const title = previous?.isRenamed ? previous.title : defaultTitle;
    const updatedAt = this.#lastPosition || Date.now();
    if (title !== previous?.title || this.#lastPosition > previous.updatedAt) {
      writeSummary({ ...previous, id: this.id, title, updatedAt });
    }
  }
}

/** Returns the id of a new conversation, which loads without reading the database. */
export function createConversation() {
  const id = storage.generateId();
  conversationPromises.set(id, Promise.resolve(new Conversation(id, [], [])));
  return id;
}

/** Returns the conversation with `id`, which is empty if none is stored. */
export function loadConversation(id) {
  if (!conversationPromises.has(id)) {
    const reads = ["messages", "draftAttachments"].map((name) => storage.readRecords(name, id));
    const promise = Promise.all(reads).then((records) => new Conversation(id, ...records));
    conversationPromises.set(id, promise);
  }
  return conversationPromises.get(id);
}

storage.watchOtherTabs(async (change) => {
  if (change.storeName === "conversations") applySummaryChange(change.record, change.isDeleted);
  else (await conversationPromises.get(change.record.conversationId))?.applyRemoteChange(change);
});
