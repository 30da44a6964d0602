// Converts Markdown to DOM nodes. The Content Security Policy forbids parsing strings as HTML, so
// elements are created from the parser's tokens, and DOMPurify then checks the finished tree.

import { createButton, createElement } from "./dom.js";
import { DOMPurify, highlighter, MarkdownIt } from "./vendor/libraries.js";

const MAX_HIGHLIGHT_LENGTH = 30_000; // characters; some grammars take superlinear time
const LINK_PATTERN = /^(?:https?:\/\/|mailto:)/i;
const HTML_ESCAPES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };

// With `html: false`, HTML in the source becomes text tokens.
const parser = new MarkdownIt({ html: false, linkify: true });
parser.validateLink = (url) => LINK_PATTERN.test(url);

DOMPurify.setConfig({
  IN_PLACE: true,
  TRUSTED_TYPES_POLICY: null,
  ALLOWED_TAGS: [
    ...[
      "p",
      "h1",
      "h2",
      "h3",
      "h4",
      "h5",
      "h6",
      "blockquote",
      "ul",
      "ol",
      "li",
      "hr",
      "pre",
      "div",
    ],
    ...[
      "table",
      "thead",
      "tbody",
      "tr",
      "th",
      "td",
      "a",
      "em",
      "strong",
      "s",
      "code",
      "br",
      "span",
    ],
  ],
  ALLOWED_ATTR: ["href", "class", "start"],
  ADD_URI_SAFE_ATTR: ["start"],
  ALLOWED_URI_REGEXP: LINK_PATTERN,
});

/** highlight.js returns a string that has only `span` tags and escaped text. */
function createHighlightedCode(source, language) {
  if (source.length > MAX_HIGHLIGHT_LENGTH || !highlighter.getLanguage(language)) {
    return createElement("code", "", source);
  }
  const html = highlighter.highlight(source, { language, ignoreIllegals: true }).value;
  const openElements = [createElement("code", "")];
  for (const [, className, text] of html.matchAll(/<span class="([^"]*)">|<\/span>|([^<]+)/g)) {
    const parent = openElements.at(-1);
    if (text) parent.append(text.replace(/&[#\w]+;/g, (entity) => HTML_ESCAPES[entity]));
    else if (className) openElements.push(parent.appendChild(createElement("span", className)));
    else openElements.pop();
  }
  return openElements[0];
}

export function createCodeElement(source, language) {
  return createElement("pre", "", createHighlightedCode(source, language));
}

function createCodeBlock({ content, info }) {
  const [language] = info.trim().split(/\s/, 1);
  const header = createElement("div", "code-header", createElement("span", "", language));
  const code = createCodeElement(content.replace(/\n$/, ""), language);
  return createElement("div", "code-block", header, code);
}

/** An image becomes a link, because loading it would send a request that the model chose. */
function createImageLink(token, parent) {
  const label = `[Image: ${token.content || token.attrGet("src")}]`;
  if (parent.closest("a")) return label;
  return Object.assign(createElement("a", "", label), { href: token.attrGet("src") });
}

function createContainer(token) {
  const element = document.createElement(token.tag);
  for (const [name, value] of token.attrs ?? []) {
    // The parser's only style is a table cell's `text-align:VALUE`. Inline styles are forbidden.
    if (name === "style") element.className = `align-${value.split(":")[1]}`;
    else element.setAttribute(name, value);
  }
  return element;
}

function createLeaf(token, parent) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return createCodeBlock(token);
    case "code_inline":
      return createElement("code", "", token.content);
    case "image":
      return createImageLink(token, parent);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return document.createElement(token.tag);
    default:
      return token.content;
  }
}

function appendTokens(root, tokens) {
  let parent = root;
  for (const token of tokens) {
    if (token.hidden) continue; // the paragraph in an item of a tight list
    if (token.type === "inline") appendTokens(parent, token.children);
    else if (token.nesting > 0) parent = parent.appendChild(createContainer(token));
    else if (token.nesting < 0) parent = parent.parentNode;
    else parent.append(createLeaf(token, parent));
  }
}

/** Returns one element for each top-level block of `source`, and each block's first line index. */
export function renderMarkdown(source) {
  const [root, tokens] = [createElement("div", ""), parser.parse(source, {})];
  appendTokens(root, tokens);
  DOMPurify.sanitize(root);
  for (const link of root.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const header of root.querySelectorAll(".code-header")) {
    header.append(createButton("copyCode", "Copy code", "copy"));
  }
  const blockTokens = tokens.filter(({ level, nesting }) => level === 0 && nesting >= 0);
  return { blocks: [...root.children], lineIndices: blockTokens.map(({ map }) => map[0]) };
}
