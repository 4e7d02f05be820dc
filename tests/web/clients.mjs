// Talks to the app through each protocol's own client. Each scenario throws if it finds a fault.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";

const [url, folder, modules, sdkName] = process.argv.slice(2);
const load = (name) => import(createRequire(`${modules}/`).resolve(name));
const sdk = await load(sdkName);
const { HttpAgent, buildResumeArray } = await load("@ag-ui/client");
const { EventSchemas } = await load("@ag-ui/core/schemas");

const open = (gate) => writeFileSync(`${folder}/${gate}`, "");
const ledger = (item) =>
  readFileSync(`${folder}/ledger`, "utf8").split("\n").filter((line) => line.endsWith(item)).map((line) => line.split(" ")[0]);

async function post(path, body) {
  const headers = { "content-type": "application/json" };
  return (await fetch(`${url}/${path}`, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

async function until(condition) {
  for (const deadline = Date.now() + 30_000; !(await condition()); await new Promise((it) => setTimeout(it, 20))) {
    assert(Date.now() < deadline, `never came true: ${condition}`);
  }
}

const lastTurn = async (conversation) => (await post("history", { conversation })).turns.at(-1);
const prompts = async (conversation) => (await post("history", { conversation })).turns.map((it) => it.prompt?.text ?? "note");

// The AI SDK. Every state that a chat passes through must be valid.

const chats = [];

class Chat extends sdk.AbstractChat {
  constructor({ query = "", messages = [], transport, ...options } = {}) {
    const seen = [];
    const state = {
      status: "ready",
      messages,
      snapshot: structuredClone,
      pushMessage: (message) => state.replaceMessage(state.messages.length, message),
      popMessage: () => state.messages.pop(),
      replaceMessage(index, message) {
        state.messages = [...state.messages];
        seen.push((state.messages[index] = structuredClone(message)));
      },
    };
    super({ state, transport: new sdk.DefaultChatTransport({ api: `${url}/ai-sdk${query}`, ...transport }), ...options });
    this.seen = seen;
    chats.push(this);
  }

  parts = (type) => this.lastMessage?.parts.filter((it) => it.type === type) ?? [];
  states = (tool) => this.parts(`tool-${tool}`).map((it) => it.errorText ?? it.state);

  get text() {
    return this.parts("text").map((it) => it.text).join("|");
  }
}

const stored = async (id) => (await fetch(`${url}/ai-sdk/${id}/messages`)).json();
const approving = { sendAutomaticallyWhen: sdk.lastAssistantMessageIsCompleteWithApprovalResponses };
const UNDONE = "This call was undone.";

async function decided(chat, approved) {
  const [{ approval }] = chat.parts("tool-pay");
  await chat.addToolApprovalResponse({ id: approval.id, approved });
  await until(() => !chat.states("pay")[0].startsWith("approval") && chat.status !== "streaming");
}

const aiSdk = {
  async trip(it) {
    const onlyTheLast = ({ id, messages }) => ({ body: { id, message: messages.at(-1) } });
    const chat = new Chat({ transport: { prepareSendMessagesRequest: onlyTheLast }, onToolCall: assert.fail });
    await chat.sendMessage({ text: `trip ${it}` });
    assert.match(chat.text, /^One moment\.\|All <img/);
    assert.deepEqual(chat.parts("reasoning").map((part) => part.text), ["Two things."]);
    assert.deepEqual(chat.parts("tool-book").map((part) => [part.input.item, part.output.booked]), [..."abc"].map((end) => [it + end, it + end]));
    assert.match(chat.parts("source-url")[0].providerMetadata.trio_agents.excerpt, /at midnight\.$/);
    assert.equal(chat.parts("step-start").length, 3);
    const again = new Chat({ messages: await stored(chat.id) });
    assert.deepEqual([again.text, again.states("book")], [chat.text, chat.states("book")]);
  },

  async "its own stop undoes"(it) {
    const chat = new Chat();
    chat.sendMessage({ text: `hold ${it}` });
    await until(() => chat.text === "Waiting");
    await chat.stop();
    await until(() => ledger(it).includes("unbook"));
  },

  async "a real Stop shows the undo"(it) {
    const chat = new Chat({ query: "?background" });
    const sent = chat.sendMessage({ text: `delegate ${it}` });
    await until(() => chat.text.endsWith("Waiting"));
    await post("stop", { conversation: chat.id });
    await sent;
    assert.deepEqual([chat.states("helper"), chat.states("book"), chat.error], [[UNDONE], [UNDONE], undefined]);
    assert.deepEqual(new Chat({ messages: await stored(chat.id) }).states("book"), [UNDONE]);
  },

  async "a failed undo is named"(it) {
    const chat = new Chat();
    await chat.sendMessage({ text: `stuck ${it}` });
    assert.deepEqual(chat.states("book"), [UNDONE, "Undoing this call failed, so it still stands."]);
    assert.deepEqual(chat.parts("data-failed")[0].data.effects[0].arguments, { item: `stuck${it}` });
    assert.match(chat.error.message, /not wholly undone/);
  },

  async resuming(it) {
    const chat = new Chat({ query: "?background" });
    await chat.resumeStream();
    assert.deepEqual([chat.status, chat.messages], ["ready", []]);
    chat.sendMessage({ text: `hold ${it}` });
    await until(() => chat.text === "Waiting");
    await chat.stop();
    const reloaded = new Chat({ id: chat.id, query: "?background", messages: await stored(chat.id) });
    const resumed = [chat.resumeStream(), reloaded.resumeStream()];
    await until(() => reloaded.text === "Waiting" && chat.status === "streaming");
    open(it);
    await Promise.all(resumed);
    for (const each of [chat, reloaded]) {
      assert.deepEqual([each.messages.length, each.text, each.states("book")], [2, "Waiting is over.", ["output-available"]]);
    }
    assert.deepEqual(ledger(it), ["book"]);
  },

  async "approval after a reload"(it) {
    const first = new Chat();
    await first.sendMessage({ text: `pay ${it}` });
    assert.deepEqual([first.states("pay"), ledger(it)], [["approval-requested"], ["book"]]);
    const chat = new Chat({ id: first.id, messages: await stored(first.id), ...approving });
    await chat.resumeStream();
    await decided(chat, true);
    assert.deepEqual([chat.messages.length, chat.states("book"), chat.states("pay"), chat.text], [2, ["output-available"], ["output-available"], "Settled."]);
    assert.deepEqual(ledger(it), ["book", "pay"]);
  },

  async denial(it) {
    const chat = new Chat(approving);
    await chat.sendMessage({ text: `pay ${it}` });
    await decided(chat, false);
    assert.deepEqual([chat.states("pay"), chat.text, ledger(it)], [["output-denied"], "Settled.", ["book"]]);
  },

  async "an approval that comes after a Stop"(it) {
    const chat = new Chat(approving);
    await chat.sendMessage({ text: `pay ${it}` });
    await post("stop", { conversation: chat.id });
    await decided(chat, true);
    assert.deepEqual([chat.states("book"), chat.states("pay"), ledger(it)], [[UNDONE], ["This call was interrupted."], ["book", "unbook"]]);
  },

  async "/approve on a stream that waits"(it) {
    const onData = ({ type, data }) => type === "data-tool-approval" && post("approve", { approval: data.approval, allow: true });
    const chat = new Chat({ query: "?wait", onData });
    await chat.sendMessage({ text: `pay ${it}` });
    assert.deepEqual([chat.parts("tool-pay")[0].output, chat.text], ["paid", "Settled."]);
  },

  async "front-end tools"() {
    const asked = [];
    const chat = new Chat({
      transport: { body: { tools: { confetti: { description: "Throw some." }, book: {} } } },
      sendAutomaticallyWhen: sdk.lastAssistantMessageIsCompleteWithToolCalls,
      onToolCall({ toolCall }) {
        asked.push(toolCall.input);
        chat.addToolOutput({ tool: toolCall.toolName, toolCallId: toolCall.toolCallId, output: { pieces: 9 } });
      },
    });
    await chat.sendMessage({ text: "confetti" });
    await until(() => chat.text === "Thrown." && chat.status === "ready");
    assert.deepEqual([asked, chat.parts("tool-confetti")[0].output], [[{ colour: "red" }], { pieces: 9 }]);
  },

  async "a front-end tool beside an approval"(it) {
    let [requests, runs] = [0, 0];
    const chat = new Chat({
      transport: { fetch: (...request) => (requests++, fetch(...request)) },
      sendAutomaticallyWhen: (state) => sdk.lastAssistantMessageIsCompleteWithToolCalls(state) || approving.sendAutomaticallyWhen(state),
      onToolCall: ({ toolCall }) => void (runs++, chat.addToolOutput({ tool: "locate", toolCallId: toolCall.toolCallId, output: "Oslo" })),
    });
    await chat.sendMessage({ text: `mixed ${it}` });
    await until(() => chat.parts("tool-locate")[0].providerExecuted && chat.status === "ready");
    await decided(chat, true);
    assert.deepEqual([chat.text, chat.parts("tool-locate")[0].output, runs, requests], ["Both.", "Oslo", 1, 3]);
  },

  async regenerate(it) {
    const chat = new Chat();
    await chat.sendMessage({ text: `book ${it}` });
    const before = chat.text;
    await chat.regenerate();
    assert.notEqual(chat.text, before);
    assert.deepEqual([chat.error, chat.messages.length, chat.states("book"), ledger(it)], [undefined, 2, ["output-available"], ["book"]]);
    assert.equal((await lastTurn(chat.id)).parts.at(-1).text, chat.text);
  },

  async "regenerate after an error"(it) {
    const chat = new Chat();
    await chat.sendMessage({ text: `cut ${it}` });
    assert.match(chat.error.message, /broke off/);
    open(it);
    await chat.regenerate();
    assert.deepEqual([chat.text, ledger(it), await prompts(chat.id)], ["Half an Fine now.", ["book", "unbook", "book"], [`cut ${it}`]]);
  },

  async edit(it) {
    const chat = new Chat();
    for (const text of ["hello", `book old${it}`, "thanks"]) await chat.sendMessage({ text });
    await chat.sendMessage({ text: `book new${it}`, messageId: chat.messages[2].id });
    assert.deepEqual([ledger(`old${it}`), ledger(`new${it}`)], [["book", "unbook"], ["book"]]);
    assert.deepEqual(await prompts(chat.id), ["hello", `book new${it}`]);
  },

  async "an edit that cannot take all back"(it) {
    const first = new Chat();
    open(it);
    await first.sendMessage({ text: `mail ${it}` });
    const chat = new Chat({ id: first.id, messages: await stored(first.id) });
    await chat.sendMessage({ text: "hello", messageId: chat.messages[0].id });
    assert.deepEqual(chat.parts("data-rewound")[0].data.standing, [{ name: "mail", arguments: { to: it } }]);
    assert.deepEqual(await prompts(chat.id), ["note", "hello"]);
    await sdk.validateUIMessages({ messages: await stored(chat.id) });
  },

  async "an image in a result"() {
    const chat = new Chat();
    await chat.sendMessage({ text: "draw" });
    const [text, image] = chat.parts("tool-draw")[0].output;
    assert.deepEqual([text.text, image.filename], ["A map.", "map.png"]);
    assert.match(image.url, /^data:image\/png;base64,iVBOR.{200,}/);
  },

  async "many photos"() {
    const chat = new Chat();
    const url = `data:image/jpeg;base64,${Buffer.alloc(2_500_000).toString("base64")}`;
    for (const filename of ["1.jpg", "2.jpg", "3.jpg", "4.jpg"]) {
      await chat.sendMessage({ text: "see", files: [{ type: "file", mediaType: "image/jpeg", filename, url }] });
      assert.equal(chat.text, `You said: see ${filename} (2500000 bytes)`);
    }
  },
};

// These need chunks that came with version 7.
const newestAiSdk = {
  async "a round that is asked again"(it) {
    const chat = new Chat({ query: "?background" });
    const sent = chat.sendMessage({ text: `cut ${it}` });
    await until(async () => chat.text === "Half an " && (await lastTurn(chat.id)).state === "retrying");
    open(it);
    await post("retry", { conversation: chat.id });
    await sent;
    assert.deepEqual([chat.text, chat.states("book"), ledger(it)], ["Half an Fine now.", ["output-available"], ["book"]]);
  },

  async "a denial of what was allowed elsewhere"(it) {
    const chat = new Chat(approving);
    await chat.sendMessage({ text: `pay ${it}` });
    await post("approve", { approval: chat.parts("tool-pay")[0].approval.id, allow: true });
    await decided(chat, false);
    assert.deepEqual([chat.states("pay"), ledger(it)], [["output-available"], ["book", "pay"]]);
  },
};

// AG-UI. Every event must fit its schema, and the client verifies their order itself.

class Agent extends HttpAgent {
  events = [];

  constructor(query = "", options = {}) {
    super({ url: `${url}/ag-ui${query}`, ...options });
    this.subscribe({ onEvent: ({ event }) => void this.events.push(EventSchemas.parse(event)) });
  }

  // As in the manual.
  connect(input) {
    return new HttpAgent({ url: `${url}/ag-ui/connect` }).run(input);
  }

  say(content, parameters) {
    this.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return this.runAgent(parameters);
  }

  contents = (role) => this.messages.filter((it) => it.role === role && it.content).map((it) => it.content);
  statuses = () => this.messages.filter((it) => it.role === "tool").map((it) => it.metadata?.status);

  get text() {
    return this.contents("assistant").join("|");
  }

  resume(response) {
    return this.runAgent({ resume: buildResumeArray(this.pendingInterrupts, { [this.pendingInterrupts[0].id]: response }) });
  }
}

const outlineOf = (agent) => agent.messages.map((it) => [it.role, it.content, it.toolCalls?.map((call) => JSON.parse(call.function.arguments))]);

const agUi = {
  async trip(it) {
    const agent = new Agent();
    await agent.say(`trip ${it}`);
    assert.deepEqual(agent.messages.map((message) => message.role), "user reasoning assistant tool tool assistant tool assistant".split(" "));
    for (const call of agent.messages.flatMap((message) => message.toolCalls ?? [])) {
      const result = agent.messages.find((message) => message.toolCallId === call.id);
      assert.equal(JSON.parse(result.content).booked, JSON.parse(call.function.arguments).item);
    }
    const [reloaded, before] = [new Agent("", { threadId: agent.threadId }), outlineOf(agent)];
    await Promise.all([reloaded.connectAgent(), agent.connectAgent()]);
    assert.deepEqual([outlineOf(reloaded), outlineOf(agent)], [before, before]);
  },

  async "a real Stop shows the undo"(it) {
    const agent = new Agent();
    const sent = agent.say(`wait ${it}`);
    await until(() => agent.text.endsWith("Waiting") && agent.messages.at(-1).toolCalls);
    await post("stop", { conversation: agent.threadId });
    await sent;
    assert.deepEqual([agent.contents("tool").slice(0, 2), agent.statuses()], [[UNDONE, UNDONE], ["undone", "undone", "interrupted"]]);
    assert.deepEqual(agent.events.at(-1).outcome, { type: "cancelled" });
  },

  async "its own abort undoes"(it) {
    const agent = new Agent();
    agent.say(`hold ${it}`).catch(() => {});
    await until(() => agent.text === "Waiting");
    agent.abortRun();
    await until(() => ledger(it).includes("unbook"));
  },

  async resuming(it) {
    const agent = new Agent("?background");
    await agent.connectAgent();
    assert.deepEqual(agent.messages, []);
    await agent.say("hello");
    const sent = agent.say(`hold ${it}`).catch(() => {});
    await until(() => agent.text.endsWith("Waiting"));
    agent.abortRun();
    await sent;
    const reloaded = new Agent("?background", { threadId: agent.threadId });
    const repeating = new Agent("?background", { threadId: agent.threadId, initialMessages: agent.messages.slice(0, 3) });
    const seen = agent.events.length;
    const resumed = [agent.connectAgent(), reloaded.connectAgent(), repeating.runAgent()];
    await until(() => [reloaded, repeating].every((each) => each.text.endsWith("Waiting")) && agent.events.length > seen + 2);
    open(it);
    await Promise.all(resumed);
    for (const each of [agent, reloaded, repeating]) {
      assert.deepEqual([each.contents("user"), each.text, each.statuses()], [["hello", `hold ${it}`], "You said: hello|Waiting is over.", ["ok"]]);
    }
    assert.deepEqual(ledger(it), ["book"]);
  },

  async "approval after a reload"(it) {
    const first = new Agent();
    await first.say(`pay ${it}`);
    const agent = new Agent("", { threadId: first.threadId });
    await agent.connectAgent();
    assert.deepEqual(agent.pendingInterrupts, first.pendingInterrupts);
    await agent.resume({ status: "resolved", payload: { approved: true } });
    assert.deepEqual([agent.statuses(), agent.text, ledger(it)], [["ok", "ok"], "Settled.", ["book", "pay"]]);
    assert.deepEqual(agent.messages.flatMap((message) => message.toolCalls ?? []).map((call) => JSON.parse(call.function.arguments).item), [it, it]);
  },

  async denial(it) {
    const agent = new Agent();
    await agent.say(`pay ${it}`);
    await agent.resume({ status: "resolved", payload: { approved: false, reason: "Too dear." } });
    assert.match(agent.contents("tool")[1], /denied.*Too dear/);
    assert.deepEqual(ledger(it), ["book"]);
  },

  async "a new message in place of an approval"(it) {
    const agent = new Agent();
    await agent.say(`pay ${it}`);
    agent.addMessage({ id: "new", role: "user", content: "hello" });
    await agent.resume({ status: "cancelled" });
    assert.deepEqual([agent.text, ledger(it)], ["You said: hello", ["book", "unbook"]]);
  },

  async "front-end tools and context"() {
    const agent = new Agent();
    const tools = [{ name: "confetti", description: "Throw some.", parameters: { type: "object" } }];
    await agent.say("confetti", { tools });
    const [toolCallId] = agent.events.at(-1).outcome.pendingToolCallIds;
    agent.addMessage({ id: "mine", role: "tool", toolCallId, content: "9 pieces" });
    await agent.runAgent({ tools });
    assert.deepEqual([agent.contents("tool"), agent.text], [["9 pieces"], "Thrown."]);
    await agent.say("hello", { context: [{ description: "page", value: "checkout" }] });
    assert.match(agent.text, /You said: hello.*checkout/s);
    assert.deepEqual(await prompts(agent.threadId), ["confetti", "hello"]);
  },

  async "regenerate and edit"(it) {
    const agent = new Agent();
    await agent.say(`book old${it}`);
    const [[prompt], before] = [agent.messages, agent.text];
    agent.setMessages([prompt]);
    await agent.runAgent();
    assert.notEqual(agent.text, before);
    assert.deepEqual([agent.statuses(), ledger(it)], [["ok"], ["book"]]);
    await agent.say("thanks");
    agent.setMessages([{ ...prompt, content: `book new${it}` }]);
    await agent.runAgent();
    assert.deepEqual([ledger(`old${it}`), ledger(`new${it}`), await prompts(agent.threadId)], [["book", "unbook"], ["book"], [`book new${it}`]]);
  },

  async "a round that is asked again"(it) {
    const agent = new Agent("?background");
    await agent.say("hello");
    const sent = agent.say(`cut ${it}`);
    await until(async () => agent.text.endsWith("Half an ") && (await lastTurn(agent.threadId)).state === "retrying");
    open(it);
    await post("retry", { conversation: agent.threadId });
    await sent;
    assert.deepEqual([agent.contents("user"), agent.text, agent.statuses()], [["hello", `cut ${it}`], "You said: hello|Half an Fine now.", ["ok"]]);
  },

  async files() {
    const agent = new Agent();
    const source = { type: "data", value: "cGRm", mimeType: "application/pdf" };
    await agent.say([{ type: "text", text: "see" }, { type: "document", source, metadata: { filename: "ticket.pdf" } }]);
    assert.equal(agent.text, "You said: see ticket.pdf (3 bytes)");
    await agent.say("draw");
    assert.match(agent.contents("tool")[0][1].source.value, /^iVBOR.{200,}/);
  },
};

const groups = sdkName === "ai" ? { aiSdk, newestAiSdk, agUi } : { aiSdk };
const scenarios = Object.entries(groups).flatMap(([group, each]) => Object.entries(each).map(([name, run]) => [`${group}: ${name}`, run]));
const report = {};
const attempt = (name, work) => work().then(() => (report[name] = "ok"), (error) => (report[name] = error.stack));
await Promise.all(scenarios.map(([name, run], at) => attempt(name, () => run(`${sdkName}-${at}-`))));
await attempt("every message is valid", async () => {
  for (const chat of chats) await Promise.all([...chat.seen, ...chat.messages].map((message) => sdk.validateUIMessages({ messages: [message] })));
});
console.log(JSON.stringify(report));
