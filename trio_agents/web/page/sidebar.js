// The list of conversations.

import { post } from "./api.js";
import { $, h, patch } from "./dom.js";
import { button, dialog, icon, iconButton } from "./widgets.js";

const PAGE = 100;
const AGES = [
  ["Today", 0],
  ["Yesterday", 1],
  ["Previous 7 days", 7],
  ["Older", Infinity],
];

export const addressOf = (id) => (id ? `?c=${encodeURIComponent(id)}` : location.pathname);

const ageOf = ({ updated }) => AGES.find(([, days]) => updated * 1000 >= new Date().setHours(0, 0, 0, 0) - days * 86_400_000)[0];

export class Sidebar {
  #items = null;
  #limit = PAGE;
  #requests = 0;
  #current;

  // `attempt` runs a request, and shows its failure.
  constructor({ onOpen, onChange, attempt }) {
    Object.assign(this, { onOpen, onChange, attempt });
    $("backdrop").onclick = () => this.toggle(false);
    $("sidebar").onkeydown = (event) => void (event.key === "Escape" && this.toggle(false));
    matchMedia("(max-width: 820px)").onchange = () => this.toggle(false);
  }

  titleOf(id) {
    return this.#items?.find((it) => it.id === id)?.title;
  }

  // On a narrow screen it lies over the chat.
  toggle(isOpen) {
    const wasOpen = document.body.classList.contains("drawer");
    document.body.classList.toggle("drawer", isOpen);
    $("chat").inert = isOpen;
    if (isOpen) $("sidebar").querySelector("a").focus();
    else if (wasOpen) $("top").querySelector("button").focus();
  }

  async refresh() {
    const number = ++this.#requests;
    const answer = await post("conversations", { limit: this.#limit }, { quick: true }).catch(() => null);
    if (answer && number === this.#requests) {
      this.#items = answer.conversations;
      this.#draw();
      this.onChange();
    }
  }

  show(current, name) {
    if (current === this.#current && name === this.name) return;
    [this.#current, this.name] = [current, name];
    this.#draw();
  }

  async #rename({ id, title }) {
    const field = h("input", { name: "title", value: title, "aria-label": "Title", required: true, maxlength: 200, pattern: ".*\\S.*", created: (it) => it.select() });
    const form = await dialog("Rename conversation", [field], { confirm: "Rename" });
    if (form) await this.attempt("rename", { conversation: id, title: form.title });
    this.refresh();
  }

  async #delete({ id, title }) {
    const text = [
      h("p", null, h("strong", null, title || "Untitled"), " will be deleted for good."),
      h("p", { class: "faint" }, "Anything still under way is stopped and undone. What has been completed stays in effect."),
    ];
    if (!(await dialog("Delete conversation?", text, { confirm: "Delete", tone: "danger" }))) return;
    if ((await this.attempt("delete", { conversation: id })) && id === this.#current) this.onOpen(null);
    this.refresh();
  }

  #link(id, props, ...children) {
    const onclick = (event) => {
      if (event.metaKey || event.ctrlKey || event.shiftKey) return;
      event.preventDefault();
      this.toggle(false);
      this.onOpen(id);
    };
    return h("a", { href: addressOf(id), onclick, ...props }, ...children);
  }

  #row(item) {
    const title = item.title || "Untitled";
    return h(
      "li",
      { key: item.id },
      this.#link(item.id, { title, "aria-current": item.id === this.#current && "page" }, title),
      iconButton("edit", `Rename ${title}`, () => this.#rename(item), { title: "Rename" }),
      iconButton("trash", `Delete ${title}`, () => this.#delete(item), { title: "Delete" }),
    );
  }

  #draw() {
    const items = this.#items ?? [];
    const groups = AGES.flatMap(([age]) => {
      const rows = items.filter((it) => ageOf(it) === age).map((it) => this.#row(it));
      return rows.length ? [h("h2", { key: age }, age), h("ul", { key: `${age} list` }, rows)] : [];
    });
    const more = () => ((this.#limit += PAGE), this.refresh());
    patch($("sidebar"), [
      h("div", { class: "brand" }, h("span", { class: "mark", "aria-hidden": "true" }, [...this.name][0].toUpperCase()), h("span", null, this.name)),
      this.#link(null, { class: "new" }, icon("plus"), "New chat"),
      h(
        "div",
        { class: "list" },
        groups,
        this.#items?.length === 0 && h("p", { class: "faint" }, "Your conversations will appear here."),
        items.length === this.#limit && button("Show more", more),
      ),
    ]);
  }
}
