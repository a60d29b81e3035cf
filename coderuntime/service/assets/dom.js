// How the page is drawn. Views are functions of state, and Preact changes only the nodes that differ, so a
// redraw leaves alone what a person has typed, selected, focused, unfolded or scrolled.
// Every string becomes a text node, so nothing that a model or snippet wrote becomes markup.
import { drawSteadily } from "./steady.js";
import { Component, createRef, h, render } from "./vendor/preact.mjs";

export { Component, createRef, h };

// Controls, and all that is drawn as nothing (DI, default ignorable): each could hide or reorder text.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufff9-\ufffb\p{DI}]/gu;
// Emoji and some scripts need a choice of style or a joiner, so one of each may follow their characters.
const NEEDED = /(?<=[^\p{ASCII}\p{DI}])[\ufe0e\ufe0f]|(?<=[^\p{ASCII}\p{DI}]\ufe0f?)[\u200c\u200d]/uy;

function spell(found, at, text) {
  NEEDED.lastIndex = at;
  return NEEDED.test(text) ? found : `\\u{${found.codePointAt(0).toString(16)}}`;
}

const visible = (text) => text.replaceAll("\r\n", "\n").replace(UNSEEN, spell);

// A child that is left out keeps its place, so that its neighbours keep their nodes when it comes.
function child(given) {
  if (Array.isArray(given)) return given.map(child);
  return (typeof given === "string" ? visible(given) : given) || null;
}

// el("p.dim", {title: "x"}, "text", child). The page is redrawn after each listener.
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const props = children[0]?.constructor === Object ? { ...children.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || undefined;
  for (const [key, listener] of Object.entries(props)) {
    if (!key.startsWith("on") || !listener) continue;
    props[key] = (event) => {
      listener(event);
      redraw();
    };
  }
  return h(tag, props, ...children.map(child));
}

// For a view that is costly, and depends on its arguments alone: it is drawn again only when they change.
export function memo(view) {
  class Memo extends Component {
    shouldComponentUpdate({ args }) {
      return args.some((each, index) => each !== this.props.args[index]);
    }

    render({ args }) {
      return view(...args);
    }
  }
  return (...args) => h(Memo, { args });
}

let draw = () => {};
let drawn = null;

export function mount(view, root) {
  draw = () => drawSteadily(() => render(view(), root));
  draw();
}

// Call it after changing any state. It resolves once the page shows the change.
export function redraw() {
  return (drawn ??= Promise.resolve().then(() => {
    drawn = null;
    draw();
  }));
}

export async function focus(id, options) {
  await redraw();
  document.getElementById(id)?.focus(options);
}
