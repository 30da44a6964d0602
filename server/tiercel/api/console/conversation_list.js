// The list of stored conversations, with search, rename, export and delete.

import { releaseUpload } from "./attachments.js";
import { conversationEvents, getContent, loadConversation, summaries } from "./conversation.js";
import {
  arrangeChildren,
  createButton,
  createElement,
  getElement,
  handleActions,
  setText,
  showDialog,
} from "./dom.js";
import { exportConversations } from "./export.js";

const [list, searchInput, exportAllButton] = ["conversations", "search", "export-all"].map(
  getElement,
);

const listItems = new WeakMap(); // by summary

const listSummaries = () => [...summaries.values()].sort((a, b) => b.updatedAt - a.updatedAt);
const getCurrentId = () => location.hash.slice(1);
const getSummary = (button) => summaries.get(button.closest("li").dataset.id);

function createListItem({ id, title }) {
  const link = Object.assign(createElement("a", "", title), { href: `#${id}`, title });
  const item = createElement(
    "li",
    "",
    link,
    createButton("renameConversation", "Rename", "edit"),
    createButton("exportConversation", "Export", "download"),
    createButton("deleteConversation", "Delete", "trash"),
  );
  item.dataset.id = id;
  return item;
}

function getListItem(summary) {
  if (!listItems.has(summary)) listItems.set(summary, createListItem(summary));
  const item = listItems.get(summary);
  item.firstChild.ariaCurrent = summary.id === getCurrentId() ? "page" : null;
  return item;
}

export function renderConversationList() {
  const query = searchInput.value.trim().toLowerCase();
  const matches = listSummaries().filter(({ title }) => title.toLowerCase().includes(query));
  arrangeChildren(list, matches.map(getListItem));
  list.dataset.placeholder = query
    ? "No title matches."
    : "Conversations are stored in this browser.";
  exportAllButton.hidden = !summaries.size;
  const title = summaries.get(getCurrentId())?.title;
  document.title = title ? `${title} · Tiercel` : "Tiercel";
}

async function promptForExport(selectedSummaries) {
  const format = await showDialog(getElement("export-dialog"));
  if (format) await exportConversations(selectedSummaries, format);
}

async function renameConversation({ id, title }) {
  const input = getElement("title");
  input.value = title;
  input.select();
  if (!(await showDialog(getElement("rename-dialog")))) return;
  (await loadConversation(id)).setTitle(input.value.trim());
  listItems.get(summaries.get(id))?.firstChild.focus();
}

async function deleteConversation({ id, title }) {
  setText(getElement("delete-name"), title);
  if (!(await showDialog(getElement("delete-dialog")))) return;
  const conversation = await loadConversation(id);
  const contents = [...conversation.messages.values()].map(getContent);
  contents.flatMap(({ attachments = [] }) => attachments).forEach(releaseUpload);
  conversation.draftAttachments.forEach(releaseUpload);
  if (id === getCurrentId()) getElement("new-chat").click();
  else getElement("new-chat").focus();
  await conversation.deleteAll();
}

handleActions(list, {
  renameConversation: (button) => renameConversation(getSummary(button)),
  exportConversation: (button) => promptForExport([getSummary(button)]),
  deleteConversation: (button) => deleteConversation(getSummary(button)),
});
list.onclick = ({ target }) => target.closest("a") && getElement("history").hidePopover();
exportAllButton.onclick = () => promptForExport(listSummaries());
searchInput.oninput = renderConversationList;
conversationEvents.addEventListener("list", renderConversationList);
