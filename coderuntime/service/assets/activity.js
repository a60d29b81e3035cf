// A task's story, row by row: the model's words, code, calls, output and pictures.
import { el, h, memo } from "./dom.js";
import { markdown } from "./markdown.js";
import { Following, Output } from "./output.js";
import { answer, block, code, duration, inOrder, pill, resources } from "./parts.js";
import { Picture } from "./picture.js";

const row = (key, label, body) => el("li", { key }, el("span.what", label), body);

const callLine = memo((call, progress) => {
  const args = Object.entries(call.args ?? {}).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  const subject = resources(call) || args.join(", ");
  const facts = [call.line && `line ${call.line}`, call.duration_ms !== null && duration(call.duration_ms)];
  return el(
    "li.call",
    el("code", { title: subject }, el("b", call.name), " ", inOrder(subject)),
    el("span.dim", facts.filter(Boolean).join(" · ")),
    pill(call.status),
    call.approval && el("p.dim", answer(call.approval)),
    progress &&
      el(
        "p.dim.actions",
        progress.total > 0 &&
          el("progress", { "aria-label": "Progress", max: progress.total, value: progress.done ?? 0 }),
        progress.text,
      ),
    call.error && !(call.approval?.by && !call.approval.approved) && el("p.error", call.error),
  );
});

function entryRow(entry, task) {
  const { key, kind, text, live } = entry;
  const output = (label) => row(key, label, h(Output, { kind, text, live }));
  switch (kind) {
    case "stdout":
      return output("Output");
    case "stderr":
      return output("Errors");
    case "reasoning":
      return output("Thinking");
    case "text":
      return row(key, "Model", markdown(text));
    case "code":
      return row(key, `Step ${entry.step}`, code(text));
    case "check":
      return row(key, "Check", block("check", text));
    case "picture":
      return row(key, "Picture", h(Picture, { path: `/tasks/${task.task_id}/pictures/${entry.sha256}` }));
    case "observation":
      return row(key, "", el("details", el("summary", "What the model was told"), block("told", text)));
    default:
      return row(key, "", el("p.dim", text));
  }
}

// Calls that follow one another share a box, so that a thousand of them don't bury the rest.
function grouped(entries) {
  const groups = [];
  for (const entry of entries) {
    if (entry.kind !== "call") groups.push(entry);
    else if (Array.isArray(groups.at(-1))) groups.at(-1).push(entry);
    else groups.push([entry]);
  }
  return groups;
}

export function activity(task, entries) {
  const progress = new Map(
    entries.filter((each) => each.kind === "progress").map((each) => [each.call, each]),
  );
  // The result shows the answer.
  const lastSaid = entries.findLast((each) => each.kind === "text");
  const answered = lastSaid?.text.trim() === task.result?.answer?.trim() && lastSaid;
  const shown = entries.filter((each) => each.kind !== "progress" && each !== answered);
  const calls = (group) =>
    row(
      group[0].key,
      group.length > 1 ? `${group.length.toLocaleString("en")} calls` : "Call",
      h(Following, {
        name: "ol.calls",
        live: !task.finished_at,
        content: group.map(({ call }) => callLine(call, progress.get(call.call))),
      }),
    );
  return el(
    "ol.activity",
    { "aria-label": "Activity" },
    task.kind === "code"
      ? row("given", "Snippet", code(task.text))
      : row("given", "Task", el("p.prose.given", task.text)),
    grouped(shown).map((each) => (Array.isArray(each) ? calls(each) : entryRow(each, task))),
  );
}
