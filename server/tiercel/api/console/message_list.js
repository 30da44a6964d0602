// The scrolling list of the current conversation's messages.

import { getReplyId, sortByPosition } from "./conversation.js";
import { arrangeChildren, getElement } from "./dom.js";
import { MessageView } from "./message_view.js";

const PAGE_SIZE = 100; // the number of messages that opening a conversation renders
const BOTTOM_MARGIN_PIXELS = 40;
// A render of a streaming reply is followed by a delay proportional to its duration. Rendering
// therefore takes a bounded fraction of the time, however long the reply's last block is.
const MIN_RENDER_DELAY_MS = 30;
const RENDER_DELAY_FACTOR = 4;

const [scroller, list, earlierButton] = ["scroller", "messages", "show-earlier"].map(getElement);

const isNearBottom = () =>
  scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < BOTTOM_MARGIN_PIXELS;
const formatScrollerSize = () => `${scroller.offsetWidth}x${scroller.offsetHeight}`;

// A rotation, an on-screen keyboard or a taller draft resizes the list, which stays at its bottom.
let [wasNearBottom, observedSize] = [true, ""];
scroller.onscroll = () => {
  // A resize can also cause a scroll event, which precedes the observer's callback.
  if (formatScrollerSize() === observedSize) wasNearBottom = isNearBottom();
};
new ResizeObserver(() => {
  observedSize = formatScrollerSize();
  if (wasNearBottom) scroller.scrollTop = scroller.scrollHeight;
}).observe(scroller);

export class MessageList {
  #conversation;
  #commands;
  #views = new Map(); // by message id
  #minPosition = Infinity; // Earlier messages are not rendered.
  #renderTimerId = null;
  #nextRenderTime = 0;

  constructor(conversation, commands) {
    [this.#conversation, this.#commands] = [conversation, commands];
    earlierButton.onclick = () => {
      const bottomOffset = scroller.scrollHeight - scroller.scrollTop;
      this.#showEarlierPage();
      scroller.scrollTop = scroller.scrollHeight - bottomOffset;
    };
    this.#showEarlierPage();
    this.scrollToBottom();
  }

  scrollToBottom() {
    wasNearBottom = true;
    scroller.scrollTop = scroller.scrollHeight;
  }

  cancelRender() {
    clearTimeout(this.#renderTimerId);
    this.#renderTimerId = null;
  }

  /** Renders the messages that changed, except for further text of a streaming reply. */
  renderMessages() {
    const messages = new Map(this.#conversation.messages);
    const reply = this.#conversation.generation?.message;
    if (reply) messages.set(reply.id, reply);
    const visibleMessages = sortByPosition(messages).filter(
      ({ position }) => position >= this.#minPosition,
    );
    if (messages.size && !visibleMessages.length) return this.#showEarlierPage();
    this.followBottom(() => {
      earlierButton.hidden = visibleMessages.length === messages.size;
      const previousViews = this.#views;
      this.#views = new Map();
      for (const message of visibleMessages) {
        const view = previousViews.get(message.id) ?? new MessageView(message.role, this.#commands);
        this.#views.set(message.id, view);
        const isStreaming = message === reply;
        if (isStreaming && view.isStreaming) continue;
        const isUnanswered = message.role === "user" && !messages.has(getReplyId(message));
        view.renderMessage(message, { isStreaming, isUnanswered });
      }
      arrangeChildren(
        list,
        Array.from(this.#views.values(), ({ node }) => node),
      );
    });
  }

  /** Schedules a render of the streaming reply alone. */
  scheduleReplyRender() {
    this.#renderTimerId ??= setTimeout(() => {
      this.#renderTimerId = null;
      const reply = this.#conversation.generation?.message;
      if (!reply) return;
      const startTime = performance.now();
      const state = { isStreaming: true, isUnanswered: false };
      this.followBottom(() => this.#views.get(reply.id)?.renderMessage(reply, state));
      const endTime = performance.now();
      this.#nextRenderTime =
        endTime + Math.max(MIN_RENDER_DELAY_MS, RENDER_DELAY_FACTOR * (endTime - startTime));
    }, this.#nextRenderTime - performance.now());
  }

  #showEarlierPage() {
    const earlierMessages = sortByPosition(this.#conversation.messages).filter(
      ({ position }) => position < this.#minPosition,
    );
    this.#minPosition = earlierMessages.at(-PAGE_SIZE)?.position ?? -Infinity;
    this.renderMessages();
  }

  /** Calls `updateDom`, and keeps the list at its bottom unless the user has scrolled up. */
  followBottom(updateDom) {
    const shouldFollow = isNearBottom();
    updateDom();
    const { scrollHeight } = scroller; // forces the layout, so that a render's duration includes it
    if (shouldFollow) scroller.scrollTop = scrollHeight;
  }
}
