// What a task came to: a model's answer, a snippet's value, or why it failed.
import { get } from "./client.js";
import { Component, el, h, memo } from "./dom.js";
import { markdown } from "./markdown.js";
import { block, count, loading } from "./parts.js";
import { Poll } from "./poll.js";

const NUMBER = /^(?:[-+]?[\d.,]+(?:e[-+]?\d+)?|-?inf|nan|<NA>|None|)$/i;

const table = memo(({ columns, index_columns, rows, total_rows, total_columns }) => {
  const sides = columns.map(
    (_, at) => at >= index_columns && rows.every((row) => NUMBER.test(row[at])) && "right",
  );
  const cell = (text, at) =>
    at < index_columns ? el("th", { scope: "row" }, text) : el("td", { class: sides[at] }, text);
  const part = (shown, total, noun) =>
    shown < total ? `the first ${shown} of ${count(total, noun)}` : count(total, noun);
  return [
    el(
      "div.table",
      { tabIndex: 0 },
      el(
        "table",
        el(
          "thead",
          el(
            "tr",
            columns.map((name, at) =>
              el("th", { scope: "col", class: sides[at] }, name || el("span.unseen", "index")),
            ),
          ),
        ),
        el(
          "tbody",
          rows.map((row) => el("tr", row.map(cell))),
        ),
      ),
    ),
    el(
      "p.dim",
      `Showing ${part(rows.length, total_rows, "row")} and `,
      `${part(columns.length - index_columns, total_columns, "column")}.`,
    ),
  ];
});

class Value extends Component {
  #value = new Poll(
    () => get(`/tasks/${this.props.taskId}/value`),
    () => true,
  );

  componentWillUnmount() {
    this.#value.stop();
  }

  render() {
    const { value } = this.#value;
    if (!value) return loading(this.#value);
    if (value.table) return table(value.table);
    return value.text === null ? el("p.dim", "It finished without a value.") : block("value", value.text);
  }
}

function agentResult({ answer, error, steps, usage, verified }) {
  const verdict = { true: "verified", false: "a check failed", null: "not verified" }[verified];
  return [
    answer === null ? el("p.prose", error) : markdown(answer),
    el(
      "p.dim",
      `${count(steps, "step")} · ${count(usage.input_tokens + usage.output_tokens, "token")} · ${verdict}`,
    ),
  ];
}

function failure({ type, message, traceback }) {
  const last = `${type}: ${message}`;
  return block("traceback", traceback.includes(last) ? traceback : `${traceback}\n${last}`.trim());
}

function result({ task_id, kind, result }) {
  if (kind === "task") return agentResult(result);
  return result.error ? failure(result.error) : result.status !== "paused" && h(Value, { taskId: task_id });
}

export function outcome(task) {
  const heading = {
    done: "Result",
    failed: "Failed",
    cancelled: `Cancelled by ${task.cancelled_by ?? "the server"}`,
  }[task.status];
  return (
    heading &&
    el(
      "section.card.outcome",
      { class: task.status, "aria-label": "Result" },
      el("h2", heading),
      task.error && el("p.prose", task.error),
      task.result && result(task),
      task.result?.state_lost && el("p.dim", "The session's variables were lost."),
    )
  );
}
