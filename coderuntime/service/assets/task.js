// One task: its activity, the files that it wrote, and its audit report.
import { Activity } from "./activity.js";
import { approval, cancelButton, outcome, review } from "./cards.js";
import { follow, get, post } from "./client.js";
import { code, el, fill, moment, pill, redraw } from "./dom.js";

const TABS = { activity: "Activity", files: "Files", report: "Audit report" };

export class TaskView {
  #id;
  #tab = "activity";
  #task = null;
  #asked = 0;
  #left = new AbortController();
  #activity = new Activity();
  #onChange;
  #head = el("div.head");
  #status = el("span", { role: "status" });
  #controls = el("div.actions.end");
  #tabs = el("nav.tabs", { "aria-label": "Views" });
  #given = el("div");
  #requests = el("div");
  #outcome = el("div");
  #review = el("div");
  #story = el("div", this.#given, this.#activity.list, this.#requests, this.#outcome, this.#review);
  #other = el("div");
  #height = 0;
  #watchedLive = false;
  // Keeps up with a task that is under way, unless the reader has scrolled back.
  #growth = new ResizeObserver(() => {
    const { top, height } = this.#story.getBoundingClientRect();
    const sawTheEnd = top + this.#height <= innerHeight + 40;
    if (this.#watchedLive && sawTheEnd && height > this.#height) this.#story.scrollIntoView({ block: "end" });
    this.#height = height;
  });

  constructor(root, id, onChange) {
    this.#id = id;
    this.#onChange = onChange;
    const title = el("h1", { id: "title", tabindex: -1 }, "Task ", el("code", id));
    fill(root, el("div.top", title, this.#status, this.#controls), this.#head, this.#tabs, this.#story, this.#other);
    fill(this.#tabs, Object.entries(TABS).map(([tab, name]) => el("a", { href: `#/tasks/${id}/${tab}` }, name)));
    title.focus();
    this.#growth.observe(this.#story);
    this.refresh();
    follow(id, this.#left.signal, (kind, data) => (kind === "status" ? this.refresh() : this.#activity.hear(kind, data)));
  }

  get id() {
    return this.#id;
  }

  close() {
    this.#left.abort();
    this.#growth.disconnect();
  }

  show(tab) {
    this.#tab = tab in TABS ? tab : "activity";
    for (const link of this.#tabs.children) link.ariaCurrent = link.hash.endsWith(`/${this.#tab}`) ? "page" : null;
    this.#story.hidden = this.#tab !== "activity";
    this.#drawOther();
  }

  refresh = async () => {
    const asked = ++this.#asked;
    try {
      const task = await get(`/tasks/${this.#id}`);
      const changes = await get(`/sessions/${task.session_id}/changes`);
      if (asked === this.#asked && !this.#left.signal.aborted) this.#draw(task, changes);
    } catch (error) {
      if (!this.#task) redraw(this.#head, error.message, () => el("p.error", { role: "alert" }, error.message));
    }
  };

  #draw(task, changes) {
    const news = this.#task?.status !== task.status;
    const open = !task.finished_at;
    this.#task = task;
    this.#watchedLive ||= open;
    redraw(this.#status, task.status, () => pill(task.status));
    redraw(this.#controls, open, () => (open ? cancelButton(task, this.refresh) : []));
    redraw(this.#head, task.finished_at, () => facts(task));
    redraw(this.#given, task.text, () => el("ol.activity", el("li",
      el("span.what", task.kind === "code" ? "Snippet" : "Task"),
      task.kind === "code" ? code(task.text) : el("p.prose.given", task.text))));
    const source = task.kind === "code" ? task.text : this.#activity.lastCode;
    redraw(this.#requests, [task.pending, source], () => task.pending.map((each) => approval(task, each, source, this.refresh)));
    redraw(this.#outcome, task.status, () => outcome(task));
    redraw(this.#review, [open, changes], () => !open && review(task, changes, this.refresh));
    this.#onChange(task);
    if (news) {
      this.#drawOther();
      this.#requests.firstChild?.scrollIntoView({ block: "nearest" });
    }
  }

  async #drawOther() {
    const holder = el("div");
    fill(this.#other, holder);
    try {
      if (this.#tab === "report" && this.#task) await this.#frame(holder, null);
      if (this.#tab === "files" && this.#task) await this.#files(holder);
    } catch (error) {
      fill(holder, el("p.card.dim", error.message));
    }
  }

  // Neither frame shares this page's origin. A preview runs no script; the report runs only its own.
  async #frame(holder, path) {
    const { url } = await post(`/tasks/${this.#id}/views`, { path });
    const sandbox = path === null ? "allow-scripts" : "";
    const title = path === null ? "Audit report" : `Preview of ${path}`;
    fill(holder, el(path === null ? "iframe.report" : "iframe.preview", { sandbox, title, src: url }));
  }

  async #files(holder) {
    const { files } = await get(`/tasks/${this.#id}/files`);
    if (!files.length) throw new Error("The task has written no files.");
    const stage = el("div");
    const choose = async (button, path) => {
      for (const each of holder.querySelectorAll("button")) each.ariaPressed = String(each === button);
      const place = el("div");
      fill(stage, place, el("p.dim", "As the task wrote it, with scripts and the network off."));
      await this.#frame(place, path).catch((error) => fill(place, el("p.card.error", error.message)));
    };
    const item = ({ path, previewable }) => el("li", previewable
      ? el("button", { type: "button", onclick: (event) => choose(event.currentTarget, path) }, path)
      : el("span.dim", path));
    fill(holder, el("ul.files", files.map(item)), stage);
    holder.querySelector("button")?.click();
  }
}

function facts(task) {
  const seconds = (new Date(task.finished_at) - new Date(task.started_at)) / 1000;
  const took = task.finished_at && task.started_at && `took ${seconds < 1 ? `${seconds * 1000} ms` : `${seconds.toFixed(1)} s`}`;
  return [
    moment(task.created_at),
    took && el("span", took),
    task.session_id !== task.task_id && el("span", "session ", el("code", task.session_id)),
    ...Object.entries(task.labels).map(([name, value]) => el("span.label", `${name}=${value}`)),
  ];
}
