// Calls to the server. The key stays in this module's memory: it is not stored, and is in no address.

let key = "";

export const hasKey = () => key !== "";

export function setKey(typed) {
  // A header holds bytes, and the server reads them as UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(typed.trim()));
}

export async function get(path, query, signal) {
  const response = await call(`${path}?${new URLSearchParams(query)}`, {signal});
  return response.json().catch(noAnswer);
}

/** Posts the body, and yields each server-sent event of the answer. */
export async function* stream(path, body, signal) {
  const response = await call(path, {method: "POST", body: JSON.stringify(body), signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  while (true) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Error("The connection to the server was lost");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const parsed = JSON.parse(data);
      if (parsed.error) throw new Error(parsed.error.message);
      yield parsed;
    }
  }
}

/** An error has a message to show and, if the server answered, its `status`. */
async function call(path, options) {
  const headers = {"Content-Type": "application/json"};
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, {headers, cache: "no-store", ...options}).catch(noAnswer);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `HTTP ${response.status}`), {status: response.status});
}

function noAnswer(cause) {
  throw new Error("No answer from the server", {cause});
}
