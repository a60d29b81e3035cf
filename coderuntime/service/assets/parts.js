// Small pieces that several views show.
import { el, memo } from "./dom.js";

const TONES = {
  done: "ok",
  ok: "ok",
  approved: "ok",
  applied: "ok",
  running: "busy",
  "needs approval": "warn",
  pending: "warn",
  "to review": "warn",
  staged: "warn",
  unknown: "warn",
  medium: "warn",
  failed: "bad",
  error: "bad",
  denied: "bad",
  invalid: "bad",
  high: "bad",
};

export const statusName = (status) => (status === "paused" ? "needs approval" : status);

export const pill = (status) => el("span.pill", { class: TONES[statusName(status)] }, statusName(status));

const STANDINGS = { waiting: "to review", committed: "applied", unknown: "outcome unknown" };

// What became of the changes that a task staged, if it staged any.
export const standing = ({ review }) => review && (STANDINGS[review.outcome] ?? review.outcome);

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 3);
  return power ? `${Number((bytes / 1024 ** power).toFixed(1))} ${"KMG"[power - 1]}iB` : count(bytes, "byte");
}

export function duration(ms) {
  if (ms < 1000) return `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
  return ms < 120_000 ? `${(ms / 1000).toFixed(1)} s` : `${Math.round(ms / 60_000)} min`;
}

const TIME = new Intl.DateTimeFormat([], { timeStyle: "short" });
const DAY_AND_TIME = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });

export function moment(text) {
  const date = new Date(text);
  const today = date.toDateString() === new Date().toDateString();
  return el("time", { dateTime: text, title: text }, (today ? TIME : DAY_AND_TIME).format(date));
}

export const labels = (given) =>
  Object.entries(given).map(([name, value]) => el("span.label", `${name}=${value}`));

// A request to move names its source twice, as it both reads and removes it.
export const resources = (call) => [...new Set(call.resources)].join(", ");

const RIGHT_TO_LEFT = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]";
const PHRASE = new RegExp(`(${RIGHT_TO_LEFT}+(?:[ \u200c]${RIGHT_TO_LEFT}+)*)`, "u");

// Left alone, two Hebrew or Arabic names change places, and a move reads the wrong way round.
export const inOrder = (text) => text.split(PHRASE).map((part, at) => (at % 2 ? el("bdi", part) : part));

export const exactName = (text) => el("code.exact", inOrder(text.replaceAll("\n", "\\u{a}")));

export const title = (...children) => el("h1", { id: "title", tabIndex: -1 }, ...children);

export const empty = (heading, text) => el("div.empty", el("p", el("b", heading)), text && el("p", text));

// What stands for a poll's value until there is one.
export const loading = (poll) =>
  poll.error ? el("p.card.error", { role: "alert" }, poll.error.message) : el("p.loading", "Loading…");

// What goes with a poll's value once it can't be refreshed. The header tells of a lost connection.
export const outdated = ({ value, error }) =>
  value && error?.status && el("p.notice", { role: "alert" }, `This may be out of date. ${error.message}`);

// Many systems draw no scroll bar, so a block that shows only a part of its text has to say so.
const clipping = new ResizeObserver((entries) => {
  for (const { target } of entries)
    target.toggleAttribute("data-clipped", target.scrollHeight > target.clientHeight + 1);
});
const watch = (box) => {
  clipping.observe(box, { box: "border-box" });
  return () => clipping.unobserve(box);
};

function showAll({ target }) {
  target.previousSibling.style.maxHeight = "none";
  target.previousSibling.focus({ preventScroll: true });
}

// It takes focus, so that the keyboard can scroll it.
export const block = (kind, ...children) =>
  el(
    "div.block",
    el(`pre.${kind}`, { tabIndex: 0, ref: watch }, ...children),
    el("button", { type: "button", onClick: showAll }, "There is more below. Show all"),
  );

export const code = memo((text, first = 1, marked = 0) => {
  const lines = text.replace(/\r?\n$/, "").split(/\r\n?|\n/);
  return block(
    "code",
    lines.map((line, index) =>
      el(
        "span",
        { class: first + index === marked && "marked", "data-line": first + index },
        inOrder(`${line}\n`),
      ),
    ),
  );
});

export const diff = memo((text) => {
  let inHunk = false;
  return block(
    "diff",
    text
      .replace(/\n$/, "")
      .split("\n")
      .map((line) => {
        inHunk = line.startsWith("@@") || (inHunk && /^[-+ \\]/.test(line));
        return el(
          "span",
          { class: inHunk ? { "+": "added", "-": "removed", "@": "hunk" }[line[0]] : "head" },
          inOrder(`${line}\n`),
        );
      }),
  );
});

export function answer({ approved, by, reason }) {
  const verdict = approved ? "Approved" : by ? "Refused" : "Not approved";
  return `${verdict}${by ? ` by ${by}` : ""}${reason ? `: ${reason}` : ""}`;
}
