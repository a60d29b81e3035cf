// Elements are built from text nodes only, so nothing that a model or snippet wrote becomes markup.

// Controls, bidi and zero-width marks and tag characters: each could hide or reorder what is approved.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u180e\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ufeff\ufff9-\ufffb\u{e0000}-\u{e007f}]/gu;
const TONES = {
  done: "ok", ok: "ok", running: "busy", paused: "warn", unknown: "warn",
  failed: "bad", error: "bad", denied: "bad", invalid: "bad",
};

export const byId = (id) => document.getElementById(id);

export function visible(text) {
  const spell = (found) => `\\u{${found.codePointAt(0).toString(16)}}`;
  return String(text).replaceAll("\r\n", "\n").replace(UNSEEN, spell);
}

// el("p.dim", {title: "x"}, "text", child). Properties that start with "on" are listeners.
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [key, value] of Object.entries(children.shift())) {
      if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
      else node.setAttribute(key, value);
    }
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  const present = children.flat(2).filter((child) => child);
  node.replaceChildren();
  for (const child of present) node.append(child instanceof Node ? child : visible(child));
  return node;
}

// Redraws only when `state` has changed, so that focus and half-typed text survive a refresh of the data.
export function redraw(node, state, draw) {
  const key = JSON.stringify(state);
  if (node.drawn === key) return;
  node.drawn = key;
  fill(node, draw());
}

export function pill(status) {
  return el(`span.pill.${TONES[status] ?? "plain"}`, status === "paused" ? "needs approval" : status);
}

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

export function moment(text) {
  const date = new Date(text);
  const day = date.toDateString() === new Date().toDateString() ? {} : { dateStyle: "medium" };
  return el("time", { datetime: text, title: text }, date.toLocaleString([], { ...day, timeStyle: "short" }));
}

// A block that may scroll takes focus, so that the keyboard can scroll it.
export const block = (kind, ...children) => el(`pre.${kind}`, { tabindex: 0 }, ...children);

export function code(text, first = 1, marked = 0) {
  const lines = text.replace(/\r?\n$/, "").split(/\r\n?|\n/);
  return block("code", lines.map((line, index) =>
    el(first + index === marked ? "span.marked" : "span", { "data-line": first + index }, line, "\n")));
}

export function diff(text) {
  let inHunk = false;
  return block("diff", text.replace(/\n$/, "").split("\n").map((line) => {
    inHunk = line.startsWith("@@") || (inHunk && /^[-+ \\]/.test(line));
    const kind = inHunk ? { "+": "added", "-": "removed", "@": "hunk" }[line[0]] : "head";
    return el(kind ? `span.${kind}` : "span", line, "\n");
  }));
}
