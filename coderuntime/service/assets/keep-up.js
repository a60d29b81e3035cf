// Scrolls the page along with a task that is under way, but never away from what a person reads or types.
import { Component, createRef, el } from "./dom.js";

const NEAR_THE_END = 60;

const isBusyWith = (node) => !getSelection().isCollapsed || node.querySelector("input:focus") !== null;

export class KeepUp extends Component {
  #box = createRef();
  #height = 0;
  #wasLive = false;
  #shownRequests = new WeakSet();
  #growth = new ResizeObserver(() => this.#follow());

  componentDidMount() {
    this.#growth.observe(this.#box.current);
  }

  componentWillUnmount() {
    this.#growth.disconnect();
  }

  #follow() {
    const node = this.#box.current;
    const { top, height } = node.getBoundingClientRect();
    const sawTheEnd = top + this.#height <= innerHeight + NEAR_THE_END;
    // A hidden tab has no height. Coming back from it is not growth.
    if (!height) return;
    const grew = height > this.#height;
    this.#height = height;
    if (!this.#wasLive || !grew || !sawTheEnd || isBusyWith(node)) return;
    const asking = [...node.querySelectorAll(".asks")];
    if (!asking.length) return node.scrollIntoView({ block: "end" });
    if (!this.#shownRequests.has(asking[0])) asking[0].scrollIntoView({ block: "nearest" });
    for (const card of asking) this.#shownRequests.add(card);
  }

  render({ live, hidden, children }) {
    this.#wasLive ||= live;
    return el("div", { hidden, ref: this.#box }, children);
  }
}
