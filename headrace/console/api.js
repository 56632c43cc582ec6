// The HTTP API. The token goes in a header and never in a cookie, so no other site can have it sent.
import { parse, stringify, useEffect, useRef, useState } from "./vendor/base.js";

const TOKEN = "headrace token";
const SPARING = 25; // A poll waits this many times as long as its last answer took.
export const session = { scopes: null, isOffline: false, message: null, changed() {} };
export const can = (scope) => session.scopes?.includes(scope);

export function update(changes) {
  if (Object.entries(changes).some(([name, value]) => session[name] !== value)) {
    Object.assign(session, changes).changed();
  }
}

const significant = (digits) => digits.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");
function exactly(digits) {
  if (/^-?\d+$/.test(digits)) return Number.isSafeInteger(+digits) ? +digits : BigInt(digits);
  return significant(digits) === significant(`${+digits}`) ? +digits : parse(digits);
}
export const fromJson = (text) => (/[\d.]{16}/.test(text) ? parse(text, null, exactly) : JSON.parse(text));
export const toJson = stringify;

export function withQuery(parts, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    [value ?? []].flat().filter((one) => one !== "").map((one) => [name, one]));
  return parts.map(encodeURIComponent).join("/") + (pairs.length ? `?${new URLSearchParams(pairs)}` : "");
}

export async function request(method, path, { json, body, query, token } = {}) {
  let response, text;
  try {
    response = await fetch(`v1/${withQuery(path, query)}`, {
      method,
      body: json === undefined ? body : toJson(json),
      headers: { Authorization: `Bearer ${token ?? localStorage.getItem(TOKEN)}` },
    });
    text = await response.text();
  } catch {
    update({ isOffline: true });
    throw Object.assign(new Error("The server does not answer."), { status: 0 });
  }
  update({ isOffline: false });
  const type = response.headers.get("Content-Type") ?? "";
  if (response.status === 401 && !token) update({ scopes: [] });
  if (!response.ok) {
    const problem = type.includes("problem") ? JSON.parse(text) : { detail: `The answer was ${response.status}.` };
    throw Object.assign(new Error(problem.detail), problem, { status: response.status });
  }
  if (type.includes("ndjson")) return text.split("\n").filter(Boolean).map(fromJson);
  return type.includes("json") ? fromJson(text || "null") : text;
}

export const get = (path, query) => request("GET", path, { query });
export const post = (path, options) => request("POST", path, options);

export async function signIn(token) {
  const { scopes } = await request("GET", ["session"], { token });
  if (token) localStorage.setItem(TOKEN, token);
  update({ scopes });
}

export async function signOut() {
  await request("DELETE", ["session"]);
  localStorage.removeItem(TOKEN);
  update({ scopes: [] });
}

export const refreshAll = () => dispatchEvent(new Event("refresh"));

// Keeps asking while the page can be seen, and so finds a server that has come back. `load` is given its last answer.
export function useData(load, keys, everyMs = 1000) {
  const [state, setState] = useState({});
  const latest = useRef(load);
  latest.current = load;
  const key = toJson(keys);
  useEffect(() => {
    let timer, data, turn = 0;
    async function ask() {
      clearTimeout(timer);
      const own = ++turn, began = performance.now();
      let error;
      if (!document.hidden || data === undefined) {
        try {
          const answer = await latest.current(data);
          if (own === turn) data = answer;
        } catch (thrown) {
          error = thrown;
        }
        if (own !== turn) return;
        setState({ key, data, error: error?.status === 0 ? undefined : error });
      }
      const waitMs = error?.status === 0 ? 1000 : Math.max(everyMs, Math.min(SPARING * (performance.now() - began), 10000));
      if (waitMs < Infinity) timer = setTimeout(ask, waitMs);
    }
    ask();
    addEventListener("refresh", ask);
    return () => {
      turn++;
      clearTimeout(timer);
      removeEventListener("refresh", ask);
    };
  }, [key, everyMs]);
  return state.key === key ? state : {};
}

// How fast each of some counts has risen over the last few seconds.
export function useRates(counts) {
  const past = useRef([]).current;
  if (counts && counts !== past.at(-1)?.counts) past.push({ counts, time: performance.now() / 1000 });
  if (past.length > 5) past.shift();
  const [first, last] = [past[0], past.at(-1)];
  return (name) =>
    past.length > 1 && name in first.counts && name in last.counts
      ? Math.max(last.counts[name] - first.counts[name], 0) / (last.time - first.time)
      : null;
}
