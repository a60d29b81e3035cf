// One task: its activity, the files that it wrote, and its audit report.
import { Action } from "./action.js";
import { activity } from "./activity.js";
import { Approvals } from "./approvals.js";
import { callers, get, post } from "./client.js";
import { editAgain } from "./compose.js";
import { Component, el, focus, h } from "./dom.js";
import { Files } from "./files.js";
import { Frame } from "./frame.js";
import { KeepUp } from "./keep-up.js";
import { outcome } from "./outcome.js";
import { duration, labels, loading, moment, pill, standing, statusName, title } from "./parts.js";
import { Poll } from "./poll.js";
import { requestCard } from "./request.js";
import { hasReview, Review } from "./review.js";
import { taskLink } from "./route.js";
import { selectAll, Several } from "./several.js";
import { Story } from "./story.js";

const MOST_ANSWERED = 3;
const TABS = { activity: "Activity", files: "Files", report: "Audit report" };

function facts(task) {
  const took =
    task.finished_at && task.started_at && duration(new Date(task.finished_at) - new Date(task.started_at));
  return el(
    "div.top.facts",
    moment(task.created_at),
    took && el("span", `took ${took}`),
    task.session_id !== task.task_id && el("span", "session ", el("code", task.session_id)),
    labels(task.labels),
  );
}

function whyQueued({ behind }) {
  if (!behind) return el("p.dim", "It waits for a free worker.");
  const state = behind.status === "paused" ? "needs approval" : `is ${behind.status}`;
  return el(
    "p.notice",
    "It waits behind ",
    el("a", { href: taskLink(behind.task_id) }, "an earlier task of its session"),
    `, which ${state}.`,
  );
}

export class TaskView extends Component {
  #approvals = new Approvals();
  #cancelling = new Action();
  #task = new Poll(
    () => get(`/tasks/${this.props.id}`),
    (task) => task.finished_at && task.review?.outcome !== "waiting",
  );
  #story = new Story(this.props.id, () => this.#task.refresh());

  componentWillUnmount() {
    this.#task.stop();
    this.#story.stop();
  }

  #cancel() {
    this.#cancelling.run(async () => {
      await post(`/tasks/${this.props.id}/cancel`);
      await Poll.refreshAll();
      focus("title", { preventScroll: true });
    });
  }

  #control(task) {
    if (!task.finished_at)
      return this.#cancelling.button("button.danger.end", "Cancel task", () => this.#cancel());
    return (
      callers.client &&
      el("button.end", { key: "again", type: "button", onClick: () => editAgain(task) }, "Edit and run again")
    );
  }

  // Once the task has gone on, its calls show their answers. A card then stays only if it is one of the last
  // few, or holds a refusal or a reason that was not sent.
  #requests(task) {
    const approvals = this.#approvals;
    approvals.take(task);
    const source = task.kind === "code" ? task.text : this.#story.lastCode;
    const all = approvals.of(task);
    const round = approvals.waiting[0]?.round;
    const last = all.filter((asked) => asked.round === all.at(-1).round);
    const stays = new Set(round !== undefined || last.length <= MOST_ANSWERED ? last : []);
    const shown = all.filter(
      (asked) => asked.waits || stays.has(asked) || asked.action.error || asked.reason,
    );
    const choosable = round !== undefined && shown.length > 1;
    return el(
      "div",
      choosable && selectAll(approvals),
      shown.map((asked) =>
        requestCard(asked, {
          source,
          logged: this.#story.answerTo(asked.request.id),
          choosable,
          brief: asked.round !== round,
        }),
      ),
      h(Several, { approvals }),
    );
  }

  #body(task, tab) {
    const { entries, loaded, error } = this.#story;
    return [
      facts(task),
      el(
        "nav.tabs",
        { "aria-label": "Views" },
        Object.entries(TABS).map(([each, name]) =>
          el("a", { href: taskLink(task.task_id, each), "aria-current": each === tab ? "page" : null }, name),
        ),
      ),
      (loaded || error) &&
        h(
          KeepUp,
          { live: !task.finished_at || task.waits_for !== null, hidden: tab !== "activity" },
          activity(task, entries),
          error?.status &&
            el("p.error", { role: "alert" }, `The activity may not be whole. ${error.message}`),
          task.status === "queued" && whyQueued(task),
          this.#requests(task),
          outcome(task),
          hasReview(task) && h(Review, { task }),
        ),
      tab === "files" && h(Files, { task }),
      tab === "report" &&
        h(Frame, {
          key: this.props.place,
          taskId: task.task_id,
          place: this.props.place,
          caption: "The report covers the task's whole session.",
        }),
    ];
  }

  render({ id, tab, setTitle }) {
    const task = this.#task.value;
    setTitle(task ? statusName(task.status) : "Task");
    return el(
      "section.task",
      el(
        "div.top",
        title("Task ", el("code", id)),
        el("span", { id: "status", role: "status" }, task && pill(task.status)),
        task && standing(task) && pill(standing(task)),
        task && this.#control(task),
      ),
      this.#cancelling.problem(),
      task && this.#task.error?.status && el("p.error", { role: "alert" }, this.#task.error.message),
      task ? this.#body(task, Object.hasOwn(TABS, tab) ? tab : "activity") : loading(this.#task),
    );
  }
}
