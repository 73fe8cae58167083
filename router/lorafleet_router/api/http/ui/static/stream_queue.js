// Shares the browser's connections to this server between the streams of all tabs.
//
// Over HTTP/1.1 a browser opens at most six connections to a server, for all its tabs together. If streams took them
// all, no tab could poll or even load, and a healthy server would seem dead. So each stream takes a ticket, each tab
// tells the others of its tickets, and only the oldest few may connect. The Web Locks API would do this, but it is
// missing from a page that comes over plain HTTP from another machine.

const MAX_STREAMS = 5;
// A tab that crashes cannot say so, and its tickets expire. A hidden tab may run its timers only once a minute.
const REMIND_MS = 5000;
const EXPIRY_MS = 90000;

const channel = new BroadcastChannel("lorafleet streams");
const thisTab = Math.random();
const ownTickets = new Map();  // from each ticket, which is its time of issue, to the function that lets it start
const otherTabs = new Map();  // from a tab to its last message, with the time at which that came
let lastTicket = 0;

/** Runs `work` when a connection is free for it. Calls `onQueued` first, if none is free now. */
export async function withConnection(work, {onQueued, signal}) {
  const ticket = lastTicket = Math.max(Date.now(), lastTicket + 1);
  try {
    await new Promise((start, reject) => {
      signal.addEventListener("abort", () => reject(signal.reason));
      ownTickets.set(ticket, start);
      if (!mayStart(ticket)) onQueued();
      announce();
    });
    return await work();
  } finally {
    ownTickets.delete(ticket);
    announce();
  }
}

function mayStart(ticket) {
  const older = [...ownTickets.keys()].filter(own => own < ticket);
  for (const {tab, tickets, heardAt} of otherTabs.values()) {
    if (Date.now() - heardAt > EXPIRY_MS) continue;
    older.push(...tickets.filter(other => other < ticket || (other === ticket && tab < thisTab)));
  }
  return older.length < MAX_STREAMS;
}

function startOldest() {
  for (const [ticket, start] of ownTickets) {
    if (mayStart(ticket)) start();  // which does nothing the second time
  }
}

function announce() {
  channel.postMessage({tab: thisTab, tickets: [...ownTickets.keys()]});
  startOldest();
}

channel.addEventListener("message", ({data}) => {
  const isNewTab = !otherTabs.has(data.tab);
  otherTabs.set(data.tab, {...data, heardAt: Date.now()});
  lastTicket = Math.max(lastTicket, ...data.tickets);  // a later ticket must never be older than one that has started
  if (isNewTab) announce();
  else startOldest();
});
addEventListener("pagehide", () => channel.postMessage({tab: thisTab, tickets: []}));
setInterval(announce, REMIND_MS);
announce();
