// Streams the reply to one user message into its conversation, even while another one is shown.

import * as api from "./api.js";
import {
  conversationEvents,
  getContent,
  getReplyId,
  sortByPosition,
  withVersion,
} from "./conversation.js";
import { formatMessages } from "./request.js";
import { buildRequest } from "./settings.js";
import { generateId } from "./storage.js";

// A partial reply is stored periodically. The interval grows with the reply's duration, so the
// total number of bytes written stays linear in its length.
const MIN_CHECKPOINT_INTERVAL_MS = 500;
const CHECKPOINT_INTERVAL_FRACTION = 0.02;
const MIN_RATE_DURATION_MS = 20;

const activeGenerations = new Set();

class Generation {
  #conversation;
  #userMessage;
  #settingsRequest = buildRequest([]); // a snapshot; `messages` has only the system prompt
  #abortController = new AbortController();
  #version;
  #isStored = false;
  #startTime = performance.now();
  #firstTokenTime = null;
  #lastTokenTime = null;
  #nextCheckpointTime = 0;
  #tokenCount = 0; // The chunk count approximates it until the usage arrives.
  #promptTokenCount = null;

  constructor(conversation, userMessage) {
    this.#conversation = conversation;
    this.#userMessage = userMessage;
    const { model } = this.#settingsRequest;
    this.#version = { id: generateId(), text: "", reasoning: "", model, status: "streaming" };
  }

  /** The reply so far, as a new version of any earlier reply to the same user message. */
  get message() {
    const { conversationId, position } = this.#userMessage;
    const id = getReplyId(this.#userMessage);
    const reply = this.#conversation.messages.get(id) ?? {
      id,
      conversationId,
      role: "assistant",
      position: position + 0.5, // The positions of user messages differ by at least 1.
      versions: [],
    };
    return withVersion(reply, { ...this.#version, statistics: this.#getStatistics() });
  }

  /** Whether the user message or the partial reply was removed, in this tab or another. */
  get isOrphaned() {
    const { messages } = this.#conversation;
    const isReplyRemoved = this.#isStored && !messages.has(getReplyId(this.#userMessage));
    return isReplyRemoved || !messages.has(this.#userMessage.id);
  }

  abortRequest() {
    this.#abortController.abort();
  }

  /** Without a first token, nothing is stored, so an earlier reply stays selected. */
  saveReply() {
    if (this.#firstTokenTime === null || this.isOrphaned) return;
    this.#isStored = true;
    this.#conversation.saveRecords("messages", [this.message]);
  }

  /** Resolves to the request's error, or to null. */
  async runRequest() {
    try {
      await this.#streamWithUploads();
      if (this.#version.status === "streaming") this.#version.status = "complete";
      return null;
    } catch (error) {
      const isAborted = this.#abortController.signal.aborted;
      this.#version.status = isAborted ? "stopped" : "failed";
      return isAborted ? null : error;
    }
  }

  #listContextMessages() {
    return sortByPosition(this.#conversation.messages).filter(
      ({ position }) => position <= this.#userMessage.position,
    );
  }

  /** Uploads the stored copy of a file again if it has expired or belongs to another key. */
  async #streamWithUploads() {
    const uploadedIds = new Set(); // Each file is uploaded at most once, which bounds the retries.
    await this.#uploadAttachments(({ fileId }) => !fileId, uploadedIds);
    for (;;) {
      try {
        return await this.#streamReply();
      } catch (error) {
        if (error.code !== "file_not_found") throw error;
        const isMissing = ({ fileId }) =>
          error.message.includes(fileId) && !uploadedIds.has(fileId);
        if (!(await this.#uploadAttachments(isMissing, uploadedIds))) throw error;
      }
    }
  }

  /** Adds each new file id to `uploadedIds`. Returns whether any attachment needed an upload. */
  async #uploadAttachments(needsUpload, uploadedIds) {
    const previousCount = uploadedIds.size;
    for (const message of this.#listContextMessages()) {
      let { attachments = [] } = getContent(message);
      for (const [index, attachment] of attachments.entries()) {
        if (!needsUpload(attachment)) continue;
        const fileId = await api.uploadFile(attachment.file, this.#abortController.signal);
        uploadedIds.add(fileId);
        attachments = attachments.with(index, { ...attachment, fileId });
        this.#conversation.updateContent(message.id, { attachments });
      }
    }
    return uploadedIds.size > previousCount;
  }

  async #streamReply() {
    const contextMessages = formatMessages(this.#listContextMessages());
    const messages = [...this.#settingsRequest.messages, ...contextMessages];
    const request = { ...this.#settingsRequest, messages };
    for await (const chunk of api.streamChat(request, this.#abortController.signal)) {
      this.#addChunk(chunk);
      this.#conversation.dispatchEvent("progress");
      if (this.#lastTokenTime > this.#nextCheckpointTime) {
        const duration = this.#lastTokenTime - this.#firstTokenTime;
        const interval = MIN_CHECKPOINT_INTERVAL_MS + CHECKPOINT_INTERVAL_FRACTION * duration;
        this.#nextCheckpointTime = this.#lastTokenTime + interval;
        this.saveReply();
      }
    }
  }

  #addChunk({ choices: [choice], usage }) {
    const { content, reasoning } = choice?.delta ?? {};
    this.#version.text += content ?? "";
    this.#version.reasoning += reasoning ?? "";
    if (content || reasoning || (usage && this.#firstTokenTime === null)) {
      this.#lastTokenTime = performance.now();
      this.#firstTokenTime ??= this.#lastTokenTime;
      this.#tokenCount += 1;
    }
    if (usage) {
      this.#tokenCount = usage.completion_tokens;
      this.#promptTokenCount = usage.prompt_tokens;
    }
    if (choice?.finish_reason === "length") this.#version.status = "length";
  }

  #getStatistics() {
    if (this.#firstTokenTime === null) return null;
    // If all tokens arrived at once, compute the rate over the whole request instead.
    const [timedTokenCount, rateStartTime] =
      this.#lastTokenTime - this.#firstTokenTime > MIN_RATE_DURATION_MS
        ? [this.#tokenCount - 1, this.#firstTokenTime]
        : [this.#tokenCount, this.#startTime];
    return {
      tokensPerSecond: (1000 * timedTokenCount) / (this.#lastTokenTime - rateStartTime),
      tokenCount: this.#tokenCount,
      promptTokenCount: this.#promptTokenCount,
      firstTokenMs: this.#firstTokenTime - this.#startTime,
    };
  }
}

/** Replies to `userMessage`, with the messages up to it as the context. */
export async function generateReply(conversation, userMessage) {
  const generation = (conversation.generation = new Generation(conversation, userMessage));
  activeGenerations.add(generation);
  conversation.setError(null);
  const error = await generation.runRequest();
  activeGenerations.delete(generation);
  conversation.generation = null;
  generation.saveReply();
  conversation.setError(error && Object.assign(error, { userMessageId: userMessage.id }));
}

conversationEvents.addEventListener("change", ({ detail: { generation } }) => {
  if (generation?.isOrphaned) generation.abortRequest();
});
// Unlike `pagehide`, this event leaves time for an IndexedDB transaction to commit.
addEventListener("beforeunload", () => {
  for (const generation of activeGenerations) generation.saveReply();
});
