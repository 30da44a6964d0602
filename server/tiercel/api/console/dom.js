// DOM helpers. They build nodes and text, and never parse a string as markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export function createSvgElement(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// Paths in a 20 by 20 view box.
const ICON_PATHS = {
  check: "M4 10.5l4 4 8-9",
  close: "M5 5l10 10M15 5L5 15",
  copy: "M7.5 7.5h9v9h-9zM4 12.5h-.5v-9h9V4",
  download: "M10 3v10M6 9l4 4 4-4M4 17h12",
  edit: "M3.5 16.5l1-4 9-9 3 3-9 9zM11.5 5.5l3 3",
  next: "M8 5l5 5-5 5",
  previous: "M12 5l-5 5 5 5",
  refresh: "M16 11a6 6 0 1 1-1.5-5L16 7.5M16 3.5v4h-4",
  trash: "M3.5 5.5h13M8 5V3h4v2M5.5 6l.5 11h8l.5-11M8.5 9v5M11.5 9v5",
};

export function createIcon(name) {
  const icon = createSvgElement("svg", {
    viewBox: "0 0 20 20",
    class: "icon",
    "aria-hidden": true,
  });
  icon.append(createSvgElement("path", { d: ICON_PATHS[name] }));
  return icon;
}

/** Returns a button without a listener. An ancestor handles `action` with `handleActions`. */
export function createButton(action, label, iconName) {
  const button = iconName
    ? Object.assign(createElement("button", "icon-button", createIcon(iconName)), {
        title: label,
        ariaLabel: label,
      })
    : createElement("button", "", label);
  button.type = "button";
  button.dataset.action = action;
  return button;
}

/** Calls `handlers[action]` with the button, for each click on an action button in `container`. */
export function handleActions(container, handlers) {
  container.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-action]");
    handlers[button?.dataset.action]?.(button);
  });
}

/**
 * Makes the children of `parent`, from `firstChild` on, equal to `newNodes`. Existing nodes are
 * reused, which preserves focus, text selection and scroll offsets. Listeners are not copied.
 */
export function patchChildren(parent, newNodes, firstChild = parent.firstChild) {
  let oldNode = firstChild;
  for (const newNode of [...newNodes]) {
    const nextNode = oldNode?.nextSibling;
    if (oldNode) patchNode(oldNode, newNode);
    else parent.append(newNode);
    oldNode = nextNode;
  }
  while (oldNode) {
    const nextNode = oldNode.nextSibling;
    oldNode.remove();
    oldNode = nextNode;
  }
}

function patchNode(oldNode, newNode) {
  if (oldNode.isEqualNode(newNode)) return;
  if (oldNode instanceof Text && newNode instanceof Text && newNode.data.startsWith(oldNode.data)) {
    oldNode.appendData(newNode.data.slice(oldNode.length));
  } else if (oldNode.cloneNode().isEqualNode(newNode.cloneNode())) {
    patchChildren(oldNode, newNode.childNodes);
  } else {
    oldNode.replaceWith(newNode);
  }
}

/** Makes `nodes` the children of `parent`. A node that is already in order is not moved. */
export function arrangeChildren(parent, nodes) {
  const retainedNodes = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!retainedNodes.has(child)) child.remove();
  let nextNode = parent.firstChild;
  for (const node of nodes) {
    if (node === nextNode) nextNode = node.nextSibling;
    else parent.insertBefore(node, nextNode);
  }
}

/** Skips an unchanged text, which a screen reader would otherwise announce again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Opens a dialog. Resolves to the value of its submit button, or to "" if it is dismissed. */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

const numberFormat = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const formatNumber = (value) => numberFormat.format(Math.round(value * 10) / 10);
