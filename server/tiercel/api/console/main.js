// The entry point: prompts for an API key if one is required, and polls for models and activity.

import * as api from "./api.js";
import { drawCharts, markChartsStale } from "./charts.js";
import { clearConnectionError, focusComposer } from "./chat.js";
import { setCaCertificate } from "./code.js";
import { getElement, handleActions, setText, showDialog } from "./dom.js";
import { markModelsStale, setModels } from "./models.js";

const POLL_INTERVAL_MS = 1000;

const [status, keyButton, keyInput] = ["status", "change-key", "key"].map(getElement);

let pollTimerId;
let pollCount = 0;

function showStatus(message, state) {
  setText(status, message);
  status.className = state;
  status.title = message;
}

async function promptForKey(errorMessage) {
  setText(getElement("key-error"), errorMessage);
  getElement("forget-key").hidden = !api.hasKey();
  const choice = await showDialog(getElement("key-dialog"));
  if (choice === "save") api.storeKey(keyInput.value.trim());
  if (choice === "forget") api.clearKey();
  keyInput.value = "";
  focusComposer();
  if (choice) pollServer();
}

function handleActivity(activity) {
  clearConnectionError(status.className === "down");
  showStatus("Connected", "up");
  keyButton.hidden = !api.hasKey();
  drawCharts(activity);
  setModels(activity.models);
  setCaCertificate(activity.ca_certificate);
}

function handlePollError(error) {
  markChartsStale();
  markModelsStale();
  if (error.status !== 401) {
    return showStatus(error.status ? error.message : "The server is not responding", "down");
  }
  const errorMessage = api.hasKey() ? error.message : "";
  api.clearKey();
  showStatus("API key required", "down");
  keyButton.hidden = false;
  promptForKey(errorMessage);
}

/** Polls now and then periodically, until the server rejects the key. */
async function pollServer() {
  clearTimeout(pollTimerId);
  const pollIndex = ++pollCount;
  if (!document.hidden) {
    const [{ value: activity, reason: error }] = await Promise.allSettled([api.readActivity()]);
    if (pollIndex !== pollCount) return; // The key changed, which started another poll.
    if (error) handlePollError(error);
    else handleActivity(activity);
    if (error?.status === 401) return;
  }
  pollTimerId = setTimeout(pollServer, POLL_INTERVAL_MS);
}

// These buttons do not submit their forms, so that Enter selects a dialog's primary button.
handleActions(document, { closeDialog: (button) => button.closest("dialog").close(button.value) });
keyButton.onclick = () => promptForKey("");
pollServer();
