// The form under the conversation: the draft, its attachments, errors, Send and Stop.

import { createAttachmentItem, isImage } from "./attachment_view.js";
import { addAttachments, isUploading, releaseUpload } from "./attachments.js";
import { sortByPosition } from "./conversation.js";
import { getElement, setText } from "./dom.js";
import { isSubmitKey } from "./message_view.js";
import { findModel, getSelectedModelName, getUnavailableReason } from "./models.js";

const [form, input, fileInput] = ["composer", "message", "file"].map(getElement);
const [sendButton, stopButton, attachmentList] = ["send", "stop", "attachments"].map(getElement);

function getWarning(attachments) {
  const model = findModel(getSelectedModelName());
  if (!model) return getUnavailableReason();
  const hasImage = attachments.some(({ file }) => isImage(file));
  return hasImage && !model.input_modalities.includes("image")
    ? `${model.id} does not accept images. Select a vision model, or remove the image.`
    : "";
}

export class Composer {
  #conversation;
  #attachmentsKey = null; // identifies the rendered attachments

  constructor(conversation, sendDraft) {
    this.#conversation = conversation;
    input.value = conversation.draftText;
    input.disabled = false;
    input.oninput = () => conversation.setDraftText(input.value);
    input.onkeydown = (event) => {
      if (!isSubmitKey(event)) return;
      event.preventDefault();
      sendButton.click();
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      if (input.value.trim() || conversation.draftAttachments.size) sendDraft();
      input.value = conversation.draftText;
      this.focusInput();
    };
    // Stop never takes the position of Send, so a double click cannot hit both.
    stopButton.onclick = () => {
      conversation.generation?.abortRequest();
      this.focusInput();
    };
    this.#handleFiles();
  }

  focusInput() {
    input.focus();
  }

  renderState() {
    const { generation, error, draftAttachments } = this.#conversation;
    const attachments = sortByPosition(draftAttachments);
    const attachmentsKey = attachments.map((item) => `${item.id}:${isUploading(item)}`).join();
    if (attachmentsKey !== this.#attachmentsKey) {
      this.#attachmentsKey = attachmentsKey;
      attachmentList.replaceChildren(
        ...attachments.map((attachment) =>
          createAttachmentItem(attachment, {
            isRemovable: true,
            isUploading: isUploading(attachment),
          }),
        ),
      );
    }
    const hasModel = Boolean(findModel(getSelectedModelName()));
    sendButton.disabled = !hasModel || Boolean(generation) || attachments.some(isUploading);
    stopButton.hidden = !generation;
    getElement("show-code").disabled = !hasModel;
    setText(getElement("warning"), getWarning(attachments));
    setText(getElement("error"), error?.message ?? "");
  }

  #addFiles(event, files) {
    if (!files.length) return;
    event.preventDefault();
    addAttachments(this.#conversation, files);
    this.focusInput();
  }

  #handleFiles() {
    fileInput.onchange = (event) => {
      this.#addFiles(event, fileInput.files);
      fileInput.value = "";
    };
    document.ondrop = (event) => {
      form.classList.remove("drop-target");
      this.#addFiles(event, event.dataTransfer.files);
    };
    document.onpaste = (event) => {
      const { types, files } = event.clipboardData;
      // Office programs add a picture of the copied text, which is not what the user copied.
      const isRichText = types.includes("text/plain") && types.includes("text/html");
      if (!isRichText) this.#addFiles(event, files);
    };
    attachmentList.onclick = ({ target }) => {
      const attachment = this.#conversation.draftAttachments.get(target.closest("button")?.value);
      if (!attachment) return;
      releaseUpload(attachment);
      this.#conversation.deleteRecords("draftAttachments", [attachment]);
      this.focusInput();
    };
  }
}

getElement("attach").onclick = () => fileInput.click();
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  form.classList.add("drop-target");
};
document.ondragleave = () => form.classList.remove("drop-target");
document.addEventListener("keydown", (event) => {
  const hasOverlay = document.querySelector("dialog[open], :popover-open");
  if (event.key !== "Escape" || event.defaultPrevented || event.isComposing || hasOverlay) return;
  if (!stopButton.hidden) stopButton.click();
});
