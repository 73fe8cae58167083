// The memory budget: a bar with a piece for each part, which is pale where it holds nothing, and a legend.

import {byId, html, setChildren, setText} from "./dom.js";
import {count, percent, size} from "./format.js";

export function show({memory}) {
  const parts = [
    {name: "Weights", ...memory.weights},
    {name: "Scratch", ...memory.scratch},
    {name: "Adapter pool", ...memory.pool, details: poolDetails(memory.pool)},
    {name: "KV cache", ...memory.kv_cache, details: cacheDetails(memory.kv_cache)},
  ];
  const total = parts.reduce((sum, part) => sum + part.bytes, 0);
  setText(byId("limit"), `${size(total)} of ${size(memory.limit)} for each shard`);
  setText(byId("withheld"), memory.withheld ? `${size(memory.withheld)} is withheld, since memory ran out.` : "");
  setChildren(byId("bar"), parts.map((part, index) => piece(part, `c${index}`, memory.limit)));
  setChildren(byId("memory"), parts.map((part, index) => legend(part, `c${index}`)));
}

export function clear() {
  for (const id of ["limit", "bar", "memory", "withheld"]) byId(id).replaceChildren();
}

function poolDetails(pool) {
  const filled = pool.is_full ? "Full" : `${percent(pool.taken)} full`;
  return [
    html("div", {}, `${filled}, with ${count(pool.adapters, "adapter")} resident`),
    html("div", {class: "faint"}, `${percent(pool.in_use)} held by requests`),
  ];
}

function cacheDetails(cache) {
  return [
    html("div", {}, `${percent(cache.taken)} full, counting cached prefixes`),
    html("div", {class: "faint"}, `${percent(cache.in_use)} held by requests`),
  ];
}

function piece({bytes, taken = 1}, color, limit) {
  const filling = html("div", {});
  filling.style.width = `${100 * taken}%`;
  const whole = html("div", {class: color}, filling);
  whole.style.width = `${100 * bytes / limit}%`;
  return whole;
}

function legend({name, bytes, details = []}, color) {
  return html("div", {}, html("b", {class: color}, name), ` ${size(bytes)}`, ...details);
}
