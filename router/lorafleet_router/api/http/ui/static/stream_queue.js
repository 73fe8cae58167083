// Shares the browser's connections to this server between the streams of all tabs.
//
// Over HTTP/1.1 a browser opens at most six connections to a server, for all its tabs together. If streams took them
// all, no tab could poll or even load, and a healthy server would seem dead. So each stream takes a ticket, each tab
// tells the others of its tickets, and only the oldest few may connect. The Web Locks API would do this, but it is
// missing from a page that comes over plain HTTP from another machine.

const MAX_STREAMS = 5;
// A tab that is killed cannot say so, and loses its tickets by missing roll calls. It is asked, and not trusted to
// report by itself, since a hidden tab may run its timers only once a minute.
const ROLL_CALL_MS = 1000;
const MAX_MISSED_CALLS = 10;

const channel = new BroadcastChannel("lorafleet streams");
const thisTab = Math.random();
const ownTickets = new Map();  // from each ticket, which is its time of issue, to the function that lets it start
const otherTabs = new Map();  // from a tab to its tickets, and the roll calls that it has missed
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
  for (const [tab, {tickets}] of otherTabs) {
    older.push(...tickets.filter(other => other < ticket || (other === ticket && tab < thisTab)));
  }
  return older.length < MAX_STREAMS;
}

function startOldest() {
  for (const [ticket, start] of ownTickets) {
    if (mayStart(ticket)) start();  // which does nothing the second time
  }
}

function announce({isRollCall = false} = {}) {
  channel.postMessage({tab: thisTab, tickets: [...ownTickets.keys()], isRollCall});
  startOldest();
}

function callRoll() {
  if (!otherTabs.size) return;
  for (const [tab, other] of otherTabs) {
    other.missedCalls += 1;
    if (other.missedCalls > MAX_MISSED_CALLS) otherTabs.delete(tab);
  }
  announce({isRollCall: true});
}

channel.addEventListener("message", ({data: {tab, tickets, isRollCall}}) => {
  if (tickets.length) otherTabs.set(tab, {tickets, missedCalls: 0});
  else otherTabs.delete(tab);
  lastTicket = Math.max(lastTicket, ...tickets);  // a later ticket must never be older than one that has started
  if (isRollCall) announce();
  else startOldest();
});
addEventListener("pagehide", () => channel.postMessage({tab: thisTab, tickets: [], isRollCall: false}));
setInterval(callRoll, ROLL_CALL_MS);
announce({isRollCall: true});
