// One lane of the playground: a model's name, and the last answer under the name of the model that gave it.

import * as api from "./api.js";
import {html, setText} from "./dom.js";
import {count, duration} from "./format.js";
import {withConnection} from "./stream_queue.js";

const SHORT_DIGEST = 12;  // characters, as `lorafleet adapters list` prints them

export class Lane {
  #input;
  #fullName = html("div", {class: "full-name name faint"});
  #reply = new Reply("");

  constructor(label) {
    this.#input = html("input", {
      list: "names",
      placeholder: "A model or an adapter",
      "aria-label": label,
      autocapitalize: "off",
      spellcheck: "false",
    });
    this.element = html("div", {class: "lane"}, this.#input, this.#fullName, this.#reply.element);
    this.#input.addEventListener("input", () => this.#showFullName());
    new ResizeObserver(() => this.#showFullName()).observe(this.#input);
  }

  get name() {
    return this.#input.value;
  }

  set name(name) {
    this.#input.value = name;
    this.#showFullName();
  }

  get hasFocus() {
    return document.activeElement === this.#input;
  }

  clear() {
    this.name = "";
    this.#startReply("");
  }

  /** Never rejects: a failure is shown in the lane. */
  async ask(question, signal) {
    const reply = this.#startReply(this.name);
    if (!reply.model) return;
    try {
      const onQueued = () => reply.say("Waiting for answers in other tabs to end");
      await withConnection(() => streamAnswer(reply, question, signal), {onQueued, signal});
    } catch (error) {
      if (signal.aborted) reply.say("Stopped");
      else reply.say(error.message, "bad");
      if (reply.hasBegun) reply.markCutOff("Cut off before its end");
    }
  }

  #startReply(model) {
    const reply = new Reply(model);
    this.#reply.element.replaceWith(reply.element);
    this.#reply = reply;
    this.#showFullName();
    return reply;
  }

  /** A name that is too long for its field is written out below it, unless the answer there has it already. */
  #showFullName() {
    const isClipped = this.#input.scrollWidth > this.#input.clientWidth;
    setText(this.#fullName, isClipped && this.name !== this.#reply.model ? this.name : "");
  }
}

/** One answer. Its model never changes, whatever is typed in the lane afterwards. */
class Reply {
  hasBegun = false;
  #digest = html("span", {class: "faint"});
  #progress = html("small", {});
  #cut = html("div", {class: "cut warning"});
  #reasoning = html("div", {class: "reasoning faint"});
  #text = html("div", {class: "answer"});

  constructor(model) {
    this.model = model;
    const author = html("div", {class: "author name"});
    if (model) author.append(html("span", {}, model), this.#digest);
    this.element = html("div", {class: "reply"}, author, this.#progress, this.#cut, this.#reasoning, this.#text);
  }

  /** `digest` is the adapter's version, and null for the base. */
  append(text, digest) {
    this.hasBegun = true;
    if (text) this.#text.append(text);
    if (digest && !this.model.includes(`@${digest.slice(0, SHORT_DIGEST)}`)) {
      setText(this.#digest, `@${digest.slice(0, SHORT_DIGEST)}`);
    }
  }

  appendReasoning(text) {
    if (text) this.#reasoning.append(text);
  }

  say(progress, color = "faint") {
    setText(this.#progress, progress);
    this.#progress.className = color;
  }

  markCutOff(note) {
    setText(this.#cut, note);
  }
}

async function streamAnswer(reply, question, signal) {
  reply.say("Waiting");
  const began = performance.now();
  // An adapter that has no template of its own takes the base's.
  const isChat = question.baseHasTemplate || (await api.get("ui/model", {name: reply.model}, signal)).chat;
  const body = {
    model: reply.model,
    ...(isChat ? {messages: [{role: "user", content: question.prompt}]} : {prompt: question.prompt}),
    max_tokens: question.maxTokens,
    temperature: question.temperature,
    stream: true,
    stream_options: {include_usage: true},
  };
  let firstToken = null;
  for await (const chunk of api.stream(isChat ? "v1/chat/completions" : "v1/completions", body, signal)) {
    firstToken ??= duration((performance.now() - began) / 1000);
    const [choice] = chunk.choices;
    reply.appendReasoning(choice?.delta?.reasoning_content);
    reply.append(choice?.delta?.content ?? choice?.text ?? "", chunk.system_fingerprint);
    if (choice?.finish_reason === "length") {
      reply.markCutOff(`Cut off at the limit of ${count(question.maxTokens, "token")}`);
    }
    const tokens = chunk.usage?.completion_tokens;
    reply.say(tokens ? `${count(tokens, "token")}, the first after ${firstToken}` : "Streaming");
  }
}
