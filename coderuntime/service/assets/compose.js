// The form for a new task. Its draft outlives a reload.
import { Action } from "./action.js";
import { attach, attachButton, attachments, forgetUsed, uploadIds } from "./attachments.js";
import { callers, get, post } from "./client.js";
import { Component, el } from "./dom.js";
import { kept } from "./kept.js";
import { empty, title } from "./parts.js";
import { Poll } from "./poll.js";
import { taskLink } from "./route.js";
import { askForToken } from "./sign-in.js";

const AS_CLIENT = { role: "client" };
const KINDS = { task: "Task for the model", code: "Python snippet" };
// `session` is "", "new", or `lasting`, which is the id of the last lasting session.
const draft = kept("draft", { text: "", kind: "task", session: "", lasting: "" });
const running = new Action();
let attempt = null;

const kind = () => (callers.client.model ? draft.kind : "code");

export function editAgain(task) {
  if (draft.text.trim() && draft.text !== task.text && !confirm("Replace the draft that you have not sent?"))
    return;
  const session = task.session_id === task.task_id ? "" : task.session_id;
  Object.assign(draft, { text: task.text, kind: task.kind, session, lasting: session || draft.lasting });
  location.hash = "#/new";
}

async function submit() {
  const { text } = draft;
  const body = { [kind()]: text };
  const uploads = await uploadIds();
  if (uploads.length) body.uploads = uploads;
  if (draft.session === "new")
    draft.session = draft.lasting = (await post("/sessions", {}, AS_CLIENT)).session_id;
  if (draft.session) body.session_id = draft.session;
  // Sent again after a lost answer, the same body has the same key, and so runs once.
  const sent = JSON.stringify(body);
  if (attempt?.sent !== sent) attempt = { sent, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  const { task_id } = await post("/tasks", body, {
    ...AS_CLIENT,
    headers: { "Idempotency-Key": attempt.key },
  });
  attempt = null;
  forgetUsed(uploads);
  if (draft.text === text) draft.text = "";
  if (location.hash === "#/new") location.hash = taskLink(task_id);
}

const into = (field) => (event) => (draft[field] = event.target.value);

function kindSwitch() {
  return el(
    "fieldset.switch",
    el("legend.unseen", "Kind"),
    Object.entries(KINDS).map(([value, name]) =>
      el(
        "label",
        el("input", {
          type: "radio",
          name: "kind",
          value,
          checked: kind() === value,
          onChange: into("kind"),
        }),
        name,
      ),
    ),
  );
}

function sessionChoice() {
  return el(
    "label.end.field",
    "Session",
    el(
      "select",
      { value: draft.session, onChange: into("session") },
      el("option", { value: "" }, "For this task only"),
      el("option", { value: "new" }, "New, keeping variables"),
      draft.lasting && el("option", { value: draft.lasting }, `Go on in ${draft.lasting}`),
    ),
  );
}

// `limits` is null if the server takes no files.
function form(limits) {
  const isCode = kind() === "code";
  const onFiles = (act) => (event) => {
    if (!limits || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    act?.(event.dataTransfer.files, limits);
  };
  const listeners = {
    onSubmit(event) {
      event.preventDefault();
      running.run(submit);
    },
    onKeyDown: (event) =>
      event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.currentTarget.requestSubmit(),
    onDragOver: onFiles(),
    onDrop: onFiles(attach),
  };
  return el(
    "form.card",
    listeners,
    callers.client.model && kindSwitch(),
    el("textarea", {
      id: "text",
      class: isCode && "mono",
      "aria-label": "Snippet or task",
      rows: 12,
      required: true,
      spellcheck: !isCode,
      autocapitalize: isCode ? "off" : "sentences",
      value: draft.text,
      onInput: into("text"),
      placeholder: isCode ? 'print(caps.fs.list("."))' : "Say what the model should do.",
    }),
    attachments(),
    attachments() &&
      isCode &&
      el("p.dim", "The snippet finds their paths in the list ", el("code", "uploads"), "."),
    running.problem(),
    el(
      "div.actions",
      el("button.primary", { "aria-disabled": running.busy, "aria-keyshortcuts": "Control+Enter" }, "Run"),
      limits && attachButton(limits),
      el("span.dim.keys", el("kbd", "Ctrl"), " + ", el("kbd", "Enter"), " runs it"),
      sessionChoice(),
    ),
  );
}

export class Compose extends Component {
  #uploads = new Poll(
    () => get("/uploads", AS_CLIENT),
    () => true,
  );

  componentWillUnmount() {
    this.#uploads.stop();
  }

  render() {
    if (!callers.client) {
      return el(
        "section",
        title("New task"),
        empty(
          "Starting a task takes a client's token.",
          el("button", { type: "button", onClick: askForToken }, "Add a token"),
        ),
      );
    }
    return el(
      "section",
      title("New task"),
      form(this.#uploads.value?.limits),
      !callers.client.model && el("p.dim", "This server has no model, so it takes snippets only."),
    );
  }
}
