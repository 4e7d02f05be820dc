// A model's Markdown as elements. markdown-it only parses: HTML in the text stays text, an image
// becomes a link, and a link leads only to the web or to mail.

import { h } from "./dom.js";
import MarkdownIt from "./markdown-it.js";
import { copyButton } from "./widgets.js";

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url.trim());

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

// `lines` has the line on which each of the outermost nodes begins.
function build(tokens, cite) {
  const open = [{ children: [] }];
  const lines = [];
  for (const token of tokens) {
    if (open.length === 1 && token.map) lines.push(token.map[0]);
    if (token.nesting === 1) {
      open.push({ token, children: [] });
    } else {
      const closed = token.nesting === -1 && open.pop();
      const isInLink = open.some((it) => it.token?.tag === "a");
      open.at(-1).children.push(closed ? container(closed.token, closed.children.flat()) : leaf(token, isInLink ? null : cite));
    }
  }
  return { nodes: open[0].children.flat(), lines };
}

function startOfLine(text, line) {
  const ends = /\r\n?|\n/g;
  for (let count = 0; count < line; count++) ends.exec(text);
  return ends.lastIndex;
}

// While a text grows, only its last blocks are parsed again.
export class Markdown {
  #done = "";
  #blocks = [];
  #last = {};

  // `cite` gives the mark for a source's number, and `sources` changes whenever its answers would.
  render(text, isGrowing, cite, sources) {
    const last = this.#last;
    if (text === last.text && isGrowing === last.isGrowing && sources === last.sources) return last.nodes;
    if (!isGrowing || sources !== last.sources || !text.startsWith(this.#done)) [this.#done, this.#blocks] = ["", []];
    const rest = text.slice(this.#done.length);
    const { nodes, lines } = build(parser.parse(rest, {}), cite);
    this.#last = { text, isGrowing, sources, nodes: [...this.#blocks, ...nodes] };
    // The last block may yet turn out to be part of the one before it.
    if (nodes.length > 2) {
      this.#blocks = this.#last.nodes.slice(0, -2);
      this.#done += rest.slice(0, startOfLine(rest, lines.at(-2)));
    }
    return this.#last.nodes;
  }
}
