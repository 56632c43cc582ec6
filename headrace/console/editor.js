// An XML editor. It lives in a shadow root, where its styles need no exception to the content security policy.
import { html, useEffect, useRef, useState } from "./vendor/base.js";

const THEME = {
  "&": { height: "min(62vh, 560px)", fontSize: "13px" },
  "&.cm-focused": { outline: "none" },
  ".cm-scroller": { fontFamily: "var(--mono)" },
  ".cm-cursor": { borderLeftColor: "var(--ink)" },
  ".cm-gutters, .cm-tooltip, .cm-panels": {
    background: "var(--paper)",
    color: "var(--faint)",
    borderColor: "var(--line)",
  },
  ".cm-activeLine, .cm-activeLineGutter": {
    background: "color-mix(in srgb, var(--ink) 4%, transparent)",
  },
  ".cm-selectionBackground": {
    background: "color-mix(in srgb, var(--accent) 25%, transparent) !important",
  },
};

export function Editor({ initial, problems, onChange }) {
  const host = useRef();
  const [made, setMade] = useState();
  useEffect(() => {
    const making = import("./vendor/codemirror.js").then((cm) => {
      if (!host.current) return null;
      const { EditorView, tags } = cm;
      const root = host.current.attachShadow({ mode: "open" });
      const colours = cm.HighlightStyle.define([
        { tag: [tags.tagName, tags.angleBracket], color: "var(--accent)" },
        { tag: tags.attributeName, color: "var(--violet)" },
        { tag: tags.attributeValue, color: "var(--good)" },
        { tag: tags.comment, color: "var(--faint)" },
      ]);
      const extensions = [
        cm.basicSetup,
        cm.xml(),
        cm.lintGutter(),
        cm.syntaxHighlighting(colours),
        EditorView.theme(THEME),
        EditorView.lineWrapping,
        EditorView.contentAttributes.of({ "aria-label": "Document", tabindex: "0" }),
        EditorView.updateListener.of(
          ({ docChanged, state }) => docChanged && onChange(state.doc.toString()),
        ),
      ];
      const view = new EditorView({ doc: initial, extensions, root, parent: root });
      setMade({ cm, view });
      return view;
    });
    return () => making.then((view) => view?.destroy());
  }, []);
  useEffect(() => {
    if (!made) return;
    const { state } = made.view;
    const marks = (problems ?? []).map(({ line, message, hint }) => {
      const { from, to } = state.doc.line(Math.min(Math.max(line, 1), state.doc.lines));
      return { from, to, severity: "error", message: `${message}; ${hint}` };
    });
    made.view.dispatch(made.cm.setDiagnostics(state, marks));
  }, [made, problems]);
  return html`<div class="editor" ref=${host} />`;
}
