// A task's events as they arrive: the model's text, code, output and calls.
import { block, code, count, el, fill, pill, visible } from "./dom.js";

const MOST_ROWS = 2000;
const MOST_PIECES = 4000;
const LABELS = { text: "Model", reasoning: "Thinking", stdout: "Output", stderr: "Errors" };

export class Activity {
  list = el("ol.activity", { "aria-label": "Activity" });
  lastCode = "";
  #calls = new Map();
  #open = null;
  #said = [];

  hear(kind, data) {
    if (kind in LABELS) return this.#write(kind, data.text);
    if (kind === "call.start" || kind === "call.end") return this.#call(data.call);
    if (kind === "progress") return this.#call(data.call, data.text);
    if (kind === "reset") {
      this.list.replaceChildren();
      this.#calls.clear();
      this.#open = null;
      if (data.dropped) this.#note(`${count(data.dropped, "earlier event")} left out. The audit report has the record.`);
    } else if (kind === "request") {
      this.#said = [];
      this.#open = null;
    } else if (kind === "retry") {
      for (const row of this.#said.splice(0)) row.remove();
      this.#note(data.text);
    } else if (kind === "code") {
      this.lastCode = data.text ?? "";
      this.#row(`Step ${data.step}`, code(this.lastCode));
    } else if (kind === "observation") {
      this.#row("", el("details", el("summary", "What the model was told"), block("output", data.text)));
    } else if (kind === "check") {
      this.#row("Check", block("output", data.text));
    } else if (kind === "notice") {
      this.#note(data.text);
    }
  }

  #note(text) {
    this.#row("", el("p.dim", text));
  }

  #row(label, body) {
    const row = el("li", el("span.what", label), body);
    this.#open = null;
    this.list.append(row);
    if (this.list.childElementCount > MOST_ROWS) this.list.firstChild.remove();
    return row;
  }

  #write(kind, text) {
    if (this.#open?.kind !== kind) {
      const spoken = kind === "text" || kind === "reasoning";
      const body = spoken ? el(`p.prose.${kind}`) : block(`output.${kind}`);
      const row = this.#row(LABELS[kind], body);
      if (spoken) this.#said.push(row);
      this.#open = { kind, body };
    }
    const { body } = this.#open;
    body.append(visible(text));
    if (body.childNodes.length > MOST_PIECES) body.firstChild.remove();
    if (body.following) return;
    // Once a frame, since measuring after each piece would lay the page out each time.
    body.following = requestAnimationFrame(() => {
      body.following = 0;
      if (body.scrollTop >= (body.end ?? 0) - 8) body.scrollTop = body.scrollHeight;
      body.end = body.scrollHeight - body.clientHeight;
    });
  }

  #call(call, progress) {
    if (!this.#calls.has(call.call)) this.#calls.set(call.call, this.#row("Call", el("div.call")).lastChild);
    const args = Object.entries(call.args ?? {}).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
    const ended = call.status !== "running";
    fill(
      this.#calls.get(call.call),
      el("code", el("b", call.name), " ", call.resources.join(", ") || args.join(", ")),
      el("span.dim", [call.line && `line ${call.line}`, ended && `${call.duration_ms.toFixed(1)} ms`].filter(Boolean).join(" · ")),
      pill(call.status),
      progress && el("span.dim", visible(progress)),
      call.error && el("p.error", call.error),
    );
    if (ended) this.#calls.delete(call.call);
  }
}
