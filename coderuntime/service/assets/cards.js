// What a task asks of a person, and what it came to.
import { callers, post } from "./client.js";
import { block, byId, code, count, diff, el, fill, moment } from "./dom.js";

const CONTEXT_LINES = 3;

// Buttons that each do one request, with a line for its error. Without the right token they ask for it.
function actions(refresh, ...choices) {
  const error = el("p.error", { role: "alert" });
  let busy = false;
  const buttons = choices.map(([name, label, needsApprover, act]) => el(name, {
    type: "button",
    async onclick(event) {
      if (event.detail > 1) return; // A double click's second half could land on the next request.
      if (needsApprover && !callers.approver) return byId("tokens").click();
      if (busy) return;
      busy = true;
      try {
        await act();
        byId("title")?.focus({ preventScroll: true });
      } catch (problem) {
        fill(error, problem.message);
      }
      busy = false;
      refresh();
    },
  }, label));
  return [buttons, error];
}

const signature = () => el("span.dim.end", { "data-signature": "" }, signedAs());

export const signedAs = () => (callers.approver ? `as ${callers.approver.name}` : "needs an approver's token");

// The lines round the call, if `source` is the code that made it. An earlier run's function may have.
function excerpt(request, source) {
  const lines = source.split(/\r\n?|\n/);
  if (lines[request.line - 1]?.trim() !== request.source) return code(request.source, request.line, request.line);
  const first = Math.max(request.line - CONTEXT_LINES, 1);
  return code(lines.slice(first - 1, request.line + CONTEXT_LINES).join("\n"), first, request.line);
}

export function approval(task, request, source, refresh) {
  const reason = el("input", { "aria-label": "Reason", placeholder: "Reason (optional)", maxlength: 2000 });
  const answer = (approved) => () =>
    post(`/tasks/${task.task_id}/approvals/${request.id}`, { approved, reason: reason.value }, { role: "approver" });
  const [buttons, error] = actions(
    refresh, ["button.primary", "Approve", true, answer(true)], ["button.danger", "Refuse", true, answer(false)],
  );
  const given = Object.entries(request.args).map(([name, value]) => `${name} = ${JSON.stringify(value)}\n`);
  const args = given.length > 0 && block("output", given.join(""));
  const on = [...new Set(request.resources)].join(", ");
  return el("section.card.asks", { "aria-label": `Approval of ${request.name}` },
    el("h2", "Approve ", el("code", request.name), on && [" on ", el("code", on)], "?"),
    el("p.dim", "Rule: ", request.rule, request.reason && ` (${request.reason})`, " · expires ", moment(request.expires_at)),
    request.source && excerpt(request, source),
    request.preview ? [diff(request.preview), el("details", el("summary", "Arguments"), args)] : args,
    error,
    el("div.actions", reason, buttons, signature()));
}

export function review(task, changes, refresh) {
  if (!changes.files.length) {
    const done = changes.review;
    const verb = done?.outcome === "committed" ? "applied" : "discarded";
    return done && el("p.card", `Changes to ${count(done.files, "file")} were ${verb} by ${done.by}.`);
  }
  const path = `/sessions/${task.session_id}`;
  const [buttons, error] = actions(
    refresh,
    ["button.primary", "Apply changes", true, () => post(`${path}/commit`, { digest: changes.digest }, { role: "approver" })],
    ["button.danger", "Discard", false, () => post(`${path}/discard`, undefined, { role: "approver" })],
  );
  return el("section.card.asks", { "aria-label": "Staged changes" },
    el("h2", `Apply the staged changes to ${count(changes.files.length, "file")}?`),
    el("p.dim", "Nothing in the workspace has changed yet."),
    changes.files.map((file) => el("details", { open: "" }, el("summary", el("code", file.path)), diff(file.diff))),
    error,
    el("div.actions", buttons, signature()));
}

export function cancelButton(task, refresh) {
  return actions(refresh, ["button.danger", "Cancel task", false, () => post(`/tasks/${task.task_id}/cancel`, undefined, { role: "approver" })]).flat();
}

// As Python shows it, which the observation has after what was printed.
function lastValue({ value, stdout, stderr, observation }) {
  const printed = [stdout.replace(/\n$/, ""), stderr && `stderr:\n${stderr.trimEnd()}`].filter(Boolean).join("\n");
  if (observation === "(no output)") return "";
  if (observation.startsWith(printed)) return observation.slice(printed.length).replace(/^\n/, "");
  return value === null ? "" : JSON.stringify(value, null, 2);
}

export function outcome(task) {
  const { result, status } = task;
  const title = { done: "Result", failed: "Failed", cancelled: `Cancelled by ${task.cancelled_by ?? "the server"}` }[status];
  if (!title) return null;
  const parts = [task.error && el("p.prose", task.error)];
  if (result && task.kind === "task") {
    const tokens = result.usage.input_tokens + result.usage.output_tokens;
    const verdict = { true: "verified", false: "a check failed", null: "not verified" }[result.verified];
    parts.push(el("p.prose", result.answer ?? result.error));
    parts.push(el("p.dim", `${count(result.steps, "step")} · ${count(tokens, "token")} · ${verdict}`));
  } else if (result?.error) {
    const { type, message, traceback } = result.error;
    const last = `${type}: ${message}`;
    parts.push(block("output", traceback.includes(last) ? traceback : `${traceback}\n${last}`.trim()));
  } else if (result) {
    const value = lastValue(result);
    parts.push(value ? block("output", value) : el("p.dim", "It finished without a value."));
  }
  if (result?.state_lost) parts.push(el("p.dim", "The session's variables were lost."));
  return el(`section.card.outcome.${status}`, { "aria-label": "Result" }, el("h2", title), parts);
}
