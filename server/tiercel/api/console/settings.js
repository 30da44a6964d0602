// The settings form, whose fields are stored as they change.

import { getElement } from "./dom.js";
import { getSelectedModelName } from "./models.js";
import { readValue, writeValue } from "./storage.js";

const form = getElement("settings");
const fields = [...form.querySelectorAll("[name]")];

/** Returns a request with `messages` after the system prompt. Empty settings are omitted. */
export function buildRequest(messages) {
  const system = form.system.value.trim();
  const parameters = fields
    .filter((field) => field !== form.system && field.value !== "")
    .map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]);
  return {
    model: getSelectedModelName(),
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries(parameters),
  };
}

/** Returns an Error for the first invalid field, which may be in a closed drawer, or null. */
export function findSettingsError() {
  const field = fields.find(({ validity }) => !validity.valid);
  if (!field) return null;
  return new Error(`${field.labels[0].textContent.trim()}: ${field.validationMessage}`);
}

for (const field of fields) field.value = readValue(`setting/${field.name}`, field.value);
form.oninput = ({ target }) => writeValue(`setting/${target.name}`, target.value);
form.onsubmit = (event) => event.preventDefault();
