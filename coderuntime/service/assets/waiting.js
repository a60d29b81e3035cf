// An approver's first screen: what waits for them. A task that comes later is added at the end, and what has
// been answered stays until they leave, so that little moves while they read.
import { Approvals } from "./approvals.js";
import { get } from "./client.js";
import { Component, el, h } from "./dom.js";
import { count, empty, inOrder, labels, loading, moment, outdated, title } from "./parts.js";
import { Poll } from "./poll.js";
import { requestCard } from "./request.js";
import { hasReview, Review } from "./review.js";
import { taskLink } from "./route.js";
import { selectAll, Several } from "./several.js";

const AT_A_TIME = 20;
const MOST = 500;

export class Waiting extends Component {
  #limit = AT_A_TIME;
  #tasks = new Map();
  #approvals = new Approvals();
  #poll = new Poll(() => this.#load());

  componentWillUnmount() {
    this.#poll.stop();
  }

  async #load() {
    const { tasks, total } = await get(`/tasks?waiting=true&limit=${this.#limit}`);
    const watched = [...this.#tasks.values()].filter((task) => task.waits_for);
    const ids = new Set([...watched, ...tasks.toReversed()].map((task) => task.task_id));
    const read = (id) =>
      get(`/tasks/${id}`).catch((error) => {
        if (error.status !== 404) throw error;
        return { task_id: id, gone: true }; // Its log was pruned, or this approver may not see it.
      });
    return { total, tasks: await Promise.all([...ids].map(read)) };
  }

  #item(task, reviewed) {
    this.#approvals.take(task);
    const source = task.kind === "code" ? task.text : undefined;
    // The tasks of a session wait for one review, which the first of them shows.
    const shares = task.waits_for === "review" && reviewed.has(task.session_id);
    if (task.waits_for === "review") reviewed.add(task.session_id);
    return el(
      "li",
      { key: task.task_id },
      el(
        "div.origin",
        el(
          "a.summary",
          { href: taskLink(task.task_id), class: task.kind === "code" && "mono" },
          inOrder(task.text.trim().replace(/(?<=^.{200}).+/su, "…")),
        ),
        labels(task.labels),
        moment(task.created_at),
      ),
      this.#approvals.of(task).map((asked) => requestCard(asked, { source, choosable: true })),
      shares
        ? el("p.dim", "Its changes are among those of its session, above.")
        : hasReview(task) && h(Review, { task }),
    );
  }

  #more() {
    this.#limit = Math.min(this.#limit + AT_A_TIME, MOST);
    this.#poll.refresh();
  }

  render() {
    const { value } = this.#poll;
    for (const task of value?.tasks ?? []) {
      this.#tasks.set(task.task_id, task);
      if (task.gone) this.#approvals.drop(task);
    }
    const tasks = [...this.#tasks.values()].filter((task) => !task.gone);
    const reviewed = new Set();
    const items = tasks.map((task) => this.#item(task, reviewed));
    const unshown = value?.total - tasks.filter((task) => task.waits_for).length;
    return el(
      "section.waiting",
      title("Waiting for you"),
      value ? outdated(this.#poll) : loading(this.#poll),
      value &&
        !items.length &&
        empty("Nothing waits for you.", "Requests and staged changes appear here as they come."),
      items.length > 0 &&
        el(
          "div.top",
          el(
            "p.dim",
            value.total
              ? `${count(value.total, "task")} ${value.total === 1 ? "waits" : "wait"}.`
              : "Nothing more waits.",
          ),
          el("div.end", selectAll(this.#approvals)),
        ),
      el("ol", items),
      unshown > 0 &&
        this.#limit < MOST &&
        el("button", { type: "button", onClick: () => this.#more() }, `Show more (${unshown} not shown)`),
      h(Several, { approvals: this.#approvals }),
    );
  }
}
