// Talks to the app through each protocol's own client, and prints what the client made of it.
const [url, protocol, ...prompts] = process.argv.slice(2);

const post = (path, body) =>
  fetch(`${url}/${path}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  });

function steer(conversation, name, value) {
  if (name === "tool-approval") post("approve", { approval: value.approval, allow: true });
  if (name === "text" && value === "Waiting") post("stop", { conversation });
}

async function agUi(prompt) {
  const { HttpAgent } = require("@ag-ui/client");
  const { EventSchemas } = require("@ag-ui/core/schemas");
  const agent = new HttpAgent({ url: `${url}/ag-ui` });
  agent.addMessage({ id: "m", role: "user", content: prompt });
  const events = [];
  await agent.runAgent(
    {},
    {
      onEvent({ event }) {
        events.push(event);
        if (event.type === "CUSTOM") steer(agent.threadId, event.name, event.value);
        if (event.type === "TEXT_MESSAGE_CONTENT") steer(agent.threadId, "text", event.delta);
      },
    },
  );
  events.forEach((event) => EventSchemas.parse(event));
  return { messages: agent.messages, events };
}

const onlyTheLast = ({ id, messages }) => ({ body: { id, message: messages.at(-1) } });

async function aiSdk(prompt) {
  const { AbstractChat, DefaultChatTransport } = require("ai");
  const state = {
    status: "ready",
    messages: [],
    snapshot: structuredClone,
    pushMessage(message) {
      this.replaceMessage(this.messages.length, message);
    },
    replaceMessage(index, message) {
      this.messages[index] = structuredClone(message);
      for (const part of message.parts) steer(chat.id, part.type, part.text);
    },
  };
  const clientTools = [];
  const chat = new (class extends AbstractChat {})({
    state,
    transport: new DefaultChatTransport({
      api: `${url}/ai-sdk`,
      prepareSendMessagesRequest: protocol === "ai-sdk-last" ? onlyTheLast : undefined,
    }),
    onData: (part) => steer(chat.id, part.type.replace("data-", ""), part.data),
    onToolCall: (call) => clientTools.push(call),
  });
  await chat.sendMessage({ text: prompt });
  return { parts: state.messages.at(-1).parts, error: state.error?.message ?? null, clientTools };
}

(async () => {
  const results = await Promise.all(prompts.map(protocol === "ag-ui" ? agUi : aiSdk));
  console.log(JSON.stringify(Object.fromEntries(prompts.map((it, at) => [it, results[at]]))));
})();
