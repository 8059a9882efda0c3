// Calls to the server. The paths are relative, so that a proxy can serve the page under a prefix.

/** The server rejected a request, or a stream failed. `status` is undefined for a stream. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function request(path, apiKey, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) {
    // A header value is a string of bytes, so a non-ASCII key is sent as UTF-8.
    const keyBytes = new TextEncoder().encode(apiKey);
    headers.Authorization = `Bearer ${String.fromCharCode(...keyBytes)}`;
  }
  const response = await fetch(path, { headers, ...options });
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new ApiError(body?.error?.message ?? `the server answered ${response.status}`, response.status);
  }
  return response;
}

export async function fetchModelName(apiKey) {
  const response = await request("v1/models", apiKey);
  const models = await response.json();
  return models.data[0].id;
}

/** Yields the data of each server-sent event. The browser's EventSource can send neither a POST nor an API key. */
async function* readEventData(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield line.slice("data:".length).trim();
    }
  }
}

/** Yields the choice in each chunk of a chat completion. Throws if the stream fails or ends without [DONE]. */
export async function* streamChat(fields, apiKey, signal) {
  const body = JSON.stringify({ ...fields, stream: true, speculation_trace: true });
  const response = await request("v1/chat/completions", apiKey, { method: "POST", body, signal });
  for await (const data of readEventData(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error.message);
    yield* chunk.choices;
  }
  throw new ApiError("the connection ended before the reply");
}
