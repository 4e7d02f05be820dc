// The operators' page. Its address holds the state and the call that are shown.

import { post } from "./api.js";
import { $, h, patch, scheduler } from "./dom.js";
import { badge, button, dialog, duration, fields, icon, notice, plural, toolList, toolName, visible } from "./widgets.js";

const PAGE = 50;
const POLL = 3000;
const GROUPS = {
  attention: ["Needs attention", "Every effect is accounted for."],
  waiting: ["Waiting", "No call waits for a decision or a worker."],
  running: ["Running", "No call is running."],
  committed: ["Committed", "No committed call is on record."],
  undone: ["Undone", "No undone call is on record."],
};
const CALL_STATES = {
  running: ["Running", "busy"],
  parked: ["Parked", "warn"],
  resumable: ["No worker", "warn"],
  dead: ["To be undone", "bad"],
  unsettled: ["Unsettled", "bad"],
  committed: ["Committed", "good"],
  undone: ["Undone", "undo"],
};
const TOOL_STATES = {
  awaiting_approval: ["Awaits approval", "warn"],
  awaiting_answer: ["Awaits an answer", "warn"],
  not_run: ["Not run", "plain"],
  started: ["Started", "busy"],
  ran: ["Ran", "good"],
  standing: ["Stands", "good"],
  in_doubt: ["In doubt", "bad"],
  undone: ["Undone", "undo"],
  undo_failed: ["Undo failed", "bad"],
  action_pending: ["Commit action pending", "warn"],
  action_failed: ["Commit action failed", "bad"],
};

const redraw = scheduler(draw);
const state = { list: null, call: null, limit: PAGE, failure: null, problem: null, isActing: false };
let requests = 0;
let timer;

function place() {
  const asked = new URLSearchParams(location.hash.slice(1));
  return { group: Object.hasOwn(GROUPS, asked.get("group")) ? asked.get("group") : "attention", call: asked.get("call") };
}

const addressOf = (group, call) => `#${new URLSearchParams(call ? { group, call } : { group })}`;

async function refresh() {
  const number = ++requests;
  const { group, call } = place();
  clearTimeout(timer);
  const gone = (failure) => (failure.status === 404 || failure.status === 400 ? { id: call, is_gone: true } : Promise.reject(failure));
  const news = await Promise.all([
    post("console/calls", { group, limit: state.limit }, { quick: true }),
    call && post("console/call", { call }, { quick: true }).catch(gone),
  ]).then(
    ([list, found]) => ({ list: { ...list, group }, call: found, failure: null }),
    (failure) => ({ failure }),
  );
  if (number !== requests) return;
  Object.assign(state, news);
  if (!document.hidden) timer = setTimeout(refresh, POLL);
  redraw();
}

async function act(path, body) {
  Object.assign(state, { isActing: true, problem: null });
  redraw();
  await post(`console/${path}`, body).catch((failure) => (state.problem = failure));
  await refresh();
  state.isActing = false;
  redraw();
}

async function deny(call, tool) {
  const reason = h("input", { name: "reason", "aria-label": "Reason", placeholder: "A reason, which the model is told (optional)" });
  const form = await dialog(`Deny ${tool.name}?`, [reason], { confirm: "Deny", tone: "danger" });
  if (form) act("decide", { call: call.id, seal: tool.seal, allow: false, reason: form.reason });
}

function actionButton(action, call) {
  const left = call.tools.filter((it) => call.unsettled.includes(it.name) && !["undone", "ran", "not_run"].includes(it.state));
  const [label, question, tone] = {
    abandon: ["Abandon", "It is stopped, and what it has done is undone.", "danger"],
    retry: [call.state === "committed" ? "Retry commit action" : "Retry undo", "What has failed is run again. Make sure first that it did not go through.", "primary"],
    resolve: ["Resolve", "Nothing is run. This records that you have settled these by hand, and closes the call.", "primary"],
  }[action];
  const ask = async () => {
    const body = [h("p", null, question), left.length > 0 && toolList(left)];
    if (await dialog(`${label}?`, body, { confirm: label, tone })) act("act", { call: call.id, action });
  };
  return button(label, ask, { class: action === "retry" ? "button primary" : "button", disabled: state.isActing });
}

// Drawing.

const money = (cost) => `$${cost.toFixed(cost < 1 ? 4 : 2)}`;
const moment = (at) => new Date(at * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
const clock = (at) => new Date(at * 1000).toLocaleTimeString(undefined, { hour12: false });
const stateBadge = (call) => (call.state === "committed" && call.unsettled.length ? badge("Incomplete", "bad") : badge(...CALL_STATES[call.state]));

function rowView(call, { group, now }) {
  const tools = [...call.waiting, ...call.unsettled].join(", ");
  const facts = [call.user, `${duration(now - call.updated)} ago`, call.cost == null ? call.tokens > 0 && plural(call.tokens, "token") : money(call.cost)];
  return h(
    "li",
    { key: call.id },
    h(
      "a",
      { href: addressOf(group, call.id), "aria-current": call.id === place().call && "true" },
      h("span", { class: "row-prompt" }, call.prompt || "(No prompt)"),
      stateBadge(call),
      h("span", { class: "faint" }, facts.filter(Boolean).join(" · "), tools && [" · ", h("code", null, visible(tools))]),
    ),
  );
}

function listView({ list }) {
  if (list?.group !== place().group) return [];
  const more = () => ((state.limit = Math.min(state.limit + PAGE, 1000)), refresh());
  return [
    list.calls.length ? h("ul", { class: "calls" }, list.calls.map((it) => rowView(it, list))) : h("p", { class: "nothing" }, GROUPS[list.group][1]),
    list.has_more && state.limit < 1000 && button("Show more", more),
  ];
}

function effectView(tool, call) {
  const isRunning = call.state === "running" && tool.state === "in_doubt";
  const [label, tone] = isRunning ? TOOL_STATES.started : TOOL_STATES[tool.state];
  const verbs = { allow: "Approved", edit: "Edited", deny: "Denied", answer: "Answered" };
  const notes = [
    tool.inside && "In a sub-agent",
    tool.seal && tool.approver && (tool.approver === "browser" ? "Its user has been asked" : `For ${tool.approver}`),
    tool.decision && `${verbs[tool.decision]}${tool.decided_by ? ` by ${tool.decided_by}` : ""}`,
    tool.key && `Key ${tool.key}`,
  ].filter(Boolean);
  const allow = () => act("decide", { call: call.id, seal: tool.seal, allow: true });
  return h(
    "li",
    { class: "effect", "data-tone": tone },
    h("div", { class: "effect-head" }, toolName(tool.name), badge(label, tone)),
    fields(tool.arguments),
    tool.result != null && h("div", { class: "outcome" }, fields({ "→ result": tool.result })),
    tool.error && h("p", { class: "error" }, tool.error),
    notes.length > 0 && h("p", { class: "faint" }, notes.join(" · ")),
    tool.seal &&
      h(
        "div",
        { class: "choices", key: tool.seal },
        button("Deny", () => deny(call, tool), { disabled: state.isActing }),
        tool.state === "awaiting_approval" && button("Approve", allow, { class: "button primary", disabled: state.isActing }),
      ),
  );
}

const entryView = ({ at, text, by }) =>
  h("li", null, h("time", { title: moment(at) }, clock(at)), h("span", null, text, by && [" ", h("strong", null, `by ${by}`)]));

function callView({ call, problem }) {
  if (call?.id !== place().call) return [!place().call && h("p", { class: "nothing" }, "Choose a call to see what it did.")];
  const back = h("a", { class: "back", href: addressOf(place().group) }, icon("back"), "All calls");
  if (call.is_gone) return [back, h("p", { class: "nothing" }, "This call is not on record, or is settled and no longer kept.")];
  const { usage } = call;
  const { user, ...metadata } = call.metadata;
  const figure = (label, value) => h("div", null, h("dt", null, label), h("dd", null, value));
  return [
    back,
    h("div", { class: "call-head" }, stateBadge(call), h("div", { class: "choices" }, call.actions.map((it) => actionButton(it, call)))),
    problem && notice("bad", "That did not work.", [problem.message]),
    h("h2", { class: "call-prompt" }, call.prompt || "(No prompt)"),
    h(
      "dl",
      { class: "figures" },
      figure("User", call.user == null ? "None" : String(call.user)),
      figure("Cost", call.cost == null ? "Unknown" : money(call.cost)),
      figure("Tokens in / out", `${usage.input_tokens.toLocaleString("en")} / ${usage.output_tokens.toLocaleString("en")}`),
      call.expires ? figure("Expires in", duration(call.expires - call.now)) : figure("Last step", `${duration(call.now - call.updated)} ago`),
    ),
    call.error && h("p", { class: "error" }, call.error),
    h("h3", null, "Effects"),
    call.tools.length ? h("ul", { class: "effects" }, call.tools.map((it) => effectView(it, call))) : h("p", { class: "faint" }, "It has run no tool."),
    h("h3", null, "Timeline"),
    h("ul", { class: "timeline" }, call.timeline.map(entryView)),
    h("h3", null, "Record"),
    fields({ id: call.id, conversation: call.conversation ?? "None", attempt: call.attempt, ...metadata }),
  ];
}

function draw() {
  const { list, failure } = state;
  const { group, call } = place();
  const name = list?.agent ?? "Agent";
  const find = (event) => {
    event.preventDefault();
    location.hash = addressOf(group, event.target.elements.call.value.trim());
  };
  document.title = `${list?.counts.attention ? `(${list.counts.attention}) ` : ""}Console · ${name}`;
  document.body.classList.toggle("chosen", Boolean(call));
  patch($("top"), [
    h("span", { class: "mark", "aria-hidden": "true" }, [...name][0].toUpperCase()),
    h("h1", null, name, " ", h("span", null, "Console")),
    h("form", { role: "search", onsubmit: find }, h("input", { name: "call", "aria-label": "A call's id or reference", placeholder: "Find by id or reference" })),
    list && h("span", { class: "faint operator" }, list.operator),
  ]);
  patch(
    $("groups"),
    Object.entries(GROUPS).map(([id, [label]]) => {
      const count = list?.counts[id];
      return h("a", { href: addressOf(id), "aria-current": id === group && "page" }, label, count > 0 && badge(String(count), id === "attention" ? "bad" : "plain"));
    }),
  );
  patch($("alerts"), [failure && notice("bad", failure.message, ["What you see may be out of date."], [button("Retry", refresh)])]);
  patch($("list"), listView(state));
  patch($("call"), callView(state));
}

onhashchange = () => {
  state.problem = null;
  redraw();
  refresh();
};
document.onvisibilitychange = () => void (document.hidden || refresh());
onhashchange();
