// The current conversation, which the URL's fragment identifies, and the commands that change it.

import { ConnectionError } from "./api.js";
import { showCode } from "./code.js";
import { Composer } from "./composer.js";
import {
  conversationEvents,
  createConversation,
  getReplyId,
  loadConversation,
  sortByPosition,
} from "./conversation.js";
import { renderConversationList } from "./conversation_list.js";
import { getElement } from "./dom.js";
import { generateReply } from "./generation.js";
import { MessageList } from "./message_list.js";
import { findModel, getSelectedModelName, modelEvents, storeSelectedModel } from "./models.js";
import { formatMessages } from "./request.js";
import { buildRequest, findSettingsError } from "./settings.js";

const MIN_ERROR_AGE_MS = 5000;

const [undoButton, trimButton] = ["undo", "trim-context"].map(getElement);

let conversation, messageList, composer;
let removedMessages = []; // Undo's stack, with an array of messages for each removal

const listUserMessages = () =>
  sortByPosition(conversation.messages).filter(({ role }) => role === "user");

/** Returns whether a request can start. If not, shows the cause. */
function validateRequest() {
  let error = findSettingsError();
  if (!findModel(getSelectedModelName())) error = new Error("Select an available model first.");
  if (conversation.generation) error = new Error("Wait for the current reply, or stop it.");
  if (error) conversation.setError(error);
  return !error;
}

function startReply(userMessage) {
  storeSelectedModel();
  generateReply(conversation, userMessage);
}

function sendDraft() {
  if (!validateRequest()) return;
  removedMessages = [];
  startReply(conversation.addMessageFromDraft());
  messageList.scrollToBottom();
}

const commands = {
  updateContent(message, fields) {
    conversation.error = null;
    conversation.updateContent(message.id, fields);
  },

  /** `message` is a reply or its user message. */
  regenerateReply(message) {
    if (!validateRequest()) return;
    startReply(listUserMessages().findLast(({ position }) => position <= message.position));
    composer.focusInput();
  },

  /** Removing a user message also removes its reply. */
  removeMessage(message) {
    const reply = conversation.messages.get(getReplyId(message));
    const messages = reply ? [message, reply] : [message];
    removedMessages.push(messages);
    conversation.error = null;
    conversation.deleteRecords("messages", messages);
    undoButton.focus();
  },

  shiftVersion(message, offset) {
    const versionCount = message.versions.length;
    const versionIndex = (message.versionIndex + offset + versionCount) % versionCount;
    conversation.saveRecords("messages", [{ ...message, versionIndex }]);
  },
};

/** Returns the oldest turn's user message, if removing it may fix a full context. */
function findRemovableTurn() {
  const { error, messages } = conversation;
  if (error?.code !== "context_length_exceeded" || !messages.has(error.userMessageId)) return null;
  const [oldestMessage] = listUserMessages();
  return oldestMessage.id === error.userMessageId ? null : oldestMessage;
}

function renderChat() {
  // The composer's height determines the list's, so this can also move the list's bottom.
  messageList.followBottom(() => {
    composer.renderState();
    trimButton.hidden = !findRemovableTurn();
    getElement("undo-notice").hidden = !removedMessages.length;
  });
  messageList.renderMessages();
}

async function openConversation() {
  if (!location.hash) history.replaceState(null, "", `#${createConversation()}`);
  const fragment = location.hash;
  const loadedConversation = await loadConversation(fragment.slice(1));
  if (fragment !== location.hash) return; // A later navigation replaces this one.
  [conversation, removedMessages] = [loadedConversation, []];
  messageList?.cancelRender();
  composer = new Composer(conversation, sendDraft);
  messageList = new MessageList(conversation, commands);
  renderChat();
  renderConversationList();
  getElement("history").hidePopover();
  composer.focusInput();
}

export const focusComposer = () => composer.focusInput();

/** Clears an error that a successful poll makes obsolete. */
export function clearConnectionError(wasDisconnected) {
  const { error } = conversation;
  const isNetworkFailure = error instanceof ConnectionError;
  // The minimum age leaves time to read about a failure that no poll has noticed.
  const isObsolete = wasDisconnected
    ? isNetworkFailure || error?.status === 401 || error?.status >= 500
    : isNetworkFailure && performance.now() - error.time > MIN_ERROR_AGE_MS;
  if (isObsolete) conversation.setError(null);
}

await openConversation();
addEventListener("hashchange", openConversation);
conversationEvents.addEventListener("change", ({ detail }) => {
  if (detail === conversation) renderChat();
});
conversationEvents.addEventListener("progress", ({ detail }) => {
  if (detail === conversation) messageList.scheduleReplyRender();
});
modelEvents.addEventListener("change", () => {
  composer.renderState();
  messageList.scheduleReplyRender(); // A waiting reply shows its model's load progress.
});

getElement("new-chat").onclick = () => {
  history.pushState(null, "", `#${createConversation()}`);
  openConversation();
};
undoButton.onclick = () => {
  // A reply that was generated since the removal has the same id, and stays as another version.
  const addNewVersions = (message) => ({
    ...message,
    versions: [...message.versions, ...(conversation.messages.get(message.id)?.versions ?? [])],
  });
  conversation.saveRecords("messages", removedMessages.pop().map(addNewVersions));
  if (!removedMessages.length) composer.focusInput();
};
trimButton.onclick = () => {
  const userMessage = conversation.messages.get(conversation.error.userMessageId);
  commands.removeMessage(findRemovableTurn());
  commands.regenerateReply(userMessage);
};
getElement("show-code").onclick = () => {
  const messages = sortByPosition(conversation.messages);
  const attachments = sortByPosition(conversation.draftAttachments);
  const text =
    conversation.draftText.trim() || (messages.length || attachments.length ? "" : "Hello");
  const draft = { text, attachments: attachments.filter(({ fileId }) => fileId) };
  const formattedMessages = formatMessages([
    ...messages,
    { role: "user", versions: [draft], versionIndex: 0 },
  ]);
  // Without a draft, the code repeats the last request.
  if (formattedMessages.at(-1)?.role === "assistant") formattedMessages.pop();
  showCode(buildRequest(formattedMessages));
};
