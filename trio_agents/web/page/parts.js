// The parts of an answer: text, thinking, tool calls and sources.

import { h } from "./dom.js";
import { Markdown, link } from "./markdown.js";
import { badge, button, dialog, duration, fields, icon, inOneLine, notice, plural, toolName } from "./widgets.js";

// A tool call's label, tone and icon.
const STATES = {
  requested: ["Requested", "plain", "clock"],
  waiting: ["Waiting", "warn", "clock"],
  running: ["Running", "busy", "spinner"],
  ok: ["Done", "good", "check"],
  error: ["Not done", "plain", "close"],
  denied: ["Denied", "plain", "no"],
  unanswered: ["Nobody answered", "plain", "clock"],
  interrupted: ["Interrupted", "plain", "no"],
  undone: ["Undone", "undo", "undo"],
  undo_failed: ["Undo failed", "bad", "alert"],
  in_doubt: ["In doubt", "bad", "alert"],
  resolved: ["Settled", "plain", "check"],
};

function stateOf(tool, turn, ui) {
  if (tool.incomplete) return ["Not completed", "bad", "alert"];
  if (tool.state === "running" && (turn.state !== "running" || ui.isOffline)) return ["Paused", "plain", "clock"];
  if (tool.state === "requested" && turn.state === "waiting") return STATES.waiting;
  const isLeft = tool.stands && ["stopped", "failed"].includes(turn.state);
  if (isLeft && tool.state === "ok") return ["Stands", "warn", "check"];
  return isLeft && ["interrupted", "error"].includes(tool.state) ? ["May have run", "warn", "alert"] : STATES[tool.state];
}

export function fileView({ name, media_type, url }) {
  const label = name ?? media_type;
  // Only a file's own bytes are shown. An address would tell its host who is looking.
  if (!url.startsWith("data:")) return /^https?:/i.test(url) ? link(url, label || url) : label;
  if (!media_type.startsWith("image/")) return h("a", { class: "file", href: url, download: name ?? "file" }, icon("file"), h("span", null, label));
  const image = h("img", { src: url, alt: name ?? "An image" });
  return h("button", { type: "button", class: "picture", onclick: () => dialog(name ?? "Image", [image], { kind: "viewer" }) }, image);
}

export const filesView = (files) => files?.length > 0 && h("div", { class: "files" }, files.map(fileView));

export const bubble = ({ text, files }, props) =>
  h("div", { class: "user", ...props }, filesView(files), text && h("div", { class: "bubble" }, text));

// Sources.

function showSource(source) {
  const place = [source.heading, source.page && `Page ${source.page}`, source.slide && `Slide ${source.slide}`].filter(Boolean).join(" · ");
  const body = [
    place && h("p", { class: "place" }, place),
    source.excerpt && h("blockquote", { class: "passage" }, source.excerpt),
    source.url && h("p", null, link(source.url, source.url)),
  ];
  dialog(source.title || "Source", body, { kind: "sheet" });
}

const sourcesOf = (parts, parent) =>
  parts.flatMap((it) => (it.type === "sources" && it.parent === parent ? it.sources.filter((source) => source.number) : []));

// An agent that was given no passages has its numbers from the last sub-agent that was.
function citable(parts, parent, before = parts.length) {
  const own = sourcesOf(parts, parent);
  const isInner = (it) => it.type === "sources" && it.parent?.startsWith(parent ?? "");
  return own.length ? own : sourcesOf(parts, parts.slice(0, before).findLast(isInner)?.parent ?? "none");
}

function markdownView(id, text, isGrowing, sources, ui) {
  const cite = (number) => {
    const source = sources.find((it) => it.number === number);
    const label = `Source ${number}${source?.title ? `: ${source.title}` : ""}`;
    return source && button(String(number), () => showSource(source), { class: "citation", "aria-label": label, title: label });
  };
  if (!ui.texts.has(id)) ui.texts.set(id, new Markdown());
  const nodes = ui.texts.get(id).render(text, Boolean(isGrowing), cite, sources.map((it) => it.excerpt.length).join());
  return h("div", { class: "text", key: id }, nodes);
}

function labelOf({ title, url, heading, excerpt }) {
  const name = title === url ? url.split("/")[2] : url ? title : title.split(/[\\/]/).at(-1);
  return [name, heading].filter(Boolean).join(" › ") || excerpt.slice(0, 60);
}

export function sourcesView(parts) {
  const chip = (source) =>
    h(
      "li",
      null,
      h(
        "button",
        { type: "button", class: "source", onclick: () => showSource(source) },
        source.number && h("span", { class: "number" }, String(source.number)),
        h("span", null, labelOf(source)),
      ),
    );
  const chips = parts.flatMap((it) => it.sources?.map(chip) ?? []);
  return chips.length > 0 && h("ul", { class: "sources", "aria-label": plural(chips.length, "source") }, chips);
}

// Tool calls.

function pretty(text) {
  try {
    // A number may be too long for JavaScript, so each keeps its own digits.
    const exact = (_, value, { source } = {}) => (typeof value === "number" && source && JSON.rawJSON ? JSON.rawJSON(source) : value);
    return /^[[{]/.test(text) && text.length < 100_000 ? JSON.stringify(JSON.parse(text, exact), null, 2) : text;
  } catch {
    return text;
  }
}

function decisionView(tool, turn, ui) {
  const { isSending, failure } = ui.decisions.get(tool.decision) ?? {};
  const isApproval = tool.waits_for === "approval";
  const decide = (body) => ui.decide(tool.decision, body);
  const answer = (event) => {
    event.preventDefault();
    decide({ answer: tool.decision, value: event.target.elements.value.value });
  };
  const choice = (label, allow, tone) => button(label, () => decide({ approval: tool.decision, allow }), { class: `button ${tone}`, disabled: isSending });
  const title = isApproval ? "Needs your approval" : "Needs your answer";
  const expiry = turn.until && h("span", { class: "expiry" }, `Expires in ${duration(turn.until - ui.now)}`);
  return h(
    "div",
    { class: "decision", key: tool.decision, role: "group", tabindex: -1, "aria-label": `${title}: ${tool.name}`, created: ui.takeFocus },
    h("div", { class: "decision-head" }, icon("shield"), h("strong", null, title), expiry),
    toolName(tool.name),
    fields(tool.arguments),
    failure && notice("bad", "Your decision did not arrive.", [`${failure.message} Choose again.`]),
    isApproval
      ? h("div", { class: "choices" }, choice("Deny", false, ""), choice("Allow", true, "primary"))
      : h(
          "form",
          { class: "choices", onsubmit: answer },
          h("input", { name: "value", "aria-label": "Your answer", required: true, autocomplete: "off" }),
          h("button", { class: "button primary", disabled: isSending }, "Answer"),
        ),
  );
}

function toolView(tool, turn, ui) {
  if (tool.decision && turn.state === "waiting") return decisionView(tool, turn, ui);
  const [label, tone, glyph] = stateOf(tool, turn, ui);
  const inner = turn.parts.filter((it) => it.type === "tool" && it.parent === tool.id);
  const sources = citable(turn.parts, tool.id);
  const { text, files } = tool.result ?? {};
  const [progress] = tool.state === "running" ? (tool.progress ?? []) : [];
  const result =
    text &&
    (inner.length || sources.length
      ? markdownView(`${tool.id} result`, text, false, sources, ui)
      : h("pre", { tabindex: 0 }, pretty(text)));
  return h(
    "div",
    { class: "tool", key: tool.id, "data-tone": tone, "data-state": tool.state },
    h(
      "details",
      null,
      h(
        "summary",
        null,
        h("span", { class: "glyph" }, icon(glyph)),
        h("span", { class: "call" }, toolName(tool.name), h("span", { class: "brief" }, inOneLine(tool.arguments))),
        badge(label, tone),
        icon("chevron"),
      ),
      h(
        "div",
        { class: "tool-body" },
        fields(tool.arguments) || h("p", { class: "faint" }, "No arguments."),
        result && h("div", { class: "result" }, h("p", { class: "label" }, tool.state === "undone" ? "Result, before it was undone" : "Result"), result),
      ),
    ),
    progress != null && h("p", { class: "progress" }, typeof progress === "string" ? progress : JSON.stringify(progress)),
    tool.state === "ok" && filesView(files),
    inner.length > 0 && h("div", { class: "inner" }, inner.map((it) => toolView(it, turn, ui))),
  );
}

export function partView(part, at, turn, ui) {
  switch (part.type) {
    case "text":
      return markdownView(part.id, part.text, part.growing, citable(turn.parts, undefined, at), ui);
    case "thinking": {
      const summary = h("summary", null, part.growing ? "Thinking…" : "Thinking", icon("chevron"));
      return h("details", { class: "thinking", key: part.id }, summary, h("p", null, part.text));
    }
    case "user":
      return bubble(part, { key: part.id });
    case "tool":
      return !part.parent && toolView(part, turn, ui);
  }
}
