// Answering several requests at once. Only those that a person has ticked are sent.
import { Action } from "./action.js";
import { send } from "./approvals.js";
import { callers } from "./client.js";
import { Component, el, focus } from "./dom.js";
import { count } from "./parts.js";
import { cardId, reasonField } from "./request.js";
import { rests } from "./steady.js";

export function selectAll({ waiting }) {
  const all = waiting.length > 0 && waiting.every((asked) => asked.chosen);
  const subject = `all up to ${waiting.at(-1)?.request.id}`;
  const onChange = () => rests(subject) || waiting.forEach((asked) => (asked.chosen = !all));
  return (
    callers.approver &&
    el(
      "label.choice",
      el("input", {
        type: "checkbox",
        checked: all,
        disabled: !waiting.length,
        "aria-disabled": rests(subject),
        "data-decides": subject,
        onChange,
      }),
      "Select all requests",
    )
  );
}

export class Several extends Component {
  reason = "";
  #action = new Action();
  #report = "";

  #button(kind, label, approved, chosen) {
    return this.#action.button(kind, `${label} ${chosen.length}`, () =>
      this.#action.run(async () => {
        const refused = await send(chosen, approved, this.reason);
        this.reason = "";
        const taken = count(chosen.length - refused.length, "request");
        this.#report = `${approved ? "Approved" : "Refused"} ${taken}.`;
        if (refused.length)
          this.#report += ` The server did not take ${count(refused.length, "answer")}. Each card says why.`;
        focus(refused.length ? cardId(refused[0]) : "several", {
          preventScroll: !refused.length,
        });
      }),
    );
  }

  render({ approvals }) {
    const chosen = approvals.waiting.filter((asked) => asked.chosen);
    return [
      el("p.dim", { id: "several", tabIndex: -1, role: "status" }, this.#report),
      (chosen.length > 0 || this.#action.error) &&
        el(
          "section.card.several",
          { "aria-label": "Selected requests" },
          this.#action.problem(),
          chosen.length > 0 &&
            el(
              "div.actions",
              el("b.keys", `${chosen.length} selected`),
              reasonField(this, "Reason for all"),
              this.#button("button.primary", "Approve", true, chosen),
              this.#button("button.danger", "Refuse", false, chosen),
            ),
        ),
    ];
  }
}
