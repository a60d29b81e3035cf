// The page is whole without this script, which adds filters, paging and keys. It never writes markup.
"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const texts = new Map();
const rejected = new Set();
let search, steps, pagers;
// Until the lists are paged their tails stay out of the layout, which would take seconds.
document.documentElement.classList.add("scripted", "loading");

// A long list shows a page at a time: hidden rows cost no layout, which keeps 10,000 calls quick.
class Pager {
  constructor(list) {
    this.size = this.limit = Number(list.dataset.page || 60);
    this.items = [...list.children];
    this.revealed = new Set();
    this.button = document.createElement("button");
    this.button.addEventListener("click", () => this.more());
    (list.closest("table") || list).after(this.button);
  }

  draw() {
    const kept = this.items.filter((item) => !rejected.has(item));
    // The last step of a run says how it ended, so it is always in view.
    const last = kept.at(-1)?.matches(".step") ? kept.at(-1) : null;
    const shown = new Set(kept.filter((item, at) => at < this.limit || item === last || this.revealed.has(item)));
    for (const item of this.items) {
      if (item.hidden === shown.has(item)) item.hidden = !shown.has(item);
    }
    this.waiting = kept.filter((item) => !shown.has(item));
    this.button.hidden = !this.waiting.length;
    this.button.textContent = `Show more (${this.waiting.length.toLocaleString("en")} not shown)`;
  }

  more() {
    const next = this.waiting[0];
    this.limit = Math.min(this.limit * 3, this.limit + 1000);
    this.draw();
    next.querySelector("summary, a")?.focus();
  }
}

function textOf(step) {
  if (!texts.has(step)) texts.set(step, step.textContent.toLowerCase());
  return texts.get(step);
}

function filter() {
  const tag = document.querySelector("[name=show]:checked").value;
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const active = tag || words.length;
  rejected.clear();
  let matches = 0;
  if (active) {
    for (const group of all(".block, .session")) rejected.add(group);
    for (const step of steps) {
      if ((!tag || step.dataset.tags.split(" ").includes(tag)) && words.every((word) => textOf(step).includes(word))) {
        matches += 1;
        rejected.delete(step.closest(".block"));
        rejected.delete(step.closest(".session"));
      } else {
        rejected.add(step);
      }
    }
  }
  for (const pager of pagers.values()) pager.draw();
  document.getElementById("matches").textContent = active
    ? `${matches.toLocaleString("en")} of ${steps.length.toLocaleString("en")} steps`
    : "";
}

// Light a step, and its line of code, which scrolls within its own pane.
function light(step) {
  for (const lit of all(".lit")) lit.classList.remove("lit");
  step.classList.add("lit");
  const link = step.querySelector("a.where");
  const line = link && document.getElementById(link.hash.slice(1));
  if (!line) return;
  line.classList.add("lit");
  const pane = line.closest(".source");
  const top = line.getBoundingClientRect().top - pane.getBoundingClientRect().top;
  if (top < 0 || top > pane.clientHeight - line.offsetHeight) pane.scrollTop += top - pane.clientHeight / 2;
}

function go(target) {
  if (rejected.has(target) || rejected.has(target.closest(".session"))) {
    search.value = "";
    document.querySelector("[name=show]").checked = true;
    filter();
  }
  for (let item = target; item.parentElement; item = item.parentElement) {
    const pager = pagers.get(item.parentElement);
    pager?.revealed.add(item);
    pager?.draw();
  }
  const details = target.matches(".step") && target.querySelector("details");
  if (details) details.open = true;
  target.scrollIntoView({ block: details ? "center" : target.matches("li") ? "nearest" : "start" });
  (details ? details.querySelector("summary") : target).focus({ preventScroll: true });
}

function move(by) {
  const shown = steps.filter((step) => !step.closest("[hidden]"));
  const at = shown.indexOf(document.activeElement.closest(".step"));
  shown[at < 0 ? 0 : at + by]?.querySelector("summary").focus();
}

// Links are followed by hand, so that they also work in a frame that has no address of its own.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  const target = link && document.getElementById(link.hash.slice(1));
  if (!target) return;
  event.preventDefault();
  if (link.matches(".where")) light(link.parentElement);
  go(target);
});
document.addEventListener("focusin", (event) => {
  const step = event.target.closest?.(".step");
  if (step) light(step);
});
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === search) {
    if (event.key !== "Enter") return;
    move(1);
  } else if (event.key === "/") {
    search.focus();
  } else if (event.key === "j" || event.key === "k") {
    move(event.key === "j" ? 1 : -1);
  } else {
    return;
  }
  event.preventDefault();
});
document.addEventListener("input", filter);
document.addEventListener("DOMContentLoaded", () => {
  search = document.getElementById("search");
  steps = all(".step");
  pagers = new Map(all("[data-page], .steps").map((list) => [list, new Pager(list)]));
  filter();
  document.documentElement.classList.remove("loading");
  // A link may also name a session by its number, as #s1-9 does.
  const [numbered, number, line] = /^#s(\d+)(?:-(.+))?$/.exec(location.hash) ?? [];
  const session = numbered && document.querySelector(`.session[data-number="${number}"]`);
  const linked = document.getElementById(session ? session.id + (line ? `.${line}` : "") : location.hash.slice(1));
  if (linked) go(linked);
});
