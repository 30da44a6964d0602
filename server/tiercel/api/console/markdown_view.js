// Displays Markdown that grows while it streams. Only its last blocks are parsed again.

import { createElement, patchChildren } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

// The last block can still merge into the one before it: "2" after a list may become "2. item".
const OPEN_BLOCK_COUNT = 2;

export class MarkdownView {
  #text = "";
  #isStreaming = false;
  #closedLength = 0; // the length of the prefix of `#text` whose blocks cannot change
  #lastClosedBlock = null;

  constructor(className) {
    this.node = createElement("div", `markdown ${className}`);
  }

  setText(text, isStreaming) {
    if (text === this.#text && isStreaming === this.#isStreaming) return;
    // The complete text is parsed once more as a whole, to resolve link reference definitions.
    if (!isStreaming || !text.startsWith(this.#text)) {
      [this.#closedLength, this.#lastClosedBlock] = [0, null];
    }
    [this.#text, this.#isStreaming] = [text, isStreaming];
    const openText = text.slice(this.#closedLength);
    const { blocks, lineIndices } = renderMarkdown(openText);
    const getFirstOpenBlock = () =>
      this.#lastClosedBlock ? this.#lastClosedBlock.nextSibling : this.node.firstChild;
    patchChildren(this.node, blocks, getFirstOpenBlock());

    const closedCount = blocks.length - OPEN_BLOCK_COUNT;
    if (!isStreaming || closedCount <= 0) return;
    for (let index = 0; index < closedCount; index++) this.#lastClosedBlock = getFirstOpenBlock();
    const lineBreaks = [...openText.matchAll(/\r\n?|\n/g)];
    const lastClosedBreak = lineBreaks[lineIndices[closedCount] - 1];
    this.#closedLength += lastClosedBreak.index + lastClosedBreak[0].length;
  }
}
