// A model's card: the verdict, where speculation pays, the charts, and its backends.

import { chart } from "./chart.js";
import { html, meter, table, update } from "./dom.js";
import { bytes, count, depth, percent, plural, speed, times } from "./format.js";
import { chip } from "./profiles.js";
import { verdict } from "./verdict.js";

// Speeds closer than this are within the noise of a few requests.
const LEVEL = 0.05;
const HANDOFF = {
  works: "caches move between profiles",
  unavailable: "a change of profile re-reads the prompt",
};

/** A drafting profile's speed over off's, wherever both have been measured. */
function comparisons(profile, baseline) {
  return profile.speeds
    .flatMap((row) => {
      const off = baseline.speeds.find((r) => r.context === row.context && r.turn === row.turn);
      return off ? [{ ...row, ratio: row.tokens_per_second / off.tokens_per_second }] : [];
    })
    .sort((a, b) => a.ratio - b.ratio);
}

function finding(compared) {
  const [worst, best] = [compared[0], compared.at(-1)];
  const where = ({ ratio, turn, context }) =>
    `${times(ratio)} off’s speed on ${turn} turns of ${depth(context)} tokens`;
  const [wins, loses] = [best.ratio > 1 + LEVEL, worst.ratio < 1 - LEVEL];
  if (wins && loses) return `pays in places: ${where(best)}, but ${where(worst)}.`;
  if (wins) return `pays: at best ${where(best)}.`;
  if (loses) return `does not pay: at worst ${where(worst)}.`;
  return "is level with off.";
}

function findings(model) {
  const profiles = Object.entries(model.profiles);
  const baseline = profiles.find(([, profile]) => profile.baseline)?.[1];
  const line = ([name, profile]) => {
    const compared = comparisons(profile, baseline);
    return compared.length > 0 && html("li", {}, chip(model, name), " ", finding(compared));
  };
  const drafting = baseline ? profiles.filter(([, profile]) => !profile.baseline) : [];
  return [
    html("ul", { class: "findings" }, drafting.map(line)),
    profiles.map(([name, p]) => p.warning && html("p", { class: "note" }, `${name}: ${p.warning}`)),
    model.advice.map((advice) => html("p", { class: "note" }, advice)),
  ];
}

function firstRequest(name) {
  const body = JSON.stringify({ model: name, messages: [{ role: "user", content: "Hello" }] });
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const url = new URL("../v1", location.href).href;
  return html(
    "div",
    { class: "empty" },
    html("p", {}, "No speeds yet. They are learned from requests, so point a client at ",
      html("code", {}, url), " or send one (with your key, if one is set):"),
    html("pre", {}, `curl ${url}/chat/completions -H "Authorization: Bearer $KEY" \\\n` +
      `  --json ${quoted(body)}`),
  );
}

function charts(model) {
  return [
    html(
      "div",
      { class: "charts" },
      chart(model, {
        title: "Speed, tok/s",
        field: "tokens_per_second",
        format: (value) => `${speed(value)} tok/s`,
      }),
      chart(model, {
        title: "Drafted tokens accepted",
        field: "acceptance",
        format: percent,
        tick: percent,
        ceiling: 1,
        empty: "Nothing has been drafted yet.",
      }),
    ),
    html(
      "p",
      { class: "legend" },
      Object.keys(model.profiles).map((name) => chip(model, name)),
      html("span", { class: "quiet" }, "solid: first turn · dashed: follow-up"),
    ),
  ];
}

function speedTable(model) {
  const rows = Object.entries(model.profiles)
    .flatMap(([name, { speeds }]) => speeds.map((row) => ({ name, ...row })))
    .sort((a, b) => a.context - b.context || a.turn.localeCompare(b.turn));
  return table(
    "speeds",
    ["Profile", "Context", "Turn", "Requests", "tok/s", "Accepted", "Prefill tok/s"],
    rows.map((row) => [
      chip(model, row.name), depth(row.context), row.turn, count(row.requests),
      speed(row.tokens_per_second), percent(row.acceptance), speed(row.prefill_tokens_per_second),
    ]),
  );
}

function backendCard(model, backend) {
  const facts = [
    backend.attached && "attached",
    backend.state === "ready" && `${backend.running} of ${plural(backend.slots, "slot")} busy`,
    ...Object.entries(backend.memory).map(([device, size]) => `${bytes(size)} ${device}`),
    backend.restarts && plural(backend.restarts, "restart"),
    backend.pid && `pid ${backend.pid}`,
  ];
  // A profile's error holds now. The backend's is its last, and stays after a restart.
  const faults = new Set(backend.profiles.map((name) => model.profiles[name]?.error).filter(Boolean));
  const past = backend.error && !faults.has(backend.error);
  return html(
    "li",
    { class: "backend" },
    html("div", {}, backend.profiles.map((name) => chip(model, name)),
      html("span", { class: `state ${backend.state}` }, backend.state)),
    html("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
    [...faults].map((fault) => html("pre", { class: "note bad" }, fault)),
    past && html("pre", { class: "note" }, `Last error: ${backend.error}`),
  );
}

/** The card's parts stay in place, so that an open table stays open while it updates. */
export function modelCard(unload) {
  const [heading, gain, summary, plots, speeds] = Array.from({ length: 5 }, () => html("div"));
  const backends = html("ul", { class: "backends" });
  const details = html("details", {}, html("summary", {}, "Learned speeds as a table"), speeds);
  const button = html("button", { type: "button", title: "Free its memory until the next request" });
  const element = html("section", { class: "card model" },
    html("header", {}, heading, button), gain, summary, plots, backends, details);

  button.addEventListener("click", async () => {
    [button.disabled, button.textContent] = [true, "Unloading…"];
    await unload(button.value);
    [button.disabled, button.textContent] = [false, "Unload"];
  });
  button.textContent = "Unload";

  function show(name, model) {
    const measured = Object.values(model.profiles).some((profile) => profile.speeds.length);
    const facts = [
      model.aliases.length && `also ${model.aliases.join(", ")}`,
      model.build,
      HANDOFF[model.handoff],
      model.waiting && `${model.waiting} waiting`,
    ];
    update(heading, html("h2", {}, name), " ",
      html("span", { class: "quiet" }, facts.filter(Boolean).join(" · ")));
    button.value = name;
    button.hidden = !Object.values(model.backends).some((backend) => backend.pid && !backend.attached);
    update(gain, verdict(model));
    update(summary, findings(model));
    update(plots, measured ? charts(model) : firstRequest(name));
    update(backends, Object.values(model.backends).map((backend) => backendCard(model, backend)));
    update(speeds, speedTable(model));
    details.hidden = !measured;
  }
  return { element, show };
}

export function memoryBars(status) {
  const backends = Object.values(status.models).flatMap((model) => Object.values(model.backends));
  return Object.entries(status.memory.budget).map(([device, budget]) => {
    const used = backends.reduce((sum, { memory }) => sum + (memory[device] ?? 0), 0);
    const text = `${device} memory: ${bytes(used)} of a budget of ${bytes(budget)}`;
    return html("p", { class: "quiet" }, meter(used, budget, text), text);
  });
}
