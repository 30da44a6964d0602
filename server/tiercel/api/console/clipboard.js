// Copy buttons.

import { createIcon } from "./dom.js";

const CONFIRMATION_MS = 1500;

function writeClipboard(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // The Clipboard API is unavailable on a page loaded from another host over plain HTTP.
  const setData = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  document.addEventListener("copy", setData, { once: true });
  document.execCommand("copy");
}

/** Copies `text`, and briefly shows a confirmation in `button`. */
export async function copyText(text, button) {
  await writeClipboard(text);
  const hasIcon = button.classList.contains("icon-button");
  button.replaceChildren(hasIcon ? createIcon("check") : "Copied");
  setTimeout(() => button.replaceChildren(hasIcon ? createIcon("copy") : "Copy"), CONFIRMATION_MS);
}
