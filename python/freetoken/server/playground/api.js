// The server, as the page calls it. Paths are relative, so a proxy may serve all of this under a prefix.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  // A header holds bytes, so a key that is not ASCII goes as its UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${bytes}` }) };
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `the server answered ${response.status}`, response.status);
}

export async function modelName(key) {
  return (await (await call("v1/models", key)).json()).data[0].id;
}

/** Yields the one choice of each chunk. A stream that fails, or merely ends, throws. */
export async function* streamChat(fields, key, signal) {
  const body = JSON.stringify({ ...fields, stream: true, speculation_trace: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield* chunk.choices;
    }
  }
  throw new Refusal("the connection ended before the reply");
}
