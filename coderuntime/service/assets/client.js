// The API, and the tokens for it. They live in this tab's sessionStorage and never in a URL or a cookie.
import { byId } from "./dom.js";

export const callers = JSON.parse(sessionStorage.getItem("callers") ?? "{}");

function changed() {
  sessionStorage.setItem("callers", JSON.stringify(callers));
  dispatchEvent(new Event("callers"));
}

export async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw new Error("That is not a token of this server.");
  const me = await (await send("GET", "/me", { token })).json();
  callers[me.role] = { ...me, token };
  changed();
}

export function signOut(token) {
  for (const [role, caller] of Object.entries(callers)) {
    if (token === undefined || caller.token === token) delete callers[role];
  }
  changed();
}

async function send(method, path, { body, role, token, headers, signal }) {
  token ??= (callers[role] ?? callers.client ?? callers.approver)?.token;
  let response;
  try {
    response = await fetch(`/api${path}`, {
      method, signal, body: JSON.stringify(body), headers: { Authorization: `Bearer ${token}`, ...headers },
    });
  } catch (error) {
    if (signal?.aborted) throw error;
    byId("offline").hidden = false;
    throw new Error("The server did not answer. Try again.");
  }
  byId("offline").hidden = true;
  if (response.ok) return response;
  if (response.status === 401) signOut(token);
  let { detail } = await response.json().catch(() => ({ detail: `The server answered ${response.status}.` }));
  if (response.status === 401) detail = "That is not a token of this server.";
  const text = Array.isArray(detail) ? detail.map((fault) => fault.msg).join(" ") : detail;
  throw Object.assign(new Error(text), { status: response.status });
}

// An approver must see an id or an amount as it is, so integers past 2 ** 53 keep their digits.
const parse = (text) => JSON.parse(text, (_, value, found) =>
  typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && found ? JSON.rawJSON(found.source) : value);

export const get = async (path) => parse(await (await send("GET", path, {})).text());

export const post = async (path, body, options) => (await send("POST", path, { body, ...options })).json();

// EventSource can't send a token. Like it, this reconnects from the last event until the task has ended.
export async function follow(taskId, signal, hear) {
  let last = "0";
  while (!signal.aborted) {
    try {
      const response = await send("GET", `/tasks/${taskId}/events`, { signal, headers: { "Last-Event-ID": last } });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", part; !(part = await reader.read()).done; ) {
        const blocks = (rest + part.value).split("\n\n");
        rest = blocks.pop();
        for (const text of blocks) {
          const fields = Object.fromEntries(text.split("\n").map((line) => line.split(/: (.*)/s, 2)));
          if (!fields.event) continue;
          last = fields.id ?? last;
          const data = parse(fields.data);
          hear(fields.event, data);
          if (fields.event === "status" && ["done", "failed", "cancelled"].includes(data.status)) return;
        }
      }
    } catch (error) {
      if (error.status < 500) return;
    }
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}
