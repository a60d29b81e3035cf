// A value of the server's that is kept fresh while the page shows it.
import { redraw } from "./dom.js";

const EVERY_MS = 2000;
const HIDDEN_MS = 20_000;
const polls = new Set();

export class Poll {
  value = null;
  error = null;
  #load;
  #settled;
  #asked = 0;
  #timer = 0;

  // `load` gives the value. Once `settled` says that it will not change, it is asked for only by `refresh`.
  constructor(load, settled = () => false) {
    this.#load = load;
    this.#settled = settled;
    polls.add(this);
    this.refresh();
  }

  // After this page has changed something, or signed in.
  static refreshAll = () => Promise.all([...polls].map((each) => each.refresh()));

  async refresh() {
    const asked = ++this.#asked;
    clearTimeout(this.#timer);
    const news = await this.#load().then(
      (value) => ({ value, error: null }),
      (error) => ({ error }),
    );
    if (asked !== this.#asked || !polls.has(this)) return;
    Object.assign(this, news);
    if (this.error || !this.#settled(this.value)) {
      this.#timer = setTimeout(() => this.refresh(), document.hidden ? HIDDEN_MS : EVERY_MS);
    }
    await redraw();
  }

  stop() {
    polls.delete(this);
    clearTimeout(this.#timer);
  }
}

document.addEventListener("visibilitychange", () => document.hidden || Poll.refreshAll());
