// The chat page: what the user can do, and the drawing of it all.

import { newId } from "./api.js";
import { Composer } from "./composer.js";
import { Conversation, isOpen } from "./conversation.js";
import { $, h, patch, scheduler } from "./dom.js";
import { bubble } from "./parts.js";
import { Sidebar, addressOf } from "./sidebar.js";
import { queuedView, standing, turnView, waitView, wholeMessage } from "./turn.js";
import { button, dialog, icon, iconButton, notice, toolList } from "./widgets.js";

const redraw = scheduler(draw);
const scroller = $("scroller");

let conversation;
let view; // What the page knows beside what the server does.
let agentName = "Chat";
let isAskingForToken = false;

const composer = new Composer({ onSend: send, onStop: stop, onProblem: (failure) => complain(failure) });
const sidebar = new Sidebar({ onOpen: go, onChange: redraw, attempt });

function open(id) {
  conversation?.close();
  view = {
    texts: new Map(),
    drawn: new WeakMap(),
    decisions: new Map(),
    stopping: new Set(),
    tooLate: new Set(),
    editing: null,
    task: null,
    problem: null,
    unsent: null,
    announced: null,
    isAtEnd: true,
  };
  conversation = new Conversation(id ?? newId(), changed);
  composer.open(id);
  if (!matchMedia("(pointer: coarse)").matches) composer.focus();
  redraw();
}

const idInAddress = () => new URLSearchParams(location.search).get("c") || null;

function go(id) {
  if (id !== idInAddress()) history.pushState(null, "", addressOf(id));
  open(id);
}

function changed(what, vanished) {
  if (what === "turns") {
    agentName = conversation.about.agent ?? "Chat";
    sidebar.refresh();
    const [lost] = vanished;
    if (lost?.prompt && !view.stopping.has(lost.id)) {
      composer.restore(wholeMessage(lost));
      complain({ message: "The server has no record of your last message.", advice: "What it had done may stand, so check before you send it again." });
    }
    forgetIfArrived();
  }
  if (conversation.failure?.needs === "token") askForToken();
  redraw();
}

async function askForToken() {
  if (isAskingForToken) return;
  isAskingForToken = true;
  const body = [
    sessionStorage.token ? notice("bad", "That token was not accepted.", ["Check it, and enter it again."]) : h("p", null, "This server needs its access token."),
    h("input", { name: "token", type: "password", "aria-label": "Access token", autocomplete: "off", required: true }),
  ];
  const form = await dialog("Sign in", body, { confirm: "Continue" });
  isAskingForToken = false;
  if (!form) return;
  sessionStorage.token = form.token.replace(/[^ -~]/g, "").trim() || "-";
  conversation.refresh();
}

// What the user does. An action may outlast its conversation's view, so it holds on to both.

function complain(failure, retry, where = view) {
  where.problem = failure && { failure, retry };
  redraw();
}

async function attempt(path, body) {
  const where = view;
  complain(null);
  try {
    return await conversation.request(path, body);
  } catch (failure) {
    complain(failure, () => attempt(path, body).then(() => sidebar.refresh()), where);
  }
}

const sameMessage = (one, other) => one.text === other.text && one.files.length === other.files.length && one.files.every((it, at) => it === other.files[at]);

async function send(typed) {
  const [here, where] = [conversation, view];
  const message = where.unsent && sameMessage(where.unsent, typed) ? where.unsent : typed;
  message.known ??= new Set(here.turns.map((it) => it.id));
  if (!idInAddress()) history.replaceState(null, "", addressOf(here.id));
  composer.open(here.id);
  Object.assign(where, { unsent: null, problem: null, isAtEnd: true });
  try {
    await here.send(message);
  } catch (failure) {
    if (where !== view) return sessionStorage.setItem(`draft ${here.id}`, message.text);
    where.unsent = message;
    composer.restore(message);
    complain({ ...failure, message: `Not sent. ${failure.message}` }, () => $("composer").requestSubmit());
    forgetIfArrived();
  }
}

// A message may have arrived although the answer to its request did not.
function forgetIfArrived() {
  const { unsent } = view;
  if (!unsent || !conversation.turns.some((it) => it.prompt && !unsent.known.has(it.id) && (it.prompt.text ?? "") === unsent.text)) return;
  if (sameMessage(unsent, composer.message)) composer.message = {};
  view.unsent = view.problem = null;
}

async function stop() {
  const [here, where] = [conversation, view];
  const calls = here.open.map((it) => it.id);
  complain(null);
  for (const call of calls) where.stopping.add(call);
  const stopOne = async (call) => {
    try {
      if ((await here.act("stop", { call })).committed) where.tooLate.add(call);
    } catch (failure) {
      complain({ ...failure, message: `Stop did not arrive. ${failure.message}` }, stop, where);
    }
    where.stopping.delete(call);
    redraw();
  };
  await Promise.all(calls.map(stopOne));
}

async function decide(id, body) {
  const { decisions } = view;
  decisions.set(id, { isSending: true });
  redraw();
  try {
    await conversation.request("answer" in body ? "answer" : "approve", body);
    decisions.delete(id);
    if (document.activeElement === document.body) composer.focus();
  } catch (failure) {
    decisions.set(id, { failure }); // If it was decided elsewhere, its card is gone by now.
  }
  redraw();
}

// Runs `work(false)`, and `work(true)` if the user accepts that something will stand.
async function takingBack(task, work) {
  const where = view;
  Object.assign(where, { task, problem: null });
  redraw();
  try {
    await work(false).catch(async (failure) => {
      if (failure.code !== "stands") throw failure;
      const text = [toolList(failure.standing), h("p", null, "If you go on, this stays in effect. A note tells you and the assistant so.")];
      if (await dialog("This cannot be undone", text, { confirm: "Go on anyway" })) await work(true);
    });
  } catch (failure) {
    const mayHelp = !["out_of_date", "not_undone", "cannot_rewind"].includes(failure.code);
    complain(failure, mayHelp && (() => takingBack(task, work)), where);
  }
  where.task = null;
  redraw();
}

function resend(turn, { text = "", files = [] }) {
  const [here, where, message] = [conversation, view, { text, files, again: turn.stored ? undefined : turn.id }];
  const turns = turn.stored && here.about.can_rewind && { first: turn.id, last: here.lastStored.id };
  return takingBack(turns ? "Taking back what was done" : "Sending", async (force) => {
    try {
      await here.send(message, turns ? { ...turns, force } : undefined);
    } catch (failure) {
      // The old message may be gone although the new one was refused.
      if (where === view && !here.turns.some((it) => it.id === turn.id)) composer.restore(message);
      throw failure;
    }
    Object.assign(where, { editing: null, isAtEnd: true });
  });
}

async function undo(turn) {
  const [here, done] = [conversation, standing(turn)];
  const text = [h("p", null, `The message and its answer are removed${done.length ? ", and this is taken back:" : "."}`), done.length > 0 && toolList(done)];
  if (!(await dialog("Undo this turn?", text, { confirm: "Undo" }))) return;
  await takingBack("Undoing this turn", async (force) => {
    const { undone } = await here.act("rewind", { last: turn.id, force });
    if (here !== conversation) return;
    if (composer.isEmpty) composer.message = wholeMessage(turn);
    if (undone.length) view.problem = { undone };
  });
}

const actions = {
  decide,
  resend,
  undo,
  newChat: () => go(null),
  hurry: () => attempt("retry", { conversation: conversation.id }),
  regenerate: (turn) => takingBack(null, () => conversation.act("regenerate", { last: turn.id })),
  edit(id) {
    Object.assign(view, { editing: id, isAtEnd: false });
    redraw();
  },
  // The card takes it and not its button, so that a stray Enter allows nothing.
  takeFocus(card) {
    if (!composer.isInUse && !document.activeElement.closest(".decision, dialog")) card.focus();
  },
};

// Drawing.

function alertsView() {
  const { failure } = conversation;
  const retry = button("Retry", () => conversation.refresh());
  const dismiss = iconButton("close", "Dismiss", () => complain(null));
  const alerts = [];
  if (failure?.status === 401) {
    const useToken = button(failure.needs ? "Enter token" : "Use a token", askForToken);
    const advice = failure.needs ? "This server needs its access token." : "Sign in to this site, and then retry.";
    alerts.push(notice("bad", "You are not signed in.", [advice], [useToken, !failure.needs && retry]));
  } else if (failure?.code === "unreachable") {
    alerts.push(notice("warn", "The connection to the server is lost.", ["Reconnecting… What you see may be out of date."], [retry]));
  } else if (failure) {
    alerts.push(notice("bad", failure.message, [failure.advice], [retry]));
  }
  const { failure: problem, retry: again, undone } = view.problem ?? {};
  if (undone) alerts.push(notice("undo", "The turn was undone.", [toolList(undone)], [dismiss], { key: "problem" }));
  if (problem) {
    const details = [problem.effects && toolList(problem.effects), problem.advice];
    alerts.push(notice("bad", problem.message, details, [again && button("Retry", again), dismiss], { key: "problem" }));
  }
  return alerts;
}

function turnsView() {
  const { turns, outgoing, about, failure } = conversation;
  const open = turns.filter(isOpen);
  const ui = {
    ...view,
    ...actions,
    turns,
    now: conversation.now,
    quietFor: (Date.now() - conversation.newsAt) / 1000,
    running: open.find((it) => it.state !== "waiting")?.id,
    lastStored: conversation.lastStored?.id,
    canRewind: about?.can_rewind,
    isOffline: Boolean(failure),
    isBusy: Boolean(open.length || outgoing || view.task || conversation.isAheadOfHistory),
  };
  const last = turns.findLast((it) => it.parts);
  const drawn = turns.map((turn) => {
    // A turn that is over is drawn again only if one of these has changed.
    const key = [turn === last, ui.isBusy, ui.editing === turn.id, ui.lastStored === turn.id, ui.tooLate.has(turn.id)].join();
    if (isOpen(turn) || view.drawn.get(turn)?.key !== key) view.drawn.set(turn, { key, node: turnView(turn, ui, turn === last) });
    return view.drawn.get(turn).node;
  });
  const showEarlier = async () => {
    const fromEnd = scroller.scrollHeight - scroller.scrollTop;
    await conversation.showEarlier();
    draw();
    scroller.scrollTop = scroller.scrollHeight - fromEnd;
  };
  const isNew = outgoing && !outgoing.replaces && !outgoing.again && !outgoing.isSteering;
  return [
    about?.has_earlier && button("Show earlier messages", showEarlier, { class: "button earlier" }),
    ...drawn,
    outgoing?.isSteering && queuedView(outgoing, "Sending…"),
    isNew && h("article", { class: "turn", key: "outgoing" }, h("div", { class: "prompt" }, bubble(outgoing), h("div", { class: "actions" })), waitView("Sending")),
    view.task && !open.length && waitView(view.task),
  ];
}

function draw() {
  const { turns, open, outgoing, about, failure } = conversation;
  const isEmpty = !turns.length && !outgoing && Boolean(about || failure || !idInAddress());
  const title = sidebar.titleOf(conversation.id);
  const needsUser = open.some((turn) => turn.state === "waiting" && turn.parts.some((it) => it.decision));
  document.title = `${needsUser ? "● " : ""}${title ? `${title} · ` : ""}${agentName}`;
  document.body.classList.toggle("empty", isEmpty);
  document.body.classList.toggle("scrolled", !view.isAtEnd);
  sidebar.show(conversation.id, agentName);
  patch($("top"), [
    iconButton("menu", "Conversations", () => sidebar.toggle(true)),
    h("h1", null, title || agentName),
    iconButton("plus", "New chat", actions.newChat),
  ]);
  patch($("turns"), turnsView());
  patch($("alerts"), alertsView());
  composer.draw({
    isWorking: open.length > 0,
    isStopping: open.every((it) => it.state === "undoing" || view.stopping.has(it.id)),
    isSending: Boolean(outgoing),
    maxBody: about?.max_body,
  });
  if (about) announce(turns);
}

// A screen reader is told each answer that was not there when the conversation was opened.
function announce(turns) {
  const words = (turn) => turn.parts.findLast((it) => it.type === "text")?.text.slice(0, 2000) ?? "Done.";
  const key = (turn) => `${turn.id} ${words(turn)}`; // A regenerated answer keeps its id.
  const answered = turns.filter((it) => it.state === "committed");
  const last = answered.at(-1);
  view.announced ??= new Set(answered.map(key));
  if (turns.some(isOpen)) $("announcer").textContent = "";
  else if (last && !view.announced.has(key(last))) {
    view.announced.add(key(last));
    $("announcer").textContent = words(last);
  }
}

// The end stays in view until the reader scrolls up.
let lastTop = 0;
const toEnd = () => (lastTop = scroller.scrollTop = scroller.scrollHeight - scroller.clientHeight);
const keepEndInView = new ResizeObserver(() => view.isAtEnd && toEnd());
keepEndInView.observe($("turns"));
keepEndInView.observe(scroller);
scroller.onscroll = () => {
  const isNearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  if (isNearEnd || scroller.scrollTop < lastTop - 1) view.isAtEnd = isNearEnd;
  lastTop = scroller.scrollTop;
  document.body.classList.toggle("scrolled", !view.isAtEnd);
};
scroller.addEventListener("click", ({ target }) => {
  if (target.closest("summary") && !conversation.open.length) view.isAtEnd = false;
});
patch($("to-end"), [icon("down")]);
$("to-end").onclick = toEnd;

onpopstate = () => open(idInAddress());
ononline = onoffline = onfocus = document.onvisibilitychange = () => {
  if (document.hidden || isAskingForToken) return;
  conversation.refresh();
  sidebar.refresh();
};
setInterval(() => conversation.open.length && redraw(), 1000);
open(idInAddress());
