// One turn: its prompt, its answer, what it waits for or why it ended, and what can be done with it.

import { isOpen } from "./conversation.js";
import { h } from "./dom.js";
import { bubble, filesView, partView, sourcesView } from "./parts.js";
import { button, copyButton, duration, icon, iconButton, notice, plural, toolList } from "./widgets.js";

const QUIET_SECONDS = 3;
const LONG_SECONDS = 30;

const toolsOf = (turn) => turn.parts.filter((it) => it.type === "tool");
const innermost = (tools) => tools.filter((tool) => !tools.some((it) => it.parent === tool.id));
export const standing = (turn) => toolsOf(turn).filter((it) => it.stands);
const notTaken = (queued, parts) => queued.filter((message) => !parts.some((it) => it.type === "user" && it.text === message.text));
const listed = (label, tools) => (tools?.length ? [label, toolList(tools)] : []);
const reference = (why) => why.reference && h("p", { class: "reference" }, `Reference ${why.reference}`);

// All that the user said in a turn, so that sending it again loses nothing that they added.
export function wholeMessage({ prompt, parts, queued = [] }) {
  const taken = parts.filter((it) => it.type === "user");
  const said = [prompt ?? {}, ...taken, ...notTaken(queued, parts)];
  return { text: said.map((it) => it.text).filter(Boolean).join("\n\n"), files: said.flatMap((it) => it.files ?? []) };
}

function awaited(turn, ui) {
  if (turn.state === "undoing" || ui.stopping.has(turn.id)) return "Stopping, and undoing what was done";
  if (turn.state === "moving") return "The server restarted. Waiting for it to pick this up";
  if (ui.running !== turn.id) return "Waiting for the message before this one";
  const running = innermost(toolsOf(turn).filter((it) => it.state === "running"));
  if (running.length) return `Waiting for ${[...new Set(running.map((it) => it.name))].join(", ")}`;
  if (!turn.parts.at(-1)?.growing) return "Waiting for the model";
  return ui.quietFor >= QUIET_SECONDS && "Waiting for the model to go on";
}

export const waitView = (what, seconds = 0) =>
  h(
    "p",
    { class: "wait", key: "wait" },
    h("span", { class: "pulse" }),
    h("span", { role: "status" }, `${what}…`, seconds >= LONG_SECONDS && " This is taking long. You can stop it, and try again."),
    seconds >= QUIET_SECONDS && h("span", { class: "elapsed" }, duration(seconds)),
  );

function progressView(turn, ui) {
  if (ui.isOffline) return h("p", { class: "wait" }, icon("clock"), "This is the last that was heard. It may have changed.");
  if (ui.stopping.has(turn.id)) return waitView(awaited(turn, ui), ui.quietFor);
  if (turn.state === "retrying") {
    const next = turn.until - ui.now >= 1 ? `Trying again in ${duration(turn.until - ui.now)}.` : "Trying again now.";
    return notice("warn", turn.why.message, [next], [button("Retry now", ui.hurry)], { "aria-live": "off" });
  }
  if (turn.state === "waiting") {
    const names = toolsOf(turn).filter((it) => it.waits_for === "operator").map((it) => it.name);
    if (!names.length && toolsOf(turn).some((it) => it.decision)) return null;
    const title = names.length ? `Waiting for someone else to approve ${names.join(", ")}.` : `${turn.why.message} It waits for an operator.`;
    return notice("warn", title, ["You can leave this page: it goes on once they have decided. Stop undoes it."]);
  }
  const what = awaited(turn, ui);
  return what && waitView(what, ui.quietFor);
}

function endingView(turn, ui, isLast) {
  const { why } = turn;
  if (turn.failedAgain) {
    const { code, message, advice } = turn.failedAgain;
    const retry = isLast && button("Retry", () => ui.regenerate(turn));
    return notice(code === "stopped" ? "plain" : "bad", message, [`The earlier answer stays. ${advice ?? ""}`], [retry]);
  }
  if (!why) {
    const stands = listed("These stand:", standing(turn));
    return ui.tooLate.has(turn.id) && notice("warn", "Too late to stop: this had already finished.", stands);
  }
  const undone = innermost(toolsOf(turn).filter((it) => it.state === "undone")).length;
  const effects = (state) => why.effects?.filter((it) => it.state === state);
  const details = [
    [why.after, undone && `${plural(undone, "action")} ${undone === 1 ? "was" : "were"} undone.`].filter(Boolean).join(" "),
    ...listed("Could not be undone, and still in effect:", effects("standing")),
    ...listed("May or may not have happened:", effects("in_doubt")),
    ...listed("Not completed:", effects("incomplete")),
    ...listed(why.committed ? "What it had done stands:" : "Cannot be undone, so this stands:", why.standing),
    why.advice,
    why.code !== "stopped" && why.code !== "expired" && reference(why),
  ];
  const mayRetry = isLast && !ui.isBusy && !why.committed && why.code !== "not_undone";
  const action = why.code === "too_long" ? button("New chat", ui.newChat) : mayRetry && button("Retry", () => ui.resend(turn, wholeMessage(turn)));
  const tone = why.standing && why.code === "stopped" ? "warn" : { stopped: "undo", expired: "warn" }[why.code] ?? "bad";
  return notice(tone, why.code === "not_undone" ? "Not everything could be undone." : why.message, details, [action], { "data-icon": why.standing && "alert" });
}

function editorView(turn, ui) {
  const { text: before, files } = wholeMessage(turn);
  const done = ui.turns.slice(ui.turns.indexOf(turn)).flatMap((it) => (it.parts ? standing(it) : []));
  const submit = (event) => {
    event.preventDefault();
    const text = event.target.elements.text.value.trim();
    if (text || files.length) ui.resend(turn, { text, files });
  };
  const onkeydown = (event) => {
    if (event.key === "Escape") ui.edit(null);
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      event.target.form.requestSubmit();
    }
  };
  const created = (field) => {
    field.value = before;
    field.focus();
    field.form.scrollIntoView({ block: "nearest" });
  };
  return h(
    "form",
    { class: "editor", key: "editor", onsubmit: submit },
    filesView(files),
    h("textarea", { name: "text", "aria-label": "Your edited message", rows: 2, onkeydown, created }),
    done.length > 0 && h("div", { class: "taken-back" }, h("p", null, "Sending it takes these back, where it can:"), toolList(done)),
    h(
      "div",
      { class: "choices" },
      h("p", { class: "faint" }, "It replaces this message and all that follows."),
      button("Cancel", () => ui.edit(null)),
      h("button", { class: "button primary", disabled: ui.isBusy }, "Save and send"),
    ),
  );
}

function promptView(turn, ui, isLast) {
  if (ui.editing === turn.id) return editorView(turn, ui);
  const mayEdit = !ui.isBusy && (turn.stored ? ui.canRewind : isLast);
  const actions = [
    turn.prompt.text && copyButton("Copy message", () => turn.prompt.text),
    mayEdit && iconButton("edit", "Edit message", () => ui.edit(turn.id)),
  ];
  return h("div", { class: "prompt", key: "prompt" }, bubble(turn.prompt), h("div", { class: "actions" }, actions));
}

function actionsView(turn, ui, isLast) {
  const texts = turn.parts.filter((it) => it.type === "text");
  const mayChange = turn.stored && turn.id === ui.lastStored && ui.canRewind && !ui.isBusy;
  const actions = [
    texts.length > 0 && copyButton("Copy answer", () => texts.map((it) => it.text).join("\n\n")),
    mayChange && isLast && turn.state === "committed" && iconButton("retry", "Regenerate answer", () => ui.regenerate(turn)),
    mayChange && turn.why?.code !== "not_undone" && iconButton("undo", "Undo this turn", () => ui.undo(turn)),
  ];
  return actions.some(Boolean) && h("div", { class: "actions", key: "actions" }, actions);
}

const noteView = (note) =>
  notice("warn", "Part of this conversation was taken back.", listed("This could not be undone, and still stands:", note.standing), [], {
    key: note.id,
    "data-icon": "undo",
    role: null,
  });

export const queuedView = (message, label) =>
  h("div", { class: "prompt queued" }, bubble(message), h("p", { class: "faint" }, label));

export function turnView(turn, ui, isLast) {
  if (!turn.parts) return noteView(turn);
  // A call that waits stores what is sent to it, but its model has not seen that yet.
  const isParked = turn.state === "waiting";
  const parts = isParked ? turn.parts.slice(0, turn.parts.findLastIndex((it) => it.type !== "user") + 1) : turn.parts;
  const queued = [...turn.parts.slice(parts.length), ...notTaken(turn.queued ?? [], turn.parts)];
  return h(
    "article",
    { class: isLast ? "turn last" : "turn", key: turn.replaces ?? turn.id, "data-state": turn.state },
    turn.prompt && promptView(turn, ui, isLast),
    h("div", { class: "answer" }, parts.map((part, at) => partView(part, at, turn, ui))),
    !isOpen(turn) && sourcesView(turn.parts),
    isOpen(turn) ? progressView(turn, ui) : endingView(turn, ui, isLast),
    !isOpen(turn) && actionsView(turn, ui, isLast),
    queued.map((it) => queuedView(it, isParked ? "Queued until the request above is settled" : "Queued for the next step")),
  );
}
