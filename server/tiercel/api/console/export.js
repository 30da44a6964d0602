// Downloads conversations as Markdown or JSON.

import { getContent, loadConversation, sortByPosition } from "./conversation.js";
import { createElement } from "./dom.js";
import { formatMessages } from "./request.js";

const MAX_FILE_NAME_LENGTH = 50;

function formatMarkdown({ title }, messages) {
  const sections = messages.map((message) => {
    const { text, reasoning, model, attachments = [] } = getContent(message);
    const paragraphs = [
      message.role === "user" ? "## User" : `## Assistant (${model})`,
      ...attachments.map(({ file }) => `Attachment: ${file.name}`),
      reasoning && reasoning.replace(/^/gm, "> "),
      text,
    ];
    return paragraphs.filter(Boolean).join("\n\n");
  });
  return `${[`# ${title}`, ...sections].join("\n\n")}\n`;
}

function readDataUrl(file) {
  const { promise, resolve, reject } = Promise.withResolvers();
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result);
  reader.onerror = () => reject(reader.error);
  reader.readAsDataURL(file);
  return promise;
}

/** Returns one line of JSON. Files are inline, so `messages` is valid in any later request. */
async function formatJsonLine({ title, updatedAt }, messages) {
  const dataUrls = new Map(); // by attachment id
  for (const { id, file } of messages.flatMap((message) => getContent(message).attachments ?? [])) {
    dataUrls.set(id, await readDataUrl(file));
  }
  const createInlinePart = ({ id, file }) => ({
    type: "file",
    file: { filename: file.name, file_data: dataUrls.get(id) },
  });
  const fields = {
    title,
    updated_at: new Date(updatedAt),
    messages: formatMessages(messages, createInlinePart),
  };
  return `${JSON.stringify(fields)}\n`;
}

/** `format` is "markdown" or "json". Several conversations in JSON become a JSON Lines file. */
export async function exportConversations(summaries, format) {
  const parts = [];
  for (const summary of summaries) {
    const messages = sortByPosition((await loadConversation(summary.id)).messages);
    if (format === "json") parts.push(await formatJsonLine(summary, messages));
    else parts.push(parts.length ? "\n" : "", formatMarkdown(summary, messages));
  }
  const isSingle = summaries.length === 1;
  const stem = isSingle
    ? summaries[0].title.slice(0, MAX_FILE_NAME_LENGTH)
    : "tiercel-conversations";
  const extension = format === "json" ? (isSingle ? "json" : "jsonl") : "md";
  const href = URL.createObjectURL(new Blob(parts));
  Object.assign(createElement("a", ""), { href, download: `${stem}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
