// A client of the app's AG-UI stream. Text from the server only ever becomes text nodes.

const $ = (id) => document.getElementById(id);

const STATES = {
  pending: "Requested",
  waiting: "Needs approval",
  running: "Running",
  ok: "Done",
  error: "Not done",
  interrupted: "Interrupted",
  undone: "Undone",
  undo_failed: "Undo failed",
  in_doubt: "In doubt",
};

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// crypto.randomUUID is missing on a page that is served over plain HTTP.
const newId = () => crypto.getRandomValues(new BigUint64Array(2)).join("-");

// Characters that are invisible, or that reorder text, must not disguise what is being approved.
const visible = (text) =>
  text.replace(/\p{Cf}/gu, (hidden) => `\\u{${hidden.codePointAt(0).toString(16)}}`);

const describe = (values) =>
  Object.entries(values ?? {})
    .map(([name, value]) => visible(`${name}: ${JSON.stringify(value)}`))
    .join(", ");

async function post(path, body) {
  for (;;) {
    const headers = { "content-type": "application/json" };
    if (sessionStorage.token) headers.authorization = `Bearer ${sessionStorage.token}`;
    const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
    if (response.ok) return response;
    if (response.status !== 401) {
      const refusal = await response.json().catch(() => null);
      throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
    }
    $("token").value = "";
    $("login").showModal();
    await new Promise((closed) => $("login").addEventListener("close", closed, { once: true }));
    sessionStorage.token = $("token").value.replace(/[^ -~]/g, "").trim();
  }
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = read.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

class Timeline {
  lanes = [];
  began = performance.now();
  clock = element("span", "");
  view = element("figure", "timeline", element("figcaption", "", "Timeline", this.clock));

  open(label, state) {
    const bar = element("div", "bar");
    const view = element("div", "lane", element("span", "", label), element("div", "track", bar));
    view.title = label;
    view.dataset.state = state;
    const lane = { view, bar, from: performance.now(), close: () => (lane.to ??= performance.now()) };
    this.lanes.push(lane);
    this.view.append(view);
    return lane;
  }

  draw() {
    const now = performance.now();
    const total = now - this.began;
    this.clock.textContent = `${(total / 1000).toFixed(1)} s`;
    for (const { bar, from, to } of this.lanes) {
      bar.style.left = `min(${(100 * (from - this.began)) / total}%, 100% - 6px)`;
      bar.style.width = `${(100 * ((to ?? now) - from)) / total}%`;
    }
  }
}

class ToolCard {
  arguments = element("span", "arguments");
  badge = element("span", "badge");
  result = element("div", "result");

  constructor(name) {
    this.name = name;
    const title = element("span", "name", name);
    this.view = element("div", "tool", title, this.arguments, this.badge, this.result);
    this.set("pending");
  }

  set(state) {
    this.state = this.view.dataset.state = state;
    this.badge.textContent = STATES[state];
    this.choices?.remove();
    if (this.lane && !this.lane.to) {
      if (this.lane.view.dataset.state === "running") this.lane.view.dataset.state = state;
      this.lane.close();
    }
  }

  ask(approval, onError) {
    const choice = (label, className, allow) => {
      const button = element("button", className, label);
      button.onclick = () => {
        this.choices.remove();
        post("approve", { approval, allow }).catch(onError);
      };
      return button;
    };
    this.set("waiting");
    this.choices = element("div", "choices", choice("Allow", "primary", true), choice("Deny", "", false));
    this.view.append(this.choices);
  }
}

class Turn {
  tools = new Map();
  blocks = new Map();
  timeline = new Timeline();
  undone = 0;
  ended = false;

  constructor(prompt) {
    this.talk = element("div", "talk", element("div", "user", prompt));
    this.view = element("section", "turn", this.talk);
    $("turns").append(this.view);
  }

  add(view) {
    this.talk.append(view);
    return view;
  }

  notice(text, state) {
    this.add(element("div", "notice", text)).dataset.state = state;
  }

  addTool(name) {
    const card = new ToolCard(name);
    this.add(card.view);
    return card;
  }

  take(event) {
    const card = this.tools.get(event.toolCallId);
    switch (event.type) {
      case "STEP_STARTED":
        this.round = this.timeline.open(event.stepName.replace("r", "R"), "model");
        break;
      case "TEXT_MESSAGE_START":
        this.blocks.set(event.messageId, this.add(element("div", "text")));
        break;
      case "REASONING_MESSAGE_START": {
        const text = element("p", "");
        this.add(element("details", "thinking", element("summary", "", "Thinking"), text)).open = true;
        this.blocks.set(event.messageId, text);
        break;
      }
      case "REASONING_MESSAGE_END":
        this.blocks.get(event.messageId).parentNode.open = false;
        break;
      case "TEXT_MESSAGE_CONTENT":
      case "REASONING_MESSAGE_CONTENT":
        this.blocks.get(event.messageId).append(event.delta);
        break;
      case "TOOL_CALL_START":
        this.tools.set(event.toolCallId, this.addTool(event.toolCallName));
        break;
      case "TOOL_CALL_ARGS":
        card.arguments.append(event.delta);
        break;
      case "TOOL_CALL_RESULT":
        card.result.textContent = event.content;
        card.set(event.metadata.status);
        break;
      case "CUSTOM":
        this.takeAside(event.name, event.value);
        break;
      case "RUN_FINISHED":
        this.end(event.outcome?.type === "cancelled" ? "Stopped." : null, "undone");
        break;
      case "RUN_ERROR":
        this.end(`${event.message} (Reference ${this.reference}.)`, "error");
    }
  }

  takeAside(name, value) {
    const card = this.tools.get(value.toolCallId);
    if (value.arguments) card.arguments.textContent = describe((card.values = value.arguments));
    switch (name) {
      case "model-done":
        this.round.close();
        break;
      case "tool-approval":
        card.ask(value.approval, (error) => this.notice(error.message, "error"));
        card.lane = this.timeline.open("approval", "waiting");
        break;
      case "tool-started":
        card.set("running");
        card.view.classList.toggle("inner", Boolean(value.parent));
        card.lane = this.timeline.open(card.name, "running");
        break;
      case "tool-progress":
        card.result.textContent =
          typeof value.progress === "string" ? value.progress : JSON.stringify(value.progress);
        break;
      case "tool-undone": {
        card.set("undone");
        this.undone += 1;
        // Compensators run one at a time, so each began when the one before it ended.
        const lane = this.timeline.open(`undo ${card.name}`, "undone");
        lane.from = this.stoppedAt ?? lane.from;
        lane.close();
        this.stoppedAt &&= lane.to;
        break;
      }
      case "sources":
        this.showSources(value.sources);
        break;
      case "failed":
        this.reference = value.reference;
        for (const effect of value.effects ?? []) this.showUnsettled(effect);
    }
  }

  showSources(sources) {
    const items = sources.map(({ title, url, excerpt }, index) => {
      const name = element(url ? "a" : "span", "", title || `Passage ${index + 1}`);
      if (url) Object.assign(name, { href: url, target: "_blank", rel: "noreferrer" });
      return element("li", "", name, excerpt);
    });
    const summary = element("summary", "", `${items.length} source${items.length > 1 ? "s" : ""}`);
    this.add(element("details", "sources", summary, element("ol", "", ...items)));
  }

  showUnsettled(effect) {
    const text = describe(effect.arguments);
    const matches = (card) =>
      card.name === effect.name &&
      describe(card.values) === text &&
      ["running", "ok"].includes(card.state);
    const card = [...this.tools.values()].find(matches) ?? this.addTool(effect.name);
    card.arguments.textContent = text;
    card.set(effect.state === "standing" ? "undo_failed" : "in_doubt");
  }

  stopping() {
    this.stoppedAt = performance.now();
    this.round?.close();
    for (const card of this.tools.values()) if (card.state === "waiting") card.set("interrupted");
  }

  end(message, state) {
    this.ended = true;
    const cards = [...this.tools.values()];
    for (const card of cards) {
      if (["pending", "waiting", "running"].includes(card.state)) card.set("interrupted");
    }
    for (const lane of this.timeline.lanes) lane.close();
    if (!message) return;
    const undone = this.undone ? ` ${this.undone} action${this.undone > 1 ? "s" : ""} undone.` : "";
    this.notice(message + undone, state);
  }
}

let running = null;

function keepingTheEndInView(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function setRunning(turn) {
  running = turn;
  $("send").hidden = $("new").disabled = Boolean(turn);
  $("stop").hidden = !turn;
  $("stop").disabled = true; // Until the server has the call, there is nothing to stop.
  $("stop").textContent = "Stop and undo";
}

async function send(prompt) {
  const turn = new Turn(prompt);
  turn.view.append(turn.timeline.view);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  setRunning(turn);
  const drawing = setInterval(() => turn.timeline.draw(), 50);
  let accepted = false;
  try {
    const messages = [{ id: newId(), role: "user", content: prompt }];
    const threadId = sessionStorage.conversation;
    const response = await post("ag-ui", { threadId, runId: newId(), messages });
    accepted = true;
    $("stop").disabled = false;
    for await (const event of eventsOf(response)) keepingTheEndInView(() => turn.take(event));
  } catch (error) {
    if (!accepted) {
      turn.end(error.message, "error");
      $("prompt").value ||= prompt;
    }
  }
  if (!turn.ended) turn.end("The connection was lost. Reload to see how the call ended.", "error");
  clearInterval(drawing);
  turn.timeline.draw();
  setRunning(null);
  $("prompt").focus();
}

async function stop() {
  if (!running || $("stop").disabled) return;
  const turn = running;
  turn.stopping();
  $("stop").disabled = true;
  $("stop").textContent = "Undoing…";
  try {
    await post("stop", { conversation: sessionStorage.conversation });
  } catch (error) {
    turn.notice(error.message, "error");
    $("stop").disabled = false;
    $("stop").textContent = "Stop and undo";
  }
}

async function showHistory() {
  const response = await post("history", { conversation: sessionStorage.conversation });
  const { agent, messages } = await response.json();
  document.title = $("title").textContent = agent ?? "Chat";
  const live = [...$("turns").children];
  let turn;
  for (const message of messages) {
    if (message.role === "user") {
      turn = new Turn(message.text);
    } else if (message.role === "assistant") {
      turn?.add(element("div", "text", message.text + (message.interrupted ? " …" : "")));
    } else if (turn) {
      const card = turn.addTool(message.name);
      card.arguments.textContent = describe(message.arguments);
      if (message.status !== "undone") card.result.textContent = message.text;
      card.set(message.status);
    }
  }
  $("turns").append(...live);
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const prompt = $("prompt").value.trim();
  if (running || !prompt) return;
  $("prompt").value = "";
  send(prompt);
};
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("composer").requestSubmit();
  }
};
$("stop").onclick = stop;
$("new").onclick = () => {
  sessionStorage.conversation = newId();
  $("turns").replaceChildren();
  $("prompt").focus();
};

sessionStorage.conversation ??= newId();
showHistory().catch((error) => ($("empty").textContent = error.message));
