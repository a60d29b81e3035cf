// The tasks, newest first, a page at a time.
import { get } from "./client.js";
import { Component, el } from "./dom.js";
import { kept } from "./kept.js";
import { loading, moment, outdated, pill, standing } from "./parts.js";
import { Poll } from "./poll.js";
import { taskLink } from "./route.js";

const FILTERS = {
  "": "All tasks",
  waiting: "Needs approval",
  running: "Running",
  queued: "Queued",
  done: "Done",
  failed: "Failed",
  cancelled: "Cancelled",
};
const shown = kept("list", { filter: "", cursors: [] });

function load() {
  const { filter, cursors } = shown;
  const query = new URLSearchParams({ limit: 30 });
  if (filter === "waiting") query.set("waiting", true);
  else if (filter) query.set("status", filter);
  if (cursors.length) query.set("cursor", cursors.at(-1));
  return get(`/tasks?${query}`);
}

function entry(task, current) {
  return el(
    "li",
    { key: task.task_id },
    el(
      "a",
      { href: taskLink(task.task_id), "aria-current": task.task_id === current ? "page" : null },
      el(task.kind === "code" ? "code.summary" : "span.summary", task.summary.trim()),
      el("span.line", pill(task.status), standing(task) && pill(standing(task)), moment(task.created_at)),
    ),
  );
}

export class TaskList extends Component {
  #page = new Poll(load);

  componentWillUnmount() {
    this.#page.stop();
  }

  async #turnTo(cursors) {
    shown.cursors = cursors;
    await this.#page.refresh();
    document.getElementById("list").scrollTop = 0;
  }

  #pager(label, cursors) {
    const onClick = async () => {
      await this.#turnTo(cursors);
      (document.querySelector("#list a") ?? document.getElementById("filter")).focus();
    };
    return el("button", { type: "button", onClick }, label);
  }

  render({ current }) {
    const page = this.#page.value;
    const onChange = (event) => {
      shown.filter = event.target.value;
      this.#turnTo([]);
    };
    return el(
      "nav.tasks",
      { "aria-label": "Tasks" },
      el(
        "div.tools",
        el(
          "select",
          { id: "filter", "aria-label": "Show", value: shown.filter, onChange },
          Object.entries(FILTERS).map(([value, name]) => el("option", { value }, name)),
        ),
      ),
      el(
        "div",
        { id: "list" },
        page ? outdated(this.#page) : loading(this.#page),
        page?.tasks.length === 0 && el("p.loading", shown.filter ? "No task matches." : "No tasks here yet."),
        el(
          "ol",
          page?.tasks.map((task) => entry(task, current)),
        ),
        el(
          "div.tools",
          shown.cursors.length > 0 && this.#pager("Newer", shown.cursors.slice(0, -1)),
          page && page.next_cursor !== null && this.#pager("Older", [...shown.cursors, page.next_cursor]),
        ),
      ),
    );
  }
}
