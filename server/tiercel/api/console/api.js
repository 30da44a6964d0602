// The HTTP client. Paths are relative, so the console also works under a proxy's path prefix.

const KEY_STORAGE_NAME = "tiercel-key";
const FILE_TTL_SECONDS = 24 * 3600;
const ACTIVITY_TIMEOUT_MS = 10_000;

export const baseUrl = new URL("v1", document.baseURI).href;
export const hasKey = () => KEY_STORAGE_NAME in sessionStorage;
export const storeKey = (key) => sessionStorage.setItem(KEY_STORAGE_NAME, key);
export const clearKey = () => sessionStorage.removeItem(KEY_STORAGE_NAME);

/** A network failure, as opposed to an error that the server returned. */
export class ConnectionError extends Error {
  message = "The connection to the server failed.";
  time = performance.now();
}

/** The Fetch API reports every network failure as a TypeError. */
function rethrowFetchError(error) {
  throw error instanceof TypeError ? new ConnectionError() : error;
}

const createApiError = ({ message, code }, status) =>
  Object.assign(new Error(message), { code, status });

async function sendRequest(path, options = {}) {
  const headers = { ...options.headers };
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY_STORAGE_NAME)}`;
  const response = await fetch(path, { ...options, headers }).catch(rethrowFetchError);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server returned HTTP ${response.status}.`;
  throw createApiError({ message, code: body?.error?.code }, response.status);
}

const fetchJson = async (path, options) =>
  (await sendRequest(path, options)).json().catch(rethrowFetchError);

export const readActivity = () =>
  fetchJson("console/activity", { signal: AbortSignal.timeout(ACTIVITY_TIMEOUT_MS) });

/** Ignores a failure, because the file expires anyway. */
export function deleteFile(fileId) {
  sendRequest(`v1/files/${fileId}`, { method: "DELETE" }).catch(() => {});
}

/** Returns the id of the uploaded file. */
export async function uploadFile(file, signal) {
  const body = new FormData();
  body.append("purpose", "user_data");
  body.append("expires_after[anchor]", "created_at");
  body.append("expires_after[seconds]", FILE_TTL_SECONDS);
  body.append("file", file);
  try {
    return (await fetchJson("v1/files", { method: "POST", body, signal })).id;
  } catch (error) {
    if (!signal.aborted) error.message = `${file.name}: ${error.message}`;
    throw error;
  }
}

/** Yields the response's chunks. Throws if the stream fails or ends before [DONE]. */
export async function* streamChat(request, signal) {
  const response = await sendRequest("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let result; !(result = await reader.read().catch(rethrowFetchError)).done;) {
    const lines = (partialLine + result.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error)
        throw createApiError(chunk.error, chunk.error.type === "server_error" ? 500 : 400);
      yield chunk;
    }
  }
  throw new ConnectionError();
}
