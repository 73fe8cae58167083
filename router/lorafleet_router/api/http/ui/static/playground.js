// The playground: sends one prompt to the model of each lane, and suggests names for them.

import {byId, html, setChildren} from "./dom.js";
import {Lane} from "./lane.js";

const LANES = 4;

const lanes = Array.from({length: LANES}, (_, index) => new Lane(`Model ${index + 1}`));
let baseHasTemplate = false;
let hasDefaults = false;  // the lanes have been given their first names
let asking = null;  // an AbortController, while answers are coming

/** What is in the lane that is being typed in, if any. */
export function typedName() {
  return lanes.find(lane => lane.hasFocus)?.name.slice(0, 200) ?? "";
}

export function show(state) {
  baseHasTemplate = state.chat;
  setChildren(byId("names"), state.suggestions.map(name => html("option", {value: name})));
  if (hasDefaults || typedName()) return;
  for (const [index, lane] of lanes.entries()) lane.name ||= state.suggestions[index] ?? "";
  hasDefaults = state.is_listed;
}

export function clear() {
  asking?.abort();
  hasDefaults = false;
  byId("names").replaceChildren();
  for (const lane of lanes) lane.clear();
}

async function ask() {
  const question = {
    prompt: byId("prompt").value,
    maxTokens: byId("tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    baseHasTemplate,
  };
  asking = new AbortController();
  swapButtons(byId("send"), byId("stop"));
  await Promise.all(lanes.map(lane => lane.ask(question, asking.signal)));
  asking = null;
  swapButtons(byId("stop"), byId("send"));
}

/** Stop is a button of its own, and no submit button, so that the form's checks cannot hold it back. */
function swapButtons(from, to) {
  const hadFocus = document.activeElement === from;
  from.hidden = true;
  from.disabled = true;  // or Enter in a field would still press it
  to.hidden = false;
  to.disabled = false;
  if (hadFocus) to.focus();
}

byId("lanes").append(...lanes.map(lane => lane.element));
byId("stop").addEventListener("click", () => asking.abort());
byId("ask").addEventListener("submit", event => {
  event.preventDefault();
  ask();
});
