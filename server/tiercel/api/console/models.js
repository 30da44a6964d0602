// The model selector, and the list of models with their load state.

import { createElement, getElement, patchChildren, setText } from "./dom.js";
import { readValue, writeValue } from "./storage.js";

const STATE_LABELS = {
  loaded: "Loaded",
  loading: "Loading",
  unloaded: "Not loaded",
  failed: "Failed",
};
const STAGE_LABELS = {
  queued: "Waiting to load",
  packing: "Packing weights",
  reading: "Reading weights",
  starting: "Starting",
};

const selector = getElement("model");
/** Dispatches "change" when the models or the selection change. */
export const modelEvents = new EventTarget();

let models = []; // null if the key may not use models
let isConnected = false;
let selectedName = readValue("setting/model") ?? "";
let isSelectionStored = selectedName !== "";

const listChatModels = () => models?.filter(({ task }) => task === "chat") ?? [];

export const getSelectedModelName = () => selectedName;
export const findModel = (name) => listChatModels().find(({ id }) => id === name);

/** From then on, the selection persists even while the server does not list that model. */
export function storeSelectedModel() {
  isSelectionStored = true;
  writeValue("setting/model", selectedName);
}

/** Returns why the selected model cannot chat, or "". */
export function getUnavailableReason() {
  if (findModel(selectedName) || !isConnected) return "";
  if (!models) return "A metrics key shows the charts, and cannot chat.";
  if (!models.length) return "No model is ready yet.";
  if (!listChatModels().length) return "No served model supports chat.";
  return `${selectedName} is not available. Wait for it, or select another model.`;
}

export function formatLoadState({ state, load_stage: stage, load_progress: progress }) {
  const label = STAGE_LABELS[stage] ?? STATE_LABELS[state];
  return progress === null ? label : `${label}, ${Math.round(100 * progress)}%`;
}

export function createLoadProgress(model) {
  const bar = Object.assign(createElement("progress", ""), { ariaLabel: `Loading ${model.id}` });
  if (model.load_progress !== null) bar.value = model.load_progress;
  return bar;
}

function createListItem(model) {
  const name = Object.assign(createElement("span", "name", model.id), { title: model.id });
  const item = createElement(
    "li",
    model.state,
    name,
    createElement("small", "", formatLoadState(model)),
  );
  if (model.state === "loading") item.append(createLoadProgress(model));
  if (model.load_error) item.append(createElement("p", "error", model.load_error));
  return item;
}

function createOptionGroups() {
  const groups = Object.groupBy(listChatModels(), ({ state }) =>
    state === "loaded" ? STATE_LABELS.loaded : STATE_LABELS.unloaded,
  );
  if (selectedName && !findModel(selectedName)) groups.Unavailable = [{ id: selectedName }];
  return Object.keys(groups)
    .sort()
    .map((label) => {
      const options = groups[label].map(({ id }) => new Option(id, id));
      return Object.assign(createElement("optgroup", "", ...options), { label });
    });
}

function renderModels() {
  patchChildren(selector, createOptionGroups());
  // An assignment on every poll would reset the highlighted option of an open list.
  if (selector.value !== selectedName) selector.value = selectedName;
  patchChildren(getElement("models"), isConnected && models ? models.map(createListItem) : []);
  const model = isConnected && findModel(selectedName);
  setText(
    getElement("model-state"),
    model && model.state !== "loaded" ? formatLoadState(model) : "",
  );
  modelEvents.dispatchEvent(new Event("change"));
}

export function setModels(listedModels) {
  [models, isConnected] = [listedModels, true];
  if (!isSelectionStored && !findModel(selectedName)) {
    const chatModels = listChatModels();
    selectedName = (chatModels.find(({ state }) => state === "loaded") ?? chatModels[0])?.id ?? "";
  }
  renderModels();
}

/** Hides the load states, which are unknown while the server does not respond. */
export function markModelsStale() {
  isConnected = false;
  renderModels();
}

selector.onchange = () => {
  selectedName = selector.value;
  storeSelectedModel();
  renderModels();
};
renderModels();
