// One measure against context depth: a line for each profile and kind of turn.

import { html, svg } from "./dom.js";
import { band, depth, plural } from "./format.js";
import { colourOf } from "./profiles.js";

const BOX = { width: 440, height: 200, left: 40, right: 432, top: 10, bottom: 164 };
const FEWEST_BANDS = 3;

/** Grid values from zero to at least `highest`, in steps of 1, 2, 2.5 or 5 times a power of ten. */
function gridValues(highest) {
  const power = 10 ** Math.floor(Math.log10(highest / 4));
  const step = [1, 2, 2.5, 5, 10].map((factor) => factor * power).find((s) => s * 4 >= highest);
  const steps = Math.ceil(highest / step);
  return Array.from({ length: steps + 1 }, (_, index) => Number((index * step).toPrecision(3)));
}

function bandsOf(model) {
  const seen = Object.values(model.profiles).flatMap(({ speeds }) => speeds.map((r) => r.context));
  const deepest = Math.max(...seen);
  const bands = [Math.min(...seen)];
  while (bands.length < FEWEST_BANDS || bands.at(-1) < deepest) bands.push(bands.at(-1) * 2);
  return bands;
}

function linesOf(model, field) {
  return Object.entries(model.profiles)
    .flatMap(([name, { speeds }]) =>
      ["follow-up", "first"].map((turn) => ({
        name,
        turn,
        rows: speeds
          .filter((row) => row.turn === turn && row[field] != null)
          .sort((a, b) => a.context - b.context),
      })),
    )
    .filter(({ rows }) => rows.length);
}

export function chart(model, { title, field, format, tick = String, ceiling, empty }) {
  const lines = linesOf(model, field);
  const figure = (content) => html("figure", { class: field }, html("figcaption", {}, title), content);
  if (!lines.length) return figure(html("p", { class: "quiet" }, empty));

  const bands = bandsOf(model);
  const values = lines.flatMap(({ rows }) => rows.map((row) => row[field]));
  const grid = gridValues(ceiling ?? Math.max(...values, 0.01));
  const x = (context) =>
    BOX.left + ((bands.indexOf(context) + 0.5) / bands.length) * (BOX.right - BOX.left);
  const y = (value) => BOX.bottom - (value / grid.at(-1)) * (BOX.bottom - BOX.top);
  const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);

  const draw = ({ name, turn, rows }) =>
    svg(
      "g",
      { class: `line ${turn} ${colourOf(model, name)}` },
      svg("polyline", { points: rows.map((row) => `${x(row.context)},${y(row[field])}`).join(" ") }),
      rows.map((row) => {
        const where = `${name}, ${turn} turn, ${depth(row.context)} tokens`;
        const tip = `${where}: ${format(row[field])} over ${plural(row.requests, "request")}`;
        return svg("circle", { cx: x(row.context), cy: y(row[field]), r: 3 }, svg("title", {}, tip));
      }),
    );

  return figure(
    svg(
      "svg",
      { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", "aria-label": title },
      grid.map((value) => [
        svg("line", { x1: BOX.left, x2: BOX.right, y1: y(value), y2: y(value) }),
        label(BOX.left - 5, y(value) + 3.5, "end", tick(value)),
      ]),
      bands.map((context) => label(x(context), BOX.bottom + 15, "middle", band(context))),
      label((BOX.left + BOX.right) / 2, BOX.height - 4, "middle", "tokens of context, up to"),
      lines.map(draw),
    ),
  );
}
