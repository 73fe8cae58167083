// Writes numbers for people.

const WHOLE = new Intl.NumberFormat("en", {maximumFractionDigits: 0});
const TENTHS = new Intl.NumberFormat("en", {maximumFractionDigits: 1});

export function number(value) {
  return (value < 10 ? TENTHS : WHOLE).format(value);
}

export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  return seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`;
}

export function size(bytes) {
  const power = Math.min(3, Math.max(1, Math.floor(Math.log2(bytes) / 10)));
  return `${(bytes / 1024 ** power).toFixed(1)} ${"KMG"[power - 1]}iB`;
}

/** Only a share of nothing is "0%". */
export function percent(share) {
  return share > 0 && share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`;
}
