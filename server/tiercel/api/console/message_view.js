// Displays one message, with its statistics, its buttons and its editor.

import { createAttachmentItem } from "./attachment_view.js";
import { copyText } from "./clipboard.js";
import { getContent } from "./conversation.js";
import {
  createButton,
  createElement,
  formatNumber,
  handleActions,
  patchChildren,
  setText,
} from "./dom.js";
import { MarkdownView } from "./markdown_view.js";
import { createLoadProgress, findModel, formatLoadState } from "./models.js";

const STATUS_LABELS = {
  streaming: "incomplete", // A reload interrupted the reply, or another tab is streaming it.
  stopped: "stopped",
  failed: "failed",
  length: "reached the token limit",
};

/** On a touch screen, Enter inserts a line break, since there is no Shift-Enter. */
export const isSubmitKey = (event) =>
  event.key === "Enter" &&
  !event.shiftKey &&
  !event.isComposing &&
  !matchMedia("(pointer: coarse)").matches;

function createStatistics({ model: modelName, statistics, status }, isStreaming) {
  if (!statistics) {
    const model = findModel(modelName);
    if (model?.state !== "loading") return ["Waiting for the first token"];
    return [`${modelName}: ${formatLoadState(model)}`, createLoadProgress(model)];
  }
  const { tokensPerSecond, tokenCount, promptTokenCount, firstTokenMs } = statistics;
  const labels = [
    modelName,
    `${formatNumber(tokensPerSecond)} tok/s`,
    `${tokenCount} ${tokenCount === 1 ? "token" : "tokens"}`,
    promptTokenCount && `${promptTokenCount} in the prompt`,
    `first after ${Math.round(firstTokenMs)} ms`,
    !isStreaming && STATUS_LABELS[status],
  ];
  return [labels.filter(Boolean).join(" · ")];
}

function createVersionSelector({ versions, versionIndex }) {
  if (versions.length < 2) return [];
  return [
    createButton("showPreviousVersion", "Previous version", "previous"),
    createElement("span", "version", `${versionIndex + 1}/${versions.length}`),
    createButton("showNextVersion", "Next version", "next"),
  ];
}

export class MessageView {
  #message = null;
  #state = {};
  #commands;
  #attachmentList = createElement("ul", "files");
  #userText = createElement("p", "text");
  #reasoningView = new MarkdownView("reasoning");
  #reasoningSummary = createElement("summary", "");
  #reasoningDetails = createElement(
    "details",
    "",
    this.#reasoningSummary,
    this.#reasoningView.node,
  );
  #answerView = new MarkdownView("answer");
  #statistics = createElement("span", "statistics");
  #buttons = createElement("span", "actions");
  #body = createElement("div", "body");
  #footer = createElement("footer", "", this.#buttons, this.#statistics);

  /** `commands` has the functions that change the conversation. Each takes the message first. */
  constructor(role, commands) {
    this.#commands = commands;
    if (role === "user") this.#body.append(this.#attachmentList, this.#userText);
    else this.#body.append(this.#reasoningDetails, this.#answerView.node);
    this.node = createElement("article", role, this.#body, this.#footer);
    this.#reasoningDetails.ontoggle = () => this.#renderReasoning();
    handleActions(this.node, {
      copyCode: (button) =>
        copyText(button.closest(".code-block").querySelector("code").textContent, button),
      copyMessage: (button) => copyText(getContent(this.#message).text, button),
      editMessage: () => this.#openEditor(),
      regenerateReply: () => commands.regenerateReply(this.#message),
      removeMessage: () => commands.removeMessage(this.#message),
      showPreviousVersion: () => commands.shiftVersion(this.#message, -1),
      showNextVersion: () => commands.shiftVersion(this.#message, 1),
    });
  }

  get isStreaming() {
    return this.#state.isStreaming;
  }

  /** `state` is {isStreaming, isUnanswered}. */
  renderMessage(message, state) {
    const isStateEqual = Object.keys(state).every((name) => state[name] === this.#state[name]);
    if (message === this.#message && isStateEqual) return;
    [this.#message, this.#state] = [message, state];
    const content = getContent(message);
    if (message.role === "user") {
      const items = content.attachments.map((attachment) => createAttachmentItem(attachment));
      this.#attachmentList.replaceChildren(...items);
      setText(this.#userText, content.text);
    } else {
      this.node.ariaBusy = state.isStreaming;
      this.#renderReasoning();
      this.#answerView.setText(content.text, content.status === "streaming");
      const statistics = createElement("span", "", ...createStatistics(content, state.isStreaming));
      patchChildren(this.#statistics, statistics.childNodes);
    }
    patchChildren(this.#buttons, state.isStreaming ? [] : this.#createButtons());
  }

  #createButtons() {
    const isUser = this.#message.role === "user";
    const noun = isUser ? "turn" : "reply";
    return [
      ...createVersionSelector(this.#message),
      createButton("copyMessage", "Copy text", "copy"),
      createButton("editMessage", isUser ? "Edit prompt" : "Edit reply", "edit"),
      ...(isUser ? [] : [createButton("regenerateReply", "Regenerate", "refresh")]),
      createButton("removeMessage", `Remove ${noun}`, "trash"),
      ...(this.#state.isUnanswered ? [createButton("regenerateReply", "Retry")] : []),
    ];
  }

  /** Collapsed reasoning is not parsed. */
  #renderReasoning() {
    const { reasoning, text, status } = getContent(this.#message);
    this.#reasoningDetails.hidden = !reasoning;
    setText(this.#reasoningSummary, this.#state.isStreaming && !text ? "Reasoning…" : "Reasoning");
    if (this.#reasoningDetails.open) this.#reasoningView.setText(reasoning, status === "streaming");
  }

  #openEditor() {
    const isUser = this.#message.role === "user";
    // A regeneration can select another version while the editor is open.
    const version = getContent(this.#message);
    let { attachments } = version;
    const input = Object.assign(createElement("textarea", ""), {
      value: version.text,
      ariaLabel: "Edited text",
    });
    const attachmentList = createElement("ul", "files");
    const renderAttachments = () =>
      attachmentList.replaceChildren(
        ...(attachments ?? []).map((item) => createAttachmentItem(item, { isRemovable: true })),
      );
    const buttons = [createButton("cancelEdit", "Cancel"), createButton("saveEdit", "Save")];
    if (isUser) buttons.push(createButton("saveAndRegenerate", "Save and regenerate"));
    buttons.at(-1).className = "primary";
    const editor = createElement(
      "div",
      "editor",
      attachmentList,
      input,
      createElement("div", "row", ...buttons),
    );

    const closeEditor = () => {
      editor.replaceWith(this.#body, this.#footer);
      this.#buttons.querySelector("[data-action=editMessage]")?.focus();
    };
    const saveEdit = () => {
      input.required = !attachments?.length;
      input.value = input.value.trim();
      if (!input.reportValidity()) return false;
      this.#commands.updateContent(this.#message, { ...version, text: input.value, attachments });
      closeEditor();
      return true;
    };
    handleActions(editor, {
      cancelEdit: closeEditor,
      saveEdit,
      saveAndRegenerate: () => saveEdit() && this.#commands.regenerateReply(this.#message),
      removeAttachment: (button) => {
        attachments = attachments.filter(({ id }) => id !== button.value);
        renderAttachments();
        input.focus();
      },
    });
    editor.onkeydown = (event) => {
      if (event.key === "Escape") closeEditor();
      else if (event.target === input && isSubmitKey(event)) buttons.at(-1).click();
      else return;
      event.preventDefault();
    };
    renderAttachments();
    this.node.replaceChildren(editor);
    input.focus();
  }
}
