// What a task has done so far. Its history is the one source, and an event only says that this has grown.
import { get } from "./client.js";
import { redraw } from "./dom.js";
import { follow, pause, RETRY_MS } from "./events.js";

const BETWEEN_READS_MS = 120;

export class Story {
  entries = [];
  loaded = false;
  error = null;
  #taskId;
  #left = new AbortController();
  #logged = new Map();
  #cursor = null;
  #behind = false;
  #reading = false;

  constructor(taskId, onStatus) {
    this.#taskId = taskId;
    follow(taskId, this.#left.signal, (kind) => {
      if (kind === "status") onStatus();
      this.#catchUp();
    });
    this.#catchUp();
  }

  stop() {
    this.#left.abort();
  }

  get lastCode() {
    return this.entries.findLast((entry) => entry.kind === "code")?.text;
  }

  answerTo(requestId) {
    return this.entries.findLast((entry) => entry.call?.request_id === requestId)?.call.approval;
  }

  async #catchUp() {
    this.#behind = true;
    if (this.#reading) return;
    this.#reading = true;
    while (this.#behind && !this.#left.signal.aborted) {
      this.#behind = false;
      this.error = await this.#read().then(
        () => null,
        (error) => error,
      );
      this.#behind ||= this.error !== null;
      redraw();
      await pause(this.error ? RETRY_MS : BETWEEN_READS_MS);
    }
    this.#reading = false;
  }

  async #read() {
    let part;
    do {
      const query = this.#cursor === null ? "" : `?cursor=${encodeURIComponent(this.#cursor)}`;
      part = await get(`/tasks/${this.#taskId}/history${query}`, { signal: this.#left.signal });
      for (const entry of part.entries) this.#logged.set(entry.key, entry);
      this.#cursor = part.cursor;
    } while (part.more);
    const live = part.live.map((entry) => [entry.key, { ...entry, live: true }]);
    this.entries = [...new Map([...this.#logged, ...live]).values()];
    this.loaded = true;
  }
}
