// One conversation, kept as the server has it. The page never guesses what has become of a call:
// it reads the history, follows the call that is under way, and reads the history again.

import { events, newId, post } from "./api.js";

const PAGE = 30;
const POLL = { busy: 1500, idle: 4000 };
const FOLLOWED = ["running", "undoing", "retrying", "moving"];
const otherTabs = new BroadcastChannel(`trio-agents ${location.pathname}`);

export const isOpen = (turn) => FOLLOWED.includes(turn.state) || turn.state === "waiting";

export class Conversation {
  about = null; // What the server says of itself, once it has answered.
  failure = null; // Why the history could not be read, the last time.
  outgoing = null; // A message that is on its way.
  newsAt = Date.now();
  #stored = [];
  #live = null;
  #following = null;
  #version = "";
  #wanted = PAGE;
  #skew = 0;
  #reading = Promise.resolve();
  #next = null;
  #failures = 0;
  #timer;
  #isClosed = false;

  // `onChange` is told what has changed: "text", or "turns" with the open turns that are gone.
  constructor(id, onChange) {
    this.id = id;
    this.onChange = onChange;
    otherTabs.onmessage = () => this.refresh();
    this.refresh();
  }

  close() {
    this.#isClosed = true;
    this.#unfollow();
    clearTimeout(this.#timer);
  }

  get now() {
    return Date.now() / 1000 + this.#skew;
  }

  // A call that asks for an answer again stands in for that turn, unless it has failed.
  get turns() {
    const all = this.#stored.map((turn) => (turn.id === this.#live?.id ? { ...turn, ...this.#live } : turn));
    const again = all.findLast((turn) => turn.replaces);
    return all
      .filter((turn) => !turn.replaces)
      .map((turn) => {
        if (turn.id !== again?.replaces) return turn;
        return isOpen(again) || again.state === "committed" ? again : { ...turn, failedAgain: again.why };
      });
  }

  get open() {
    return this.turns.filter(isOpen);
  }

  // A stream's end does not say whether its turn was stored, which a retry or an edit must know.
  get isAheadOfHistory() {
    return this.#live !== null;
  }

  get lastStored() {
    return this.#stored.findLast((turn) => turn.stored);
  }

  showEarlier() {
    this.#wanted += PAGE;
    this.#version = "";
    return this.refresh();
  }

  // Reads are made one at a time, so an old answer never takes the place of a newer one.
  refresh() {
    this.#next ??= this.#reading = this.#reading.then(() => {
      this.#next = null;
      return this.#isClosed || this.#read();
    });
    return this.#next;
  }

  async #read() {
    clearTimeout(this.#timer);
    const hadFailed = Boolean(this.failure);
    try {
      const known = this.#stored.map((turn) => turn.version);
      const asked = { conversation: this.id, last: this.#wanted, version: this.#version, known };
      const { turns, version, now, ...about } = await post("history", asked, { quick: Boolean(this.about) });
      if (this.#isClosed) return;
      [this.failure, this.#failures, this.#version, this.#skew] = [null, 0, version, now - Date.now() / 1000];
      this.about = { ...this.about, ...about };
      if (turns) this.#take(turns);
      else if (hadFailed) this.onChange("turns", []);
      this.#follow();
    } catch (failure) {
      if (this.#isClosed) return;
      [this.failure, this.#failures] = [failure, this.#failures + 1];
      this.#unfollow();
      this.onChange("text");
      if (failure.status === 401 && failure.needs) return;
    }
    const backoff = Math.min(250 * 2 ** this.#failures, POLL.idle);
    const pause = this.failure ? backoff : this.open.length ? POLL.busy : POLL.idle;
    if (!document.hidden || this.open.length) this.#timer = setTimeout(() => this.refresh(), pause);
  }

  #take(turns) {
    const known = new Map(this.#stored.map((turn) => [turn.version, turn]));
    const before = this.#stored;
    this.#stored = turns.map((turn) => known.get(turn.version) ?? turn);
    const find = (id) => this.#stored.find((turn) => turn.id === id);
    if (before.some((turn) => isOpen(turn) && find(turn.id)?.state !== turn.state)) this.newsAt = Date.now();
    if (!FOLLOWED.includes(find(this.#live?.id)?.state)) this.#live = null;
    const { outgoing } = this;
    if (outgoing && this.#stored.some((turn) => turn.parts && !outgoing.known.has(turn.id))) this.outgoing = null;
    this.onChange("turns", before.filter((turn) => isOpen(turn) && !turn.replaces && !find(turn.id)));
  }

  #unfollow() {
    this.#following?.stop.abort();
    this.#following = null;
  }

  async #follow() {
    const call = this.#stored.find((turn) => FOLLOWED.includes(turn.state))?.id;
    if (call === this.#following?.call) return;
    this.#unfollow();
    if (!call) return;
    const following = (this.#following = { call, stop: new AbortController() });
    let hasEnded = false;
    try {
      for await (const batch of events("follow", { conversation: this.id, call }, following.stop.signal)) {
        for (const event of batch) hasEnded = this.#apply(call, event);
        if (batch.length) this.onChange("text");
      }
    } catch {
      // The next read says what is wrong, if anything still is.
    }
    if (this.#following !== following) return;
    this.#following = null;
    setTimeout(() => this.refresh(), hasEnded ? 0 : 300);
  }

  // Gives whether the call has ended or parked.
  #apply(call, { turn, part, id, text, growing, error }) {
    if (error) return false;
    this.newsAt = Date.now();
    if (turn) {
      const hasEnded = !FOLLOWED.includes(turn.state);
      this.#live = { id: call, parts: turn.parts, ...(hasEnded && { why: null, until: null, queued: [], ...turn }) };
      return hasEnded;
    }
    const { parts } = this.#live;
    const at = parts.findLastIndex((it) => it.id === (id ?? part.id));
    if (at < 0) parts.push(part);
    else parts[at] = part ?? { ...parts[at], text: parts[at].text + text, growing };
    const isOutOfDate = part?.type === "user" || this.#stored.find((it) => it.id === call)?.state !== "running";
    if (isOutOfDate) this.refresh();
    return false;
  }

  // Whatever comes of a request, the history is read again, here and in the other tabs.
  async request(path, body) {
    try {
      return await post(path, body);
    } finally {
      otherTabs.postMessage(this.id);
      const read = this.refresh();
      if (!this.failure) await read;
    }
  }

  act(path, body) {
    return this.request(path, { conversation: this.id, ...body });
  }

  // A message keeps its id through retries, so the server never begins two calls for it.
  async send(message, replaces) {
    message.id ??= newId();
    const { id, again, text, files } = message;
    const outgoing = (this.outgoing = { text, files, again, replaces, known: new Set(this.#stored.map((it) => it.id)) });
    this.newsAt = Date.now();
    this.onChange("text");
    try {
      if (!replaces && this.open.length && !message.wasSent) {
        try {
          outgoing.isSteering = true;
          return await this.act("steer", { text, files });
        } catch (failure) {
          if (failure.code !== "too_late") throw failure;
          outgoing.isSteering = false;
        }
      }
      message.wasSent = true;
      await this.act("send", { id, again, text, files, replaces });
    } finally {
      if (this.outgoing === outgoing) this.outgoing = null;
      this.onChange("text");
    }
  }
}
