// Text that grows, as a terminal would leave it: a carriage return writes over its line. Colours are dropped.
import { Component, createRef, el, h } from "./dom.js";

const STYLING = /\x1b\[[0-9;?]*[mKhl]/g;

function overwritten(line) {
  return line
    .replace(STYLING, "")
    .split("\r")
    .reduce((under, over) => over + under.slice(over.length));
}

const atEnd = (node) => node.scrollTop + node.clientHeight >= node.scrollHeight - 8;

// A box that keeps up with what is added to it while it is `live`, unless its reader has scrolled back.
export class Following extends Component {
  #box = this.props.ref ?? createRef();
  #keepsUp = this.props.live;

  componentDidMount() {
    this.componentDidUpdate();
  }

  componentWillUpdate({ live }) {
    this.#keepsUp = (live || this.props.live) && atEnd(this.#box.current);
  }

  componentDidUpdate() {
    if (this.#keepsUp) this.#box.current.scrollTop = this.#box.current.scrollHeight;
  }

  render({ name, content }) {
    return el(name, { tabIndex: 0, ref: this.#box }, content);
  }
}

export class Output extends Component {
  // Whole lines keep their text nodes, so that a selection in them outlasts further output.
  #pieces = [];
  #finished = "";
  #box = createRef();

  // Of much live output the server has only the end, which must not replace the start under a reader's eyes.
  shouldComponentUpdate({ text, live }) {
    if (text === this.props.text && live === this.props.live) return false;
    return !live || text.startsWith(this.#finished) || atEnd(this.#box.current);
  }

  render({ kind, text, live }) {
    if (!text.startsWith(this.#finished)) [this.#pieces, this.#finished] = [[], ""];
    const lines = text.slice(this.#finished.length).split("\n");
    const last = lines.pop();
    if (lines.length) this.#pieces.push(lines.map((line) => `${overwritten(line)}\n`).join(""));
    this.#finished = text.slice(0, text.length - last.length);
    const content = [...this.#pieces, overwritten(last)];
    return h(Following, { name: `pre.${kind}`, live, content, ref: this.#box });
  }
}
