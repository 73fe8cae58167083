// Says whether the server is serving, what the key is good for, and how old the figures are once it stops answering.

import {hasKey} from "./api.js";
import {byId, setText} from "./dom.js";

export const CONNECTING = "Connecting";

let updated = null;  // the Date of the figures on the page, if it has any

export function show(state) {
  updated = new Date();
  setStatus(state.trouble ?? "Serving", state.trouble ? "bad" : "good");
  const tenant = state.tenant ? `, as the tenant ${state.tenant}` : "";
  setText(byId("model"), `${state.base} (${state.summary})${tenant}`);
  // A server that has only an --admin-key answers any key, so a mistyped one would otherwise pass unnoticed.
  const isWrongKey = hasKey() && !state.tenant && state.admin_refusal === 403;
  setBanner("key-note", isWrongKey ? "That key is not the admin key, so the adapters are not shown." : "");
  setStaleNote("");
}

/** Dims and dates the figures. Returns their Date, or null if there are none. */
export function markStale(reason) {
  setStatus(reason, "bad");
  if (updated) {
    const when = updated.toLocaleString(undefined, {dateStyle: "medium", timeStyle: "medium"});
    setStaleNote(`These figures are not live. They were last updated on ${when}.`);
  }
  return updated;
}

export function clear(reason) {
  updated = null;
  setStatus(reason, reason === CONNECTING ? "faint" : "bad");
  setText(byId("model"), "");
  setBanner("key-note", "");
  setStaleNote("");
}

function setStatus(text, className) {
  setText(byId("status"), text);
  byId("status").className = className;
}

function setStaleNote(text) {
  setBanner("stale-note", text);
  document.body.classList.toggle("stale", text !== "");
}

function setBanner(id, text) {
  setText(byId(id), text);
  byId(id).hidden = !text;
}
