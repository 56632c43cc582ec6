// The console's entry point: signing in, and routing from the URL's fragment to a page.
import { html, render, useEffect, useErrorBoundary, useState } from "./vendor/base.js";
import { can, post, session, signIn, signOut, update } from "./api.js";
import { Action, Card, Field, Form, Problem, Tabs, Title } from "./parts.js";
import { Alert, Alerts, Channels, Silences } from "./pages/alerts.js";
import { Document, Documents } from "./pages/documents.js";
import { Overview } from "./pages/overview.js";
import { Cube, Query } from "./pages/queries.js";
import { Run } from "./pages/run.js";
import { Runs } from "./pages/runs.js";
import { Services } from "./pages/services.js";
import { DeadLetters, Stream, Streams } from "./pages/streams.js";

// By section, then by path: the title, the list, and the page of one item.
const SECTIONS = [
  { "": ["Overview", Overview] },
  { runs: ["Runs", Runs, Run] },
  { documents: ["Documents", Documents, Document], editor: [null, Document] },
  { services: ["Services", Services] },
  {
    streams: ["Streams", Streams, Stream],
    query: ["SQL", Query],
    cubes: ["Cubes", Cube],
    "dead-letters": ["Dead letters", DeadLetters],
  },
  {
    alerts: ["Alerts", Alerts, Alert],
    silences: ["Silences", Silences],
    channels: ["Channels", Channels],
  },
];
const tabsOf = (section) =>
  Object.entries(section)
    .map(([name, [title]]) => [name, title])
    .filter(([, title]) => title);

function Page({ section, path, id, query }) {
  const [error] = useErrorBoundary();
  const [title, List, Item] = section?.[path] ?? [];
  useEffect(() => {
    document.title = `${id ?? title ?? "Editor"} · Headrace`;
    document.querySelector("h1")?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, []);
  if (error || !List)
    return html`<${Title} is=${error ? "This page cannot be shown" : "There is no such page"} /><${Problem} error=${error} />`;
  if (id && Item) return html`<${Item} id=${id} query=${query} />`;
  const tabs = tabsOf(section);
  return html`${title && html`<${Title} is=${tabs[0][1]} />`}
    ${tabs.length > 1 && html`<${Tabs} label=${tabs[0][1]} tabs=${tabs} current=${path} />`}<${List} query=${query} />`;
}

const SignIn = () => html`<main class="narrow"><${Title} is="Sign in to Headrace" /><${Card}>
  <p>Open the link that <code>headrace serve</code> has printed, or get a new one with <code>headrace console</code>.</p>
  <${Form} scope="" submit="Sign in" main does=${({ token }) => signIn(token.trim())}>
    <${Field} label="Or paste a token" name="token" type="password" required grow />
  <//>
<//></main>`;

function decoded(part) {
  try {
    return part && decodeURIComponent(part);
  } catch {
    return part;
  }
}

function App() {
  const [, redraw] = useState();
  session.changed = () => redraw({});
  const [where, search] = location.hash.slice(2).split(/\?(.*)/s);
  const [path, id] = where.split("/").map(decoded);
  const section = SECTIONS.find((pages) => Object.hasOwn(pages, path));
  const { message } = session;
  useEffect(() => {
    const timer = message && !message.isError && setTimeout(update, 6000, { message: null });
    return () => clearTimeout(timer);
  }, [message]);
  return html`
    ${can("read") && html`<header class="top">
      <span class="brand"><img src="console/icon.svg" width="22" height="22" alt="" />Headrace</span>
      <${Tabs} label="Sections" tabs=${SECTIONS.map((pages) => tabsOf(pages)[0])} current=${section && tabsOf(section)[0][0]} />
      <span class="who">${!can("operate") && html`<span class="faint">Read only</span>`}<${Action} scope="read" does=${signOut}>Sign out<//></span>
    </header>`}
    <div role="status">${session.isOffline && html`<p class="banner">The server does not answer. This may be out of date; trying again…</p>`}</div>
    ${can("read")
      ? html`<main><${Page} key=${where} section=${section} path=${path} id=${id || undefined} query=${Object.fromEntries(new URLSearchParams(search))} /></main>`
      : session.scopes && html`<${SignIn} />`}
    <div class="toast" role="status">${message && html`<div class="card ${message.isError ? "bad" : ""}">
      <p>${message.words}</p><button onClick=${() => update({ message: null })}>Close</button></div>`}</div>`;
}

// Signs in with the link's code if the URL has one, and else with the stored token.
async function startSession() {
  const code = location.hash.match(/^#sign-in=([\w-]+)$/)?.[1];
  if (code) history.replaceState(null, "", "#/");
  try {
    const newSession = code && (await post(["sessions"], { token: code }).catch(() => null));
    if (code && !newSession)
      update({ message: { words: "That link has been used, or has expired.", isError: true } });
    await signIn(newSession?.token);
  } catch (error) {
    if (error.status) update({ scopes: [] });
    else setTimeout(startSession, 1000);
  }
}

addEventListener("hashchange", () => {
  update({ message: null });
  if (location.hash.startsWith("#sign-in=")) startSession();
  else session.changed();
});
startSession();
render(html`<${App} />`, document.body);
