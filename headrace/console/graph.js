// An activity network. A large one is shown as ranks of small cells, as its arrows would hide it.
import { html, useEffect, useMemo, useRef, useState } from "./vendor/base.js";
import { cut, look } from "./parts.js";

const DRAWN_MAX = 60;
const LINE = 16;
const LETTER = 7.3;

// `about(node)` gives its {state, notes, href, isCause, isChosen}, if it has any.
export function Graph({ graph, about = () => ({}) }) {
  return html`<div class="scroll graph" role="group" aria-label="Activity network" tabindex="0">
    <${graph.nodes.length > DRAWN_MAX ? Ranks : Drawing} graph=${graph} about=${about} /></div>`;
}

function Drawing({ graph, about }) {
  const [dagre, setDagre] = useState();
  useEffect(() => void import("./vendor/dagre.js").then(setDagre), []);
  const svg = useRef();
  const lines = (node) => (node.is_step ? 2 + (about(node).notes?.length ?? 0) : 1);
  const placed = useMemo(() => dagre && layOut(dagre, graph, lines), [dagre, graph]);
  useEffect(() => {
    const box = svg.current?.parentNode;
    box?.scrollTo((box.scrollWidth - box.clientWidth) / 2, 0);
  }, [placed]);
  if (!placed) return null;
  const { width, height } = placed.graph();
  return html`<svg ref=${svg} width=${width} height=${height}>
    <marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" markerHeight="7" orient="auto"><path d="M0 0L8 4L0 8z" /></marker>
    ${placed.edges().map((ends) => {
      const edge = placed.edge(ends);
      return html`<path class="edge ${edge.aside ? "aside" : ""}" d=${curve(edge.points)} marker-end="url(#arrow)" />
        ${edge.label && html`<text class="why" x=${edge.x} y=${edge.y + 4}>${edge.label}</text>`}`;
    })}
    ${graph.nodes.map((node) => html`<${Box} node=${node} at=${placed.node(node.key)} ...${about(node)} />`)}
  </svg>`;
}

function layOut({ graphlib, layout }, { nodes, edges }, lines) {
  const placed = new graphlib.Graph({ multigraph: true }).setGraph({
    ranksep: 26,
    nodesep: 24,
    marginx: 4,
    marginy: 4,
  });
  for (const node of nodes) {
    const stepWidth = lines(node) > 2 ? 230 : 160;
    const width = Math.max(cut(node.name, 34).length * LETTER + 28, node.is_step ? stepWidth : 0);
    placed.setNode(node.key, { width, height: lines(node) * LINE + 12 });
  }
  edges.forEach(({ start, end, label, aside }, number) => {
    const words = cut(label, 28);
    placed.setEdge(
      start,
      end,
      { label: words, aside, width: words.length * 6, height: words ? 12 : 0, labelpos: "c" },
      `${number}`,
    );
  });
  layout(placed);
  return placed;
}

const curve = ([first, ...rest]) =>
  `M${first.x} ${first.y}` +
  rest
    .map(({ x, y }, index) => {
      const next = rest[index + 1];
      return next ? `Q${x} ${y} ${(x + next.x) / 2} ${(y + next.y) / 2}` : `L${x} ${y}`;
    })
    .join("");

function Box({ node, at, state, notes = [], href, isCause, isChosen }) {
  const [tone, sign] = look(state);
  const top = at.y - at.height / 2;
  const status = state ? `${sign} ${state} · ${node.kind}${isCause ? " · CAUSE" : ""}` : node.kind;
  const classes = [
    state && `tone-${tone}`,
    !node.is_step && "plain",
    isCause && "marked",
    isChosen && "chosen",
  ];
  const box = html`<g class=${classes.filter(Boolean).join(" ")}>
    <title>${node.name}</title>
    <rect x=${at.x - at.width / 2} y=${top} width=${at.width} height=${at.height} rx=${node.is_step ? 6 : 14} />
    <text class=${node.is_step ? "name" : ""} x=${at.x} y=${top + 18}>${cut(node.name, 34)}</text>
    ${node.is_step && [status, ...notes].map((line, index) =>
      html`<text class=${index ? "" : "status"} x=${at.x} y=${top + 18 + LINE * (index + 1)}>${line}</text>`)}
  </g>`;
  return href ? html`<a href=${href}>${box}</a>` : box;
}

function Ranks({ graph, about }) {
  const ranks = useMemo(() => {
    const depth = new Map();
    const ranks = [];
    const before = Map.groupBy(graph.edges, (edge) => edge.end);
    const rank = (key) => {
      if (!depth.has(key)) {
        depth.set(key, 0); // An edge that closes a loop adds no depth.
        depth.set(key, Math.max(0, ...(before.get(key) ?? []).map((edge) => rank(edge.start) + 1)));
      }
      return depth.get(key);
    };
    for (const node of graph.nodes.filter((node) => node.is_step)) {
      (ranks[rank(node.key)] ??= []).push(node);
    }
    return ranks.filter(Boolean);
  }, [graph]);
  // The keyboard reaches each activity by the timeline's menu, and not through hundreds of cells.
  const cell = (node) => {
    const { state, notes = [], href, isCause, isChosen } = about(node);
    const [tone, sign] = look(state);
    const words = [node.name, state, isCause && "cause", ...notes].filter(Boolean).join(", ");
    const unlessCause = isChosen ? "chosen" : "";
    return html`<a class="tone-${tone} ${isCause ? "marked" : unlessCause}" href=${href} title=${words}
      aria-label=${href && words} tabindex=${isCause ? 0 : -1}>${sign}</a>`;
  };
  const groups = ranks.length > DRAWN_MAX ? [ranks.flat()] : ranks;
  return html`<div class="stack">${groups.map((nodes, index) => html`<div>
    <p class="faint">${groups === ranks ? `Step ${index + 1}` : "In order"}: ${nodes.length > 1 ? `${nodes.length} activities` : nodes[0].name}</p>
    <div class="cells">${nodes.map(cell)}</div></div>`)}</div>`;
}
