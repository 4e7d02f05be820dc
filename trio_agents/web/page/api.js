// Requests to the app. Every failure comes out as a `Failure` that is fit to show.

const PATIENCE = 15_000;

export class Failure extends Error {
  constructor({ message, ...details }) {
    super(message);
    Object.assign(this, details);
  }
}

const unreachable = () =>
  new Failure({ code: "unreachable", message: "The server cannot be reached.", advice: "Check your connection, and try again." });

async function request(path, body, signal) {
  const headers = { "content-type": "application/json" };
  if (sessionStorage.token) headers.authorization = `Bearer ${sessionStorage.token}`;
  // The page's address may have a name and password in it, which `fetch` refuses.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (error?.code) throw new Failure({ ...error, status: response.status });
  if (response.status >= 502) throw unreachable(); // A proxy has answered in its place.
  const message = response.status === 413 ? "That is too large for the server." : `The server answered ${response.status}.`;
  throw new Failure({ code: "refused", status: response.status, message });
}

// Only a request that is `quick` is given up on: an undo or an upload may take a while.
export async function post(path, body, { quick = false } = {}) {
  try {
    return await (await request(path, body, quick ? AbortSignal.timeout(PATIENCE) : undefined)).json();
  } catch (error) {
    throw error instanceof Failure ? error : unreachable();
  }
}

// Gives the events of a stream, as many at a time as have arrived.
export async function* events(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = read.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice(6)));
  }
}

// crypto.randomUUID is missing on a page that is served over plain HTTP.
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");
