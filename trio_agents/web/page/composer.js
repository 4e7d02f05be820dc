// The box in which a message is written. Its text outlasts a reload, for each conversation.

import { $, h, patch } from "./dom.js";
import { fileView } from "./parts.js";
import { icon, iconButton } from "./widgets.js";

// The Stop button appears where Send was.
const DOUBLE_CLICK = 500;
// Browsers give these text files no type, or a wrong one: a .ts is a film, and on Windows a .csv is Excel's.
const PLAIN_TEXT = "go ini jsx kt log rb rs sh sql toml ts tsx yaml yml".split(" ");
const TYPES = new Map([["md", "text/markdown"], ["csv", "text/csv"], ...PLAIN_TEXT.map((it) => [it, "text/plain"])]);

const read = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    const media_type = TYPES.get(file.name.split(".").pop().toLowerCase()) || file.type || "application/octet-stream";
    reader.onload = () => resolve({ name: file.name, media_type, url: reader.result });
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });

export class Composer {
  #field = $("prompt");
  #files = [];
  #conversation;
  #sentAt = -Infinity;
  #state = {};

  constructor({ onSend, onStop, onProblem }) {
    Object.assign(this, { onSend, onStop, onProblem });
    const field = this.#field;
    $("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.isEmpty || this.#state.isSending) return;
      const { message } = this;
      if (event.submitter) this.#sentAt = performance.now(); // Enter begins no double click.
      this.message = {};
      onSend(message);
    };
    field.oninput = () => this.#changed();
    field.onkeydown = (event) => {
      // A phone's keyboard has no other way to begin a line.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
      event.preventDefault();
      $("composer").requestSubmit();
    };
    field.onpaste = (event) => {
      if (!event.clipboardData.files.length || event.clipboardData.getData("text/plain")) return;
      event.preventDefault();
      this.#attach([...event.clipboardData.files]);
    };
    $("picker").onchange = ({ target }) => {
      this.#attach([...target.files]);
      target.value = "";
    };
    document.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
    document.ondrop = (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#attach([...event.dataTransfer.files]);
    };
  }

  get isEmpty() {
    return !this.#field.value.trim() && !this.#files.length;
  }

  get isInUse() {
    return document.activeElement === this.#field && !this.isEmpty;
  }

  get message() {
    return { text: this.#field.value.trim(), files: this.#files };
  }

  set message({ text = "", files = [] }) {
    [this.#field.value, this.#files] = [text, files];
    this.#changed();
  }

  // Puts a message back, before whatever has been typed since.
  restore({ text, files = [] }) {
    this.message = { text: [text, this.#field.value].filter(Boolean).join("\n\n"), files: [...files, ...this.#files] };
  }

  open(conversation) {
    this.#conversation = conversation;
    this.message = { text: sessionStorage.getItem(`draft ${conversation}`) ?? "" };
  }

  focus() {
    this.#field.focus();
  }

  #changed() {
    const key = `draft ${this.#conversation}`;
    if (this.#field.value && this.#field.value.length < 100_000) sessionStorage.setItem(key, this.#field.value);
    else sessionStorage.removeItem(key);
    this.draw(this.#state);
  }

  async #attach(files) {
    for (const file of files) {
      const room = (this.#state.maxBody ?? Infinity) - this.#files.reduce((sum, it) => sum + it.url.length, 4096);
      const refuse = (message, advice) => this.onProblem({ message: `${file.name} ${message}`, advice });
      if (!file.size) refuse("is empty.");
      else if ((file.size * 4) / 3 > room) refuse("is too large.", `There is room for ${((room * 0.75) / 1e6).toFixed(1)} MB in this message.`);
      else await read(file).then((it) => (this.#files = [...this.#files, it]), () => refuse("could not be read."));
    }
    this.#changed();
    this.focus();
  }

  draw(state) {
    const { isWorking, isStopping, isSending } = (this.#state = state);
    const remove = (file) => () => {
      this.#files = this.#files.filter((it) => it !== file);
      this.#changed();
    };
    const stop = (event) => event.detail < 2 && performance.now() - this.#sentAt > DOUBLE_CLICK && this.onStop();
    this.#field.placeholder = isWorking ? "Add to your request…" : "Send a message…";
    patch(
      $("attachments"),
      this.#files.map((file) => h("li", null, fileView(file), iconButton("close", `Remove ${file.name}`, remove(file)))),
    );
    patch($("controls"), [
      iconButton("attach", "Attach a file", () => $("picker").click()),
      isWorking &&
        h("button", { type: "button", class: "button stop", disabled: isStopping, onclick: stop }, icon("stop"), isStopping ? "Undoing…" : "Stop and undo"),
      (!isWorking || !this.isEmpty) &&
        h("button", { class: "send", "aria-label": "Send", title: "Send", disabled: this.isEmpty || isSending }, icon("send")),
    ]);
  }
}
