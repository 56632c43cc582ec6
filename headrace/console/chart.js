// Lines over times or numbers, or bars over names.
import { html, useEffect, useRef, useState } from "./vendor/base.js";
import { cut, text } from "./parts.js";

const TONES = ["accent", "warn", "good", "violet", "bad"];
const DASHES = [[], [6, 4], [2, 3], [10, 3, 2, 3], [1, 5]];
const isNumber = (value) => ["number", "bigint"].includes(typeof value);
const isTime = (value) => /^\d{4}-\d\d-\d\d/.test(value) && !isNaN(Date.parse(value));

function axisKind(values) {
  if (values.every(isTime)) return "time";
  return values.every(isNumber) ? "number" : "name";
}

// The first column is x, and each later column of numbers is a series. `mark` is a time to draw a line at.
export function Chart({ columns, rows, mark, label, height = 220 }) {
  const box = useRef();
  const plot = useRef();
  const [uPlot, setLibrary] = useState();
  useEffect(
    () => void import("./vendor/uplot.js").then((module) => setLibrary(() => module.default)),
    [],
  );
  const numeric = columns
    .map((_, index) => index)
    .filter((index) => index && rows.some((row) => isNumber(row[index])))
    .slice(0, 5);
  const known = rows.filter((row) => row[0] != null);
  const kind = axisKind(known.map((row) => row[0]));
  const points =
    kind === "name"
      ? rows.slice(0, 50).map((row, index) => [index, row])
      : known
          .map((row) => [kind === "time" ? Date.parse(row[0]) / 1000 : Number(row[0]), row])
          .sort((a, b) => a[0] - b[0]);
  const shown = kind === "name" ? numeric.slice(0, 1) : numeric;
  const data = [
    points.map(([x]) => x),
    ...shown.map((index) =>
      points.map(([, row]) => (isNumber(row[index]) ? Number(row[index]) : null)),
    ),
  ];
  const names = kind === "name" ? points.map(([, row]) => text(row[0])) : [];

  useEffect(() => {
    if (!uPlot || !box.current) return;
    const colour = (name) => () => {
      box.current.style.color = `var(--${name})`;
      return getComputedStyle(box.current).color;
    };
    const axis = {
      stroke: colour("faint"),
      grid: { stroke: colour("line"), width: 1 },
      ticks: { show: false },
    };
    const bars = kind === "name" && {
      scale: { range: () => [-0.5, names.length - 0.5] },
      axis: {
        incrs: [1, 2, 5, 10],
        space: 70,
        grid: { show: false },
        values: (_, ticks) => ticks.map((x) => cut(names[x] ?? "", 12)),
      },
      x: { value: (_, x) => names[x] ?? "--" },
      series: {
        paths: uPlot.paths.bars({ size: [0.6, 80] }),
        fill: colour("accent"),
        points: { show: false },
      },
    };
    plot.current = new uPlot(
      {
        width: box.current.clientWidth,
        height,
        cursor: { drag: { x: false } },
        scales: {
          x: { time: kind === "time", ...bars.scale },
          y: bars
            ? { range: (_, low, high) => [Math.min(low, 0), Math.max(high * 1.05, 0) || 1] }
            : {},
        },
        axes: [
          { ...axis, ...bars.axis },
          { ...axis, size: 64 },
        ],
        series: [
          { label: columns[0], ...bars.x },
          ...shown.map((index, n) => ({
            label: columns[index],
            stroke: colour(TONES[n]),
            dash: DASHES[n],
            width: 2,
            ...bars.series,
          })),
        ],
        hooks: {
          draw: mark ? [(made) => drawMark(made, Date.parse(mark) / 1000, colour("bad")())] : [],
        },
      },
      data,
      box.current,
    );
    const watcher = new ResizeObserver(([{ contentRect }]) =>
      plot.current.setSize({ width: contentRect.width, height }),
    );
    watcher.observe(box.current);
    return () => {
      watcher.disconnect();
      plot.current.destroy();
      plot.current = null;
    };
  }, [uPlot, kind, mark, text([columns, shown, names])]);
  useEffect(() => void plot.current?.setData(data));
  return shown.length > 0 && html`<div ref=${box} role="img" aria-label=${label} />`;
}

function drawMark({ ctx, bbox, valToPos }, time, colour) {
  const x = valToPos(time, "x", true);
  const isLate = x > bbox.left + bbox.width / 2;
  ctx.save();
  Object.assign(ctx, {
    fillStyle: colour,
    textAlign: isLate ? "right" : "left",
    textBaseline: "bottom",
  });
  ctx.fillRect(x - devicePixelRatio, bbox.top, 2 * devicePixelRatio, bbox.height);
  ctx.fillText("fired", x + (isLate ? -6 : 6) * devicePixelRatio, bbox.top + bbox.height - 4);
  ctx.restore();
}
