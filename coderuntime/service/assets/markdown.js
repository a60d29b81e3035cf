// A model's Markdown. markdown-it only parses: the nodes are made here, of the few kinds below, and none has
// an address. So the text can run nothing and load nothing, and no link can carry data out by a click.
import { el, memo } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const parser = new MarkdownIt({ html: false });
const PLAIN = new Set(["p", "blockquote", "ul", "li", "em", "strong", "s", "thead", "tbody", "tr"]);

const attribute = (token, name) => String(token.attrGet(name) ?? "");
const address = (token, name) => el("span.address", parser.normalizeLinkText(attribute(token, name)));

function container(token, inside) {
  const { tag } = token;
  if (PLAIN.has(tag) && !token.hidden) return el(tag, inside);
  if (/^h\d$/.test(tag)) return el(`h${Math.min(Math.max(Number(tag[1]) + 1, 3), 6)}`, inside);
  if (tag === "ol") return el("ol", { start: Number(attribute(token, "start") || 1) }, inside);
  if (tag === "table") return el("div.table", { tabIndex: 0 }, el("table", inside));
  if (tag === "th" || tag === "td")
    return el(tag, { class: attribute(token, "style").match(/right|center/)?.[0] }, inside);
  if (tag === "a")
    return token.markup === "autolink" ? address(token, "href") : [inside, " (", address(token, "href"), ")"];
  return inside;
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return nodes(token.children);
    case "code_inline":
      return el("code", token.content);
    case "code_block":
    case "fence":
      return el("pre", { tabIndex: 0 }, token.content);
    case "softbreak":
    case "hardbreak":
      return el("br");
    case "hr":
      return el("hr");
    case "image":
      return el("span.dim", "[picture: ", token.content, " ", address(token, "src"), "]");
    default:
      return token.content;
  }
}

// Emphasis nests as deep as the text says, and drawing it would overflow the stack.
const DEEPEST = 40;

function nodes(tokens) {
  const open = [{ inside: [] }];
  let tooDeep = 0;
  for (const token of tokens) {
    if (token.nesting === 0) {
      open.at(-1).inside.push(leaf(token));
    } else if (tooDeep || (token.nesting > 0 && open.length > DEEPEST)) {
      tooDeep += token.nesting;
    } else if (token.nesting > 0) {
      open.push({ token, inside: [] });
    } else {
      const closed = open.pop();
      open.at(-1).inside.push(container(closed.token, closed.inside));
    }
  }
  return open[0].inside;
}

export const markdown = memo((text) => el("div.markdown", nodes(parser.parse(text, {}))));
