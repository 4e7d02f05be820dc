// A model's Markdown as elements. markdown-it only parses: HTML in the text stays text, an image
// becomes a link, and a link leads only to the web or to mail.

import { h } from "./dom.js";
import MarkdownIt from "./markdown-it.js";
import { copyButton } from "./widgets.js";

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url.trim());

const MOST_ROWS = 12;
const CITATION = /\[(\d{1,3}(?:, ?\d{1,3})*)\]/;
// The page has the first level of headings.
const HEADINGS = { h1: "h2", h2: "h3", h3: "h4", h4: "h5", h5: "h6" };

export const link = (href, ...children) => h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children);

function withCitations(text, cite) {
  return text.split(CITATION).flatMap((piece, at) => {
    if (at % 2 === 0) return piece;
    const marks = piece.split(",").map((number) => cite(Number(number)));
    return marks.every(Boolean) ? marks : `[${piece}]`;
  });
}

const codeBlock = ({ info, content }) =>
  h(
    "div",
    { class: "code" },
    h("div", { class: "code-head" }, h("span", null, info.trim().split(/\s/)[0] || "text"), copyButton("Copy code", () => content)),
    h("pre", { tabindex: 0 }, h("code", null, content.replace(/\n$/, ""))),
  );

function leaf(token, cite) {
  switch (token.type) {
    case "inline":
      return build(token.children, cite).nodes;
    case "text":
      return cite ? withCitations(token.content, cite) : token.content;
    case "code_inline":
      return h("code", null, token.content);
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "image": {
      const label = `Image: ${token.content || "untitled"}`;
      return cite && token.attrGet("src") ? link(token.attrGet("src"), label) : label;
    }
    case "softbreak":
    case "hardbreak":
    case "hr":
      return h(token.tag);
    default:
      return token.content;
  }
}

function container(token, children) {
  if (token.hidden) return children;
  if (token.tag === "a") return token.attrGet("href") ? link(token.attrGet("href"), children) : children;
  if (token.tag === "table") return h("div", { class: "table", tabindex: 0 }, h("table", null, children));
  const align = token.attrGet("style")?.split(":")[1];
  return h(HEADINGS[token.tag] ?? token.tag, { start: token.attrGet("start"), "data-align": align }, children);
}

// `lines` has the line on which each outermost node begins, and `rows` those of the last one's rows.
function build(tokens, cite) {
  const open = [{ children: [] }];
  const lines = [];
  let rows = [];
  for (const token of tokens) {
    if (open.length === 1 && token.map) {
      lines.push(token.map[0]);
      rows = [];
    }
    const isItem = token.type === "list_item_open" && open.length === 2;
    if (isItem || (token.type === "tr_open" && open.length === 3)) rows.push(token.map[0]);
    if (token.nesting === 1) {
      open.push({ token, children: [] });
    } else {
      const closed = token.nesting === -1 && open.pop();
      const isInLink = open.some((it) => it.token?.tag === "a");
      open.at(-1).children.push(closed ? container(closed.token, closed.children.flat()) : leaf(token, isInLink ? null : cite));
    }
  }
  return { nodes: open[0].children.flat(), lines, rows };
}

function startOfLine(text, line) {
  const ends = /\r\n?|\n/g;
  for (let count = 0; count < line; count++) ends.exec(text);
  return ends.lastIndex;
}

// The element that has a list's items, or a table's rows.
const rowsOf = (node) => (node.tag === "div" ? node.children[0].children[1] : node);

// While a text grows, only its end is parsed again: two blocks, or a long list's or table's last rows.
export class Markdown {
  #done = "";
  #blocks = [];
  #begun = null; // What is done of the block with which the rest begins.
  #last = {};

  // `cite` gives the mark for a source's number, and `sources` changes whenever its answers would.
  render(text, isGrowing, cite, sources) {
    const last = this.#last;
    if (text === last.text && isGrowing === last.isGrowing && sources === last.sources) return last.nodes;
    const definesLinks = !isGrowing && text.includes("]:");
    if (definesLinks || sources !== last.sources || !text.startsWith(this.#done)) [this.#done, this.#blocks, this.#begun] = ["", [], null];
    const head = this.#begun?.head ?? "";
    const rest = head + text.slice(this.#done.length);
    const { nodes, lines, rows } = build(parser.parse(rest, {}), cite);
    if (this.#begun) {
      const { props, children } = this.#begun.rows;
      Object.assign(rowsOf(nodes[0]), { props, children: children.concat(rowsOf(nodes[0]).children) });
    }
    this.#last = { text, isGrowing, sources, nodes: [...this.#blocks, ...nodes] };
    const finish = (blocksLeft, line, begun) => {
      [this.#blocks, this.#begun] = [this.#last.nodes.slice(0, -blocksLeft), begun];
      this.#done += rest.slice(head.length, startOfLine(rest, line));
    };
    if (rows.length > MOST_ROWS) {
      const [node, start] = [nodes.at(-1), lines.at(-1)];
      const { props, children } = rowsOf(node);
      const header = node.tag === "div" ? rest.slice(startOfLine(rest, start), startOfLine(rest, start + 2)) : "";
      finish(1, rows.at(-2), { head: header, rows: { props, children: children.slice(0, -2) } });
    } else if (nodes.length > 2) {
      finish(2, lines.at(-2), null); // The last block may yet turn out to be part of the one before it.
    }
    return this.#last.nodes;
  }
}
