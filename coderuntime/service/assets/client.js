// The API, and the tokens for it. They are kept for this tab, and are never in a URL or a cookie.
import { redraw } from "./dom.js";
import { kept } from "./kept.js";

const NOT_A_TOKEN = "That is not a token of this server.";

export const callers = kept("callers", { client: null, approver: null });
export const connection = { lost: false, regainedAt: 0, refusedRole: null };
export const anyone = () => callers.client ?? callers.approver;

export class NoAnswer extends Error {
  message = "The server did not answer. Try again.";
  at = performance.now();
}

export async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw new Error(NOT_A_TOKEN);
  const me = await get("/me", { token });
  callers[me.role] = { ...me, token };
  if (connection.refusedRole === me.role) connection.refusedRole = null;
  redraw();
}

// Nothing of the last person stays in the tab: no token, no draft and nothing on the screen.
export function signOut() {
  sessionStorage.clear();
  location.replace(location.pathname);
}

function forget(token) {
  for (const [role, caller] of Object.entries(callers)) {
    if (caller?.token !== token) continue;
    callers[role] = null;
    connection.refusedRole = role;
  }
  redraw();
}

function noteConnection(lost) {
  if (connection.lost === lost) return;
  connection.lost = lost;
  if (!lost) connection.regainedAt = performance.now();
  redraw();
}

function refusal(status, body, token) {
  let detail = `The server answered ${status}.`;
  try {
    detail = JSON.parse(body).detail ?? detail;
  } catch {
    // A proxy's own page.
  }
  if (status === 401) forget(token);
  const text = Array.isArray(detail) ? detail.map((fault) => fault.msg).join(" ") : detail;
  return Object.assign(new Error(status === 401 ? NOT_A_TOKEN : text), { status });
}

async function request(method, path, token, { body, headers, signal }) {
  let response;
  try {
    response = await fetch(`/api${path}`, {
      method,
      signal,
      body: JSON.stringify(body),
      headers: { Authorization: `Bearer ${token}`, ...headers },
    });
  } catch (error) {
    if (signal?.aborted) throw error;
    noteConnection(true);
    throw new NoAnswer();
  }
  noteConnection(false);
  if (!response.ok) throw refusal(response.status, await response.text(), token);
  return response;
}

// With the token of `role`. Without one, with the approver's, and the client's for what that can't see.
export async function send(method, path, { role, token, ...options } = {}) {
  const tokens = token
    ? [token]
    : (role ? [role] : ["approver", "client"]).flatMap((each) => callers[each]?.token ?? []);
  for (const each of tokens) {
    try {
      return await request(method, path, each, options);
    } catch (error) {
      if (each === tokens.at(-1) || ![401, 404].includes(error.status)) throw error;
    }
  }
  throw Object.assign(new Error("Sign in first."), { status: 401 });
}

// An approver must see an id or an amount as it is, so integers past 2 ** 53 keep their digits.
const parse = (text) =>
  JSON.parse(text, (_, value, found) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && found
      ? JSON.rawJSON(found.source)
      : value,
  );

export const get = async (path, options) => parse(await (await send("GET", path, options)).text());

export const post = async (path, body, options) =>
  parse(await (await send("POST", path, { body, ...options })).text());

// Not by fetch, which tells nothing of a body's progress.
export function upload(file, signal, onProgress) {
  const { token } = callers.client;
  const xhr = new XMLHttpRequest();
  return new Promise((resolve, reject) => {
    xhr.open("POST", `/api/uploads?name=${encodeURIComponent(file.name)}`);
    xhr.setRequestHeader("Authorization", `Bearer ${token}`);
    xhr.upload.onprogress = (event) => onProgress(event.loaded);
    xhr.onload = () =>
      xhr.status === 201
        ? resolve(parse(xhr.responseText))
        : reject(refusal(xhr.status, xhr.responseText, token));
    xhr.onerror = xhr.onabort = () =>
      reject(new Error("It was not sent: the connection broke, or it can't be read."));
    signal.addEventListener("abort", () => xhr.abort());
    xhr.send(file);
  });
}
