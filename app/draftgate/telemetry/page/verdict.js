// What the gateway has gained over the user's own command, and what lies behind that.

import { html } from "./dom.js";
import { plural, seconds, times } from "./format.js";
import { chip } from "./profiles.js";

const LEVEL = 0.01;
const REREADS = {
  swap: "after a swap",
  evicted: "after an eviction",
  prefix_changed: "as the client changed the prefix",
};

function headline({ ratio, low, high, verdict }) {
  const isLevel = ratio == null || (low <= 1 && 1 <= high) || Math.abs(ratio - 1) < LEVEL;
  return html("p", { class: `verdict ${isLevel ? "" : ratio > 1 ? "gained" : "lost"}` }, verdict);
}

function search(model) {
  const { measured, measuring, upcoming, dropped, next_attempt: next } = model.search;
  const line = (label, items) =>
    items.length > 0 && html("li", {}, html("span", { class: "quiet" }, label), items);
  const item = (name, text = "") => html("span", {}, chip(model, name), text);
  const ratios = measured.filter(({ ratio }) => ratio != null);
  return html(
    "ul",
    { class: "search" },
    line("Replayed, against your command:", ratios.map((m) => item(m.profile, times(m.ratio)))),
    line("Measuring now:", measuring ? [item(measuring)] : []),
    line("To try when idle:", upcoming.map((name) => item(name))),
    next && !measuring && line("Next idle work:", [`in ${seconds(next.seconds)}, as ${next.why}.`]),
    dropped.map(({ profile, reason }) => line("Dropped:", [item(profile, `as ${reason}.`)])),
  );
}

/** A new conversation has to be read in any case, so it is no loss. */
function rereads(totals) {
  const parts = Object.entries(REREADS)
    .filter(([cause]) => totals[cause]?.count)
    .map(([cause, why]) => {
      const { count, seconds: lost } = totals[cause];
      return `${seconds(lost)} in ${plural(count, "read")} ${why}`;
    });
  return parts.length > 0 &&
    html("p", { class: "rereads" }, `Time lost to re-reads: ${parts.join(", ")}.`);
}

export function verdict(model) {
  return [
    headline(model.gain),
    model.search && search(model),
    rereads(model.rereads),
    model.best_command && [
      html("p", { class: "quiet" }, "The best plain command so far:"),
      html("pre", { class: "command" }, model.best_command),
    ],
  ];
}
