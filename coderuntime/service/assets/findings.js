// What `audit findings` makes of the sessions that this token may see, each linked to its place in a report.
import { get } from "./client.js";
import { Component, el } from "./dom.js";
import { count, empty, loading, moment, pill, title } from "./parts.js";
import { Poll } from "./poll.js";
import { taskLink } from "./route.js";

function place({ task_id, call, ts, anchor }) {
  const name = call === null ? `Task ${task_id}` : `Call ${call} of task ${task_id}`;
  return el("li", el("a", { href: taskLink(task_id, "report", anchor) }, name), " ", ts && moment(ts));
}

function finding(each) {
  return el(
    "article.card.finding",
    { key: each.id, "aria-label": each.title },
    el(
      "div.top",
      pill(each.severity),
      el("h2", each.title),
      each.handled && pill("handled"),
      each.times > 1 && el("span.dim.end", count(each.times, "time")),
    ),
    el("p.prose", each.text),
    each.evidence.length > 0 &&
      el(
        "ul.evidence",
        each.evidence.map((line) => el("li", line)),
      ),
    each.standing && el("p.dim", each.standing),
    el(
      "ul.places",
      { "aria-label": "Places in the audit report" },
      each.places.map(place),
      each.more_places > 0 && el("li.dim", `and ${count(each.more_places, "other place")}`),
    ),
  );
}

function summary({ as_of, working, sessions, open, handled, findings }) {
  if (!as_of) return working && "Reading the logs…";
  return [
    `${open} open and ${handled} handled, in ${count(sessions, "session")}, as of `,
    moment(as_of),
    ".",
    findings.length < open + handled && ` The first ${findings.length} are shown.`,
    working && " Looking for newer ones…",
  ];
}

export class Findings extends Component {
  #found = new Poll(
    () => get("/findings?limit=200"),
    (found) => !found.working,
  );

  componentWillUnmount() {
    this.#found.stop();
  }

  render() {
    const found = this.#found.value;
    return el(
      "section",
      el(
        "div.top",
        title("Findings"),
        el("button.end", { type: "button", onClick: () => this.#found.refresh() }, "Look again"),
      ),
      !found
        ? loading(this.#found)
        : el(
            "div",
            el("p.dim", { role: "status" }, summary(found)),
            found.error && el("p.card.error", { role: "alert" }, found.error),
            found.gaps.map((gap) => el("p.notice", gap)),
            found.as_of &&
              !found.findings.length &&
              empty(
                "Nothing stands out.",
                "Findings are calls and patterns in the logs that deserve a second look.",
              ),
            found.findings.map(finding),
          ),
    );
  }
}
