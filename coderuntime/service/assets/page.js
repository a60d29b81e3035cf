// The page round a task: signing in, the list, the form, and which of them the address names.
import { signedAs } from "./cards.js";
import { callers, get, post, signIn, signOut } from "./client.js";
import { byId, el, fill, moment, pill, redraw } from "./dom.js";
import { TaskView } from "./task.js";

const POLL_MS = 2000;
const form = byId("new");
const dialog = byId("sign-in");
const anyone = () => callers.client ?? callers.approver;
let view = null;
let cursors = [];
let nextCursor = null;
let listed = 0;
let attempt = null;

function route() {
  const [, id, tab] = (anyone() && location.hash.match(/^#\/tasks\/([\w-]+)(?:\/(\w+))?$/)) || [];
  byId("compose").hidden = Boolean(id);
  byId("task").hidden = !id;
  if (view?.id !== id) {
    view?.close();
    fill(byId("task"));
    view = id ? new TaskView(byId("task"), id, taskChanged) : null;
  }
  view?.show(tab);
  if (!id) {
    document.title = "coderuntime";
    if (!dialog.open) byId("text").focus();
  }
  list();
}

function taskChanged(task) {
  document.title = `${task.status === "paused" ? "needs approval" : task.status} · coderuntime`;
  list();
}

async function list() {
  const asked = ++listed;
  const query = new URLSearchParams({ limit: 30 });
  if (byId("filter").value) query.set("status", byId("filter").value);
  if (cursors.length) query.set("cursor", cursors.at(-1));
  const page = anyone() ? await get(`/tasks?${query}`).catch(() => null) : { tasks: [], next_cursor: null };
  if (!page || asked !== listed) return;
  const items = byId("list");
  const focused = items.contains(document.activeElement) && document.activeElement.hash;
  redraw(items, [page.tasks, view?.id], () => page.tasks.map(entry));
  if (focused) [...items.querySelectorAll("a")].find((link) => link.hash === focused)?.focus();
  nextCursor = page.next_cursor;
  byId("empty").hidden = page.tasks.length > 0 || !anyone();
  byId("older").hidden = nextCursor === null;
  byId("newer").hidden = !cursors.length;
}

function entry(task) {
  const link = el("a", { href: `#/tasks/${task.task_id}` },
    el(task.kind === "code" ? "code.summary" : "span.summary", task.summary.trim()),
    el("span.line", pill(task.status), task.staged && el("span.pill.warn", "to review"), moment(task.created_at)));
  if (task.task_id === view?.id) link.ariaCurrent = "page";
  return el("li", link);
}

function drawForm() {
  const isCode = form.elements.kind.value === "code";
  byId("text").classList.toggle("mono", isCode);
  byId("text").placeholder = isCode ? 'print(caps.fs.list("."))' : "Say what the model should do.";
}

function drawSessions(chosen) {
  const kept = sessionStorage.getItem("session");
  fill(byId("session"),
    el("option", { value: "" }, "For this task only"),
    el("option", { value: "new" }, "New, keeping variables"),
    kept && el("option", { value: kept }, `Go on in ${kept}`));
  byId("session").value = chosen;
}

async function submit() {
  if (!callers.client) throw new Error("Starting a task takes the client token. Add it under Tokens.");
  if (byId("session").value === "new") {
    const { session_id } = await post("/sessions", {});
    sessionStorage.setItem("session", session_id);
    drawSessions(session_id);
  }
  const body = { [form.elements.kind.value]: byId("text").value, session_id: byId("session").value || null };
  // Sent again after a lost answer, the same text has the same key, and so runs once.
  const text = JSON.stringify(body);
  if (attempt?.text !== text) attempt = { text, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  const { task_id } = await post("/tasks", body, { headers: { "Idempotency-Key": attempt.key } });
  attempt = null;
  byId("text").value = "";
  location.hash = `#/tasks/${task_id}`;
}

function callersChanged() {
  const roles = [callers.client && "client", callers.approver && `approver ${callers.approver.name}`];
  fill(byId("who"), roles.map((role) => role && el("span.label", role)));
  for (const node of document.querySelectorAll("[data-signature]")) fill(node, signedAs());
  const hasModel = Boolean(anyone()?.model);
  form.querySelector("fieldset").hidden = !hasModel;
  byId("no-model").hidden = hasModel || !anyone();
  if (!hasModel || !byId("text").value) form.elements.kind.value = hasModel ? "task" : "code";
  byId("dismiss").hidden = byId("sign-out").hidden = !anyone();
  if (!anyone() && !dialog.open) dialog.showModal();
  drawForm();
  route();
}

// A form's one request at a time, with its error shown in place.
function onSubmit(target, errorId, act) {
  let busy = false;
  target.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    fill(byId(errorId));
    await act().catch((error) => fill(byId(errorId), error.message));
    busy = false;
  });
}

function turnTo(pages) {
  cursors = pages;
  list();
}

onSubmit(form, "new-error", submit);
onSubmit(dialog.firstElementChild, "token-error", async () => {
  await signIn(byId("token").value.trim());
  byId("token").value = "";
  dialog.close();
  const cameFrom = document.activeElement;
  if (cameFrom === document.body || dialog.contains(cameFrom)) byId(view ? "title" : "text").focus();
});
form.addEventListener("change", drawForm);
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
byId("tokens").addEventListener("click", () => dialog.showModal());
byId("dismiss").addEventListener("click", () => dialog.close());
byId("sign-out").addEventListener("click", () => signOut());
byId("filter").addEventListener("change", () => turnTo([]));
byId("older").addEventListener("click", () => turnTo([...cursors, nextCursor]));
byId("newer").addEventListener("click", () => turnTo(cursors.slice(0, -1)));
addEventListener("hashchange", route);
addEventListener("callers", callersChanged);
setInterval(() => document.hidden || list(), POLL_MS);

drawSessions("");
callersChanged();
// The server may have restarted with other tokens, or with a model.
for (const { token } of Object.values(callers)) signIn(token).catch(() => {});
