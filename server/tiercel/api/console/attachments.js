// The attachments of drafts. Each is stored in the browser, and uploaded as soon as it is added.

import * as api from "./api.js";

// These statuses reject the file itself. After any other failure, Send retries the upload.
const REJECTION_STATUSES = [400, 413, 415];

const uploadControllers = new Map(); // by attachment id

export const isUploading = ({ id }) => uploadControllers.has(id);

async function uploadAttachment(conversation, attachment) {
  const controller = new AbortController();
  uploadControllers.set(attachment.id, controller);
  conversation.saveRecords("draftAttachments", [attachment]);
  try {
    const fileId = await api
      .uploadFile(attachment.file, controller.signal)
      .finally(() => uploadControllers.delete(attachment.id));
    if (conversation.draftAttachments.has(attachment.id)) {
      conversation.saveRecords("draftAttachments", [{ ...attachment, fileId }]);
    }
  } catch (error) {
    if (controller.signal.aborted) return;
    if (REJECTION_STATUSES.includes(error.status)) {
      conversation.deleteRecords("draftAttachments", [attachment]);
    }
    conversation.setError(error);
  }
}

export function addAttachments(conversation, files) {
  conversation.setError(null);
  for (const file of files) {
    uploadAttachment(conversation, { ...conversation.createRecord(), file, fileId: null });
  }
}

/** Cancels the upload of `attachment`, or deletes its uploaded file. */
export function releaseUpload({ id, fileId }) {
  uploadControllers.get(id)?.abort();
  if (fileId) api.deleteFile(fileId);
}
