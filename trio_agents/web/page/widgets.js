// Small pieces that both pages use.

import { h, patch } from "./dom.js";

const CIRCLE = "M12 3a9 9 0 1 0 0 18a9 9 0 0 0 0-18";
const ICONS = {
  alert: "M12 4L2.5 20h19zM12 10v4.5M12 17.3v.2",
  attach: "M19.5 11.5l-7.4 7.4a4.9 4.9 0 0 1-7-7l7.8-7.8a3.3 3.3 0 0 1 4.7 4.7l-7.6 7.6a1.6 1.6 0 0 1-2.3-2.3l6.8-6.8",
  back: "M14.5 6l-6 6l6 6",
  check: "M5 12.5l4.5 4.5L19 7.5",
  chevron: "M9.5 6l6 6l-6 6",
  clock: `${CIRCLE}M12 7.5V12l3 2`,
  close: "M6 6l12 12M18 6L6 18",
  copy: "M11 9h7a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2v-7a2 2 0 0 1 2-2M5.5 15A1.5 1.5 0 0 1 4 13.5V6a2 2 0 0 1 2-2h7.5A1.5 1.5 0 0 1 15 5.5",
  down: "M12 5v14M6 13l6 6l6-6",
  edit: "M4 20l1-4.5L16 4.5a2.47 2.47 0 0 1 3.5 3.5L8.5 19zM14 6.5l3.5 3.5",
  file: "M14 3H7a2 2 0 0 0-2 2v14a2 2 0 0 0 2 2h10a2 2 0 0 0 2-2V8zM14 3v5h5M9 13h6M9 17h4",
  info: `${CIRCLE}M12 11v5.5M12 7.7v.2`,
  menu: "M4 7h16M4 12h16M4 17h10",
  no: `${CIRCLE}M5.7 5.7l12.6 12.6`,
  plus: "M12 5v14M5 12h14",
  retry: "M19.5 9A8 8 0 1 0 20 13M20 4v5h-5",
  send: "M12 19V5M6 11l6-6l6 6",
  shield: "M12 3l7.5 3v5.5c0 4.5-3 8-7.5 9.5c-4.5-1.5-7.5-5-7.5-9.5V6zM12 8.5V13M12 15.8v.2",
  spinner: "M12 4a8 8 0 1 1-8 8",
  stop: "M8 8h8v8H8z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13M10 11v5M14 11v5",
  undo: "M9 5L4 10l5 5M4 10h10.5a5 5 0 0 1 0 10H11",
};

export const icon = (name) =>
  h("svg", { class: `icon icon-${name}`, viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: ICONS[name] }));

export const button = (label, onclick, props) => h("button", { type: "button", class: "button", onclick, ...props }, label);

export const iconButton = (name, label, onclick, props) =>
  h("button", { type: "button", class: "icon-button", "aria-label": label, title: label, onclick, ...props }, icon(name));

export const badge = (label, tone) => h("span", { class: "badge", "data-tone": tone }, label);

const NOTICE_ICONS = { bad: "alert", warn: "clock", undo: "undo", plain: "info" };

export const notice = (tone, title, details, actions = [], props = {}) =>
  h(
    "div",
    { class: "notice", "data-tone": tone, role: tone === "bad" ? "alert" : "status", ...props },
    icon(props["data-icon"] || NOTICE_ICONS[tone]),
    h("div", { class: "notice-text" }, h("strong", null, title), " ", details.map((it) => (it && typeof it === "string" ? h("p", null, it) : it))),
    actions.some(Boolean) && h("div", { class: "notice-actions" }, actions),
  );

export function copyButton(label, text) {
  const copy = async ({ currentTarget }) => {
    await navigator.clipboard.writeText(text());
    currentTarget.classList.add("copied");
    setTimeout(() => currentTarget.classList.remove("copied"), 1500);
  };
  const props = { type: "button", class: "icon-button copy", "aria-label": label, title: label, onclick: copy };
  // A page that is served over plain HTTP has no clipboard.
  return navigator.clipboard && h("button", props, icon("copy"), icon("check"));
}

// Characters that are invisible, or that reorder text, must not disguise what is being approved.
export const visible = (text) =>
  text.replace(/(?![\n\t])[\p{Cf}\p{Cc}]/gu, (hidden) => `\\u{${hidden.codePointAt(0).toString(16)}}`);

function valueText(value, indent) {
  if (typeof value === "string" && value.trim()) return visible(value);
  return visible(JSON.stringify(value, null, JSON.stringify(value).length > 60 ? indent : 0));
}

// A long name breaks between its words.
export const toolName = (name) =>
  h("code", { class: "name" }, visible(name).split(/(?<=_)/).flatMap((word) => [word, h("wbr")]));

export const inOneLine = (values) =>
  Object.entries(values ?? {})
    .map(([name, value]) => `${visible(name)}: ${valueText(value).slice(0, 200)}`)
    .join(", ");

export const fields = (values) =>
  Object.keys(values ?? {}).length > 0 &&
  h(
    "dl",
    { class: "fields" },
    Object.entries(values).map(([name, value]) => h("div", null, h("dt", null, visible(name)), h("dd", null, valueText(value, 2)))),
  );

export const toolList = (tools) =>
  h(
    "ul",
    { class: "tool-list" },
    tools.map((it) => h("li", null, toolName(it.name), " ", inOneLine(it.arguments))),
  );

export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  const whole = Math.max(Math.round(seconds), 0);
  if (whole < 90) return `${whole} s`;
  if (whole < 5400) return `${Math.round(whole / 60)} min`;
  return whole < 172_800 ? `${Math.round(whole / 3600)} h` : `${Math.round(whole / 86_400)} days`;
}

// Gives the fields of the dialog's form if it is submitted, and otherwise null.
export function dialog(title, body, { confirm, tone = "primary", kind = "" } = {}) {
  const element = document.body.appendChild(document.createElement("dialog"));
  const close = () => element.close();
  element.className = kind;
  element.setAttribute("aria-label", title);
  element.onmousedown = ({ target }) => target === element && close();
  const heading = h("header", null, h("h2", null, title), !confirm && iconButton("close", "Close", close));
  const choices = confirm && h("footer", null, button("Cancel", close), h("button", { class: `button ${tone}`, value: "yes" }, confirm));
  patch(element, [h("form", { method: "dialog" }, heading, h("div", { class: "dialog-body", tabindex: kind ? 0 : null }, body), choices)]);
  element.showModal();
  return new Promise((resolve) => {
    element.onclose = () => {
      resolve(element.returnValue ? Object.fromEntries(new FormData(element.firstChild)) : null);
      element.remove();
    };
  });
}
