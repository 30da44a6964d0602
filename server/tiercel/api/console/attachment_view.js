// Displays an attachment as a list item, with a thumbnail if it is an image.

import { createButton, createElement } from "./dom.js";

const THUMBNAIL_HEIGHT = 240; // pixels

const bitmapPromises = new WeakMap(); // by File

export const isImage = (file) => /^image\/(?:png|jpeg|webp|gif)$/.test(file.type);

/** Draws on a canvas, because the Content Security Policy allows no `blob:` image. */
function createThumbnail(file) {
  const canvas = Object.assign(createElement("canvas", ""), { role: "img", ariaLabel: file.name });
  if (!bitmapPromises.has(file)) {
    const options = { resizeHeight: THUMBNAIL_HEIGHT, resizeQuality: "high" };
    bitmapPromises.set(file, createImageBitmap(file, options));
  }
  bitmapPromises.get(file).then(
    (bitmap) => {
      Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
      canvas.getContext("2d").drawImage(bitmap, 0, 0);
    },
    () => canvas.remove(), // The server reports a corrupt image.
  );
  return canvas;
}

/** A removable item has a button with the action `removeAttachment`. */
export function createAttachmentItem(
  { id, file },
  { isRemovable = false, isUploading = false } = {},
) {
  const item = createElement("li", isUploading ? "uploading" : "");
  if (isImage(file)) item.append(createThumbnail(file));
  item.append(createElement("span", "name", isUploading ? `Uploading ${file.name}` : file.name));
  if (isRemovable) {
    const label = isUploading ? `Cancel the upload of ${file.name}` : `Remove ${file.name}`;
    item.appendChild(createButton("removeAttachment", label, "close")).value = id;
  }
  return item;
}
