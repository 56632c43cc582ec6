// The HTTP API. The token goes in a header and never in a cookie, so no other site can have it sent.
import { parse, stringify, useEffect, useRef, useState } from "./vendor/base.js";

const TOKEN = "headrace token";
// A slow server is polled less often: the pause is this many times as long as the last response took.
const PAUSE_PER_LATENCY = 25;
const PAUSE_MAX_MS = 10000;
const RETRY_MS = 1000;

// The state that all pages share. `changed` is set by the app, to redraw itself.
export const session = { scopes: null, isOffline: false, message: null, changed() {} };
export const can = (scope) => session.scopes?.includes(scope);

export function update(changes) {
  if (Object.entries(changes).some(([name, value]) => session[name] !== value)) {
    Object.assign(session, changes).changed();
  }
}

// JSON.parse would round a large integer or a long decimal, so those get a slower, exact parser.
const significant = (digits) => digits.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");
function exactly(digits) {
  if (/^-?\d+$/.test(digits)) return Number.isSafeInteger(+digits) ? +digits : BigInt(digits);
  return significant(digits) === significant(`${+digits}`) ? +digits : parse(digits);
}
export const fromJson = (text) =>
  /[\d.]{16}/.test(text) ? parse(text, null, exactly) : JSON.parse(text);
export const toJson = stringify;

// Returns a path with its query string. An array repeats its name, and an empty value is left out.
export function withQuery(parts, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    [value ?? []]
      .flat()
      .filter((one) => one !== "")
      .map((one) => [name, one]),
  );
  return (
    parts.map(encodeURIComponent).join("/") + (pairs.length ? `?${new URLSearchParams(pairs)}` : "")
  );
}

// Returns the decoded response. A refusal throws an error with the problem's fields, such as `code`.
// If the server cannot be reached, the error has the code "offline" and the status 0.
export async function request(method, path, { json, body, query, token } = {}) {
  let response;
  let text;
  try {
    response = await fetch(`v1/${withQuery(path, query)}`, {
      method,
      body: json === undefined ? body : toJson(json),
      headers: { Authorization: `Bearer ${token ?? localStorage.getItem(TOKEN)}` },
    });
    text = await response.text();
  } catch {
    update({ isOffline: true });
    throw Object.assign(new Error("The server does not answer."), { status: 0, code: "offline" });
  }
  update({ isOffline: false });
  const type = response.headers.get("Content-Type") ?? "";
  if (response.status === 401 && !token) update({ scopes: [] });
  if (!response.ok) {
    const problem = type.includes("problem")
      ? JSON.parse(text)
      : { detail: `The answer was ${response.status}.` };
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

// Polls `load` while the page is visible, and returns its latest { data, error }. It goes on while the
// server is down, and so finds a server that has come back. `load` is given its previous result.
export function useData(load, keys, everyMs = 1000) {
  const [state, setState] = useState({});
  const latest = useRef(load);
  latest.current = load;
  const key = toJson(keys);
  useEffect(() => {
    let timer;
    let data;
    let latestRequest = 0;
    async function poll() {
      clearTimeout(timer);
      const thisRequest = ++latestRequest;
      const began = performance.now();
      let error;
      if (!document.hidden || data === undefined) {
        try {
          const answer = await latest.current(data);
          if (thisRequest === latestRequest) data = answer;
        } catch (thrown) {
          error = thrown;
        }
        if (thisRequest !== latestRequest) return;
        setState({ key, data, error: error?.code === "offline" ? undefined : error });
      }
      const pauseMs = Math.min(PAUSE_PER_LATENCY * (performance.now() - began), PAUSE_MAX_MS);
      const waitMs = error?.code === "offline" ? RETRY_MS : Math.max(everyMs, pauseMs);
      if (waitMs < Infinity) timer = setTimeout(poll, waitMs);
    }
    poll();
    addEventListener("refresh", poll);
    return () => {
      latestRequest++;
      clearTimeout(timer);
      removeEventListener("refresh", poll);
    };
  }, [key, everyMs]);
  return state.key === key ? state : {};
}

// Returns a function that gives, by name, how fast a count has risen over the last few polls, per second.
export function useRates(counts) {
  const past = useRef([]).current;
  if (counts && counts !== past.at(-1)?.counts)
    past.push({ counts, time: performance.now() / 1000 });
  if (past.length > 5) past.shift();
  const first = past[0];
  const last = past.at(-1);
  return (name) =>
    past.length > 1 && name in first.counts && name in last.counts
      ? Math.max(last.counts[name] - first.counts[name], 0) / (last.time - first.time)
      : null;
}
