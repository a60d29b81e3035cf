// The card of one request: the call, the code that made it, what it would change, and the answer.
import { send } from "./approvals.js";
import { callers } from "./client.js";
import { el, focus } from "./dom.js";
import { answer, block, code, diff, exactName, inOrder, moment, resources } from "./parts.js";
import { asApprover, signature } from "./sign-in.js";

const CONTEXT_LINES = 3;

// The lines round the call, if `source` is the code that made it. An earlier run's function may have.
function excerpt(request, source = "") {
  const lines = source.split(/\r\n?|\n/);
  if (lines[request.line - 1]?.trim() !== request.source)
    return code(request.source, request.line, request.line);
  const first = Math.max(request.line - CONTEXT_LINES, 1);
  return code(lines.slice(first - 1, request.line + CONTEXT_LINES).join("\n"), first, request.line);
}

function evidence(request, source) {
  const given = Object.entries(request.args).map(([name, value]) => `${name} = ${JSON.stringify(value)}\n`);
  const args = given.length > 0 && block("arguments", inOrder(given.join("")));
  return [
    el(
      "p.terms",
      "Rule: ",
      request.rule,
      request.reason && ` (${request.reason})`,
      " · expires ",
      moment(request.expires_at),
    ),
    request.source && excerpt(request, source),
    request.preview ? [diff(request.preview), args && el("details", el("summary", "Arguments"), args)] : args,
  ];
}

export function reasonField(holder, label, props) {
  return el("input.reason", {
    "aria-label": label,
    placeholder: `${label} (optional)`,
    maxLength: 2000,
    value: holder.reason,
    onInput: (event) => (holder.reason = event.target.value),
    ...props,
  });
}

export const cardId = ({ request }) => `request-${request.id}`;

function heading(asked, choosable) {
  const { request, waits } = asked;
  const on = resources(request);
  const subject = [el("code", request.name), on && [" on ", exactName(on)]];
  const onChange = (event) => (asked.chosen = event.target.checked);
  const box = el("input", { type: "checkbox", disabled: !waits, checked: waits && asked.chosen, onChange });
  const words = el("span", waits ? ["Approve ", subject, "?"] : subject);
  return el("h2", el("label.choice", choosable && callers.approver && box, words));
}

function answerButton(asked, kind, label, approved) {
  const act = async () => {
    await send([asked], approved);
    if (!asked.waits) focus(cardId(asked), { preventScroll: true });
  };
  return asked.action.button(
    kind,
    label,
    asApprover(() => asked.action.run(act)),
    asked.request.id,
  );
}

function answerRow(asked, given) {
  const { waits } = asked;
  const verdict = given ? answer(given) : "It no longer waits for an answer.";
  return el(
    "div.actions.answer",
    (waits || asked.reason) && reasonField(asked, "Reason", { readOnly: !waits }),
    waits && answerButton(asked, "button.primary", "Approve", true),
    waits && answerButton(asked, "button.danger", "Refuse", false),
    waits && signature(),
    el("p.verdict", { role: "status", class: given && (given.approved ? "yes" : "no") }, !waits && verdict),
  );
}

// `logged` is its answer as the log has it. A `brief` card leaves out what there was to judge it by.
export function requestCard(asked, { source, logged, choosable, brief }) {
  const { request, action, waits } = asked;
  const id = cardId(asked);
  const name = `Approval of ${request.name}, request ${request.id}`;
  return el(
    "section.card",
    { key: id, id, tabIndex: -1, class: waits ? "asks" : brief && "past", "aria-label": name },
    heading(asked, choosable),
    !brief && evidence(request, source),
    action.problem(),
    answerRow(asked, logged ?? asked.answer),
  );
}
