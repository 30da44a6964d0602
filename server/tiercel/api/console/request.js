// Converts stored messages to the `messages` of a Chat Completions request.

import { getContent } from "./conversation.js";

const createFileIdPart = ({ fileId }) => ({ type: "file", file: { file_id: fileId } });

/**
 * `createFilePart` converts an attachment to a content part. Empty replies are omitted, and
 * consecutive user messages are merged, because many chat templates require alternating roles.
 */
export function formatMessages(messages, createFilePart = createFileIdPart) {
  const merged = [];
  for (const message of messages) {
    const { text, attachments = [] } = getContent(message);
    if (!text && !attachments.length) continue;
    if (merged.at(-1)?.role !== message.role) {
      merged.push({ role: message.role, texts: [], parts: [] });
    }
    if (text) merged.at(-1).texts.push(text);
    merged.at(-1).parts.push(...attachments.map(createFilePart));
  }
  return merged.map(({ role, texts, parts }) => {
    const text = texts.join("\n\n");
    if (!parts.length) return { role, content: text };
    return { role, content: text ? [...parts, { type: "text", text }] : parts };
  });
}
