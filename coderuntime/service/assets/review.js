// A task's staged changes: its session's while they wait, and afterwards its own, with what became of them.
import { Action } from "./action.js";
import { get, post } from "./client.js";
import { Component, el, focus } from "./dom.js";
import { count, diff, exactName, loading, moment, pill, standing } from "./parts.js";
import { Poll } from "./poll.js";
import { taskLink } from "./route.js";
import { asApprover, signature } from "./sign-in.js";

const MOST_UNFOLDED = 20;

function diffs(files, unfolded) {
  return files.map((file, index) =>
    el(
      "details",
      { key: file.path, open: unfolded && index < MOST_UNFOLDED },
      el(
        "summary",
        exactName(file.path),
        file.superseded && " · a later task changed it again before the review",
      ),
      diff(file.diff),
    ),
  );
}

function whatBecame({ outcome, files, by }) {
  const changes = `Changes to ${count(files, "file")}`;
  if (outcome === "undone") return `${changes} were undone before any review, so nothing was left to apply.`;
  if (outcome === "unknown") return `${changes} were staged. The log does not say what became of them.`;
  return `${changes} were ${outcome === "committed" ? "applied" : "discarded"}${by ? ` by ${by}` : ""}.`;
}

export class Review extends Component {
  #action = new Action();
  // Apply and Discard send the digest of these. Newer ones replace them only when a person has been told.
  #shown = null;
  #waited = false;
  #changes = new Poll(
    () => this.#load(),
    (changes) => !changes.digest,
  );

  #load() {
    const { task } = this.props;
    return get(
      task.waits_for === "review" ? `/sessions/${task.session_id}/changes` : `/tasks/${task.task_id}/changes`,
    );
  }

  componentDidUpdate(before) {
    if (before.task.waits_for !== this.props.task.waits_for) this.#changes.refresh();
  }

  componentWillUnmount() {
    this.#changes.stop();
  }

  get #id() {
    return `review-${this.props.task.task_id}`;
  }

  #showLatest() {
    this.#shown = null;
    focus(this.#id, { preventScroll: true });
  }

  #decide(verb) {
    return () =>
      this.#action.run(async () => {
        const path = `/sessions/${this.props.task.session_id}/${verb}`;
        const refusal = await post(path, { digest: this.#shown.digest }).then(
          () => null,
          (error) => error,
        );
        await Poll.refreshAll();
        if (!refusal || refusal.status === 409) this.#showLatest();
        if (refusal) throw refusal;
      });
  }

  #waiting() {
    const latest =
      this.#changes.value?.files.length > 0 && this.#changes.value.digest ? this.#changes.value : null;
    const shown = (this.#shown ??= latest);
    if (!shown) return { body: loading(this.#changes) };
    const subject = `${this.#id} ${shown.digest}`;
    const others = shown.tasks.filter((id) => id !== this.props.task.task_id);
    return {
      heading: `Apply the staged changes to ${count(shown.files.length, "file")}?`,
      terms: [
        "Nothing in the workspace has changed yet.",
        others.length > 0 && [
          " These include the changes of ",
          others.map((id, index) => [index > 0 && ", ", el("a", { href: taskLink(id) }, `task ${id}`)]),
          ".",
        ],
      ],
      body: diffs(shown.files, true),
      stale: latest && latest.digest !== shown.digest,
      buttons: [
        this.#action.button("button.primary", "Apply changes", asApprover(this.#decide("commit")), subject),
        this.#action.button("button.danger", "Discard", this.#decide("discard"), subject),
        signature(),
      ],
    };
  }

  #settled() {
    const { task } = this.props;
    const { at, undone_by } = task.review;
    const own = this.#changes.value?.digest ? null : this.#changes.value;
    return {
      heading: [pill(standing(task)), " ", whatBecame(task.review)],
      terms: [
        at && moment(at),
        undone_by &&
          undone_by !== task.task_id && [
            " See ",
            el("a", { href: taskLink(undone_by) }, `task ${undone_by}`),
            ".",
          ],
      ],
      body: own ? diffs(own.files, this.#waited) : loading(this.#changes),
      omitted: own?.omitted,
    };
  }

  render({ task }) {
    const waits = task.waits_for === "review";
    this.#waited ||= waits;
    const { heading, terms, body, omitted, stale, buttons } = waits ? this.#waiting() : this.#settled();
    const name = `Staged changes of task ${task.task_id}`;
    return el(
      "section.card",
      { id: this.#id, tabIndex: -1, class: waits && "asks", "aria-label": name },
      heading && el("h2", { "aria-live": "polite" }, heading),
      terms && el("p.terms", terms),
      body,
      omitted > 0 && el("p.dim", `${count(omitted, "more file")} not shown. The audit report has them.`),
      stale &&
        el(
          "p.notice.actions",
          { role: "status" },
          "The staged changes are no longer those above.",
          el("button.end", { type: "button", onClick: () => this.#showLatest() }, "Show the new list"),
        ),
      this.#action.problem(),
      buttons && el("div.actions", buttons),
    );
  }
}

// A task that is still under way may stage more, so there is nothing to review yet.
export const hasReview = (task) =>
  task.waits_for === "review" || (task.review !== null && task.review.outcome !== "waiting");
