// Recent requests, each with why it ran where it did.

import { html, table } from "./dom.js";
import { count, percent, seconds, speed } from "./format.js";
import { chip } from "./profiles.js";

const REASONS = {
  pinned: "The client asked for this profile.",
  rule: "Your rules left no other profile.",
  required: "The request needs speculation off, as logprobs do.",
  explore: "A trial, to learn this profile’s speed here.",
  failover: "The first choice had failed.",
};
const SWITCHES = {
  toggle: "Switched within one process.",
  handoff: "Its cache was handed over.",
  reread: "Its prompt was read again.",
  swap: "Another process made way for it.",
};

function whyBest({ profile, predicted, not_loaded: notLoaded }) {
  const [rival] = Object.entries(predicted ?? {})
    .filter(([name]) => name !== profile)
    .sort(([, a], [, b]) => a - b);
  const own = predicted?.[profile];
  if (!rival || own == null) return "The best choice on what was known.";
  const load = (name) => (notLoaded?.includes(name) ? " with its load" : "");
  const times =
    `${seconds(own)}${load(profile)}, against ${seconds(rival[1])} on ${rival[0]}${load(rival[0])}`;
  return own <= rival[1]
    ? `Expected to finish soonest: ${times}.`
    : `Expected to take ${times}: not enough to make a change pay.`;
}

function moves(attempts) {
  return attempts.flatMap((attempt, index) => {
    const how = SWITCHES[attempt.switch];
    if (!index) return [how];
    const before = attempts[index - 1];
    const cause = attempt.cause === "rescue" ? "was too slow" : "failed";
    const tokens = count(before.generated_tokens);
    return [`Moved to ${attempt.profile} after ${tokens} tokens, as ${before.profile} ${cause}.`, how];
  });
}

function prefixChanges(attempts) {
  return attempts.filter(({ reread }) => reread?.where).map(({ reread: { where, tokens } }) => {
    const names = { tools: "the tools", system: "the system prompt" };
    const place = names[where.part] ?? `message ${where.index} (${where.role})`;
    return `Read ${count(tokens)} tokens again: ${place} ${where.change}.`;
  });
}

function ending({ outcome, status }) {
  if (outcome === "cancelled") return html("span", { class: "quiet" }, "The client left.");
  if (outcome !== "refused" && outcome !== "error") return null;
  const what = outcome === "refused" ? "Refused" : "Failed";
  return html("span", { class: "failed" }, status >= 400 ? `${what} with status ${status}.` : `${what}.`);
}

function why(request) {
  const reason = request.reason === "best" ? whyBest(request) : REASONS[request.reason];
  const attempts = request.attempts ?? [];
  const sentences = [reason, ...moves(attempts), ...prefixChanges(attempts), ending(request)];
  return sentences.filter(Boolean).map((sentence) => [sentence, " "]);
}

export function requestTable(requests, models) {
  if (!requests.length) {
    return html("p", { class: "quiet" }, "None since the gateway started. They appear here as they end.");
  }
  const several = Object.keys(models).length > 1;
  const row = (request) => [
    new Date(request.time * 1000).toLocaleTimeString("en-GB"),
    [
      request.profile ? chip(models[request.model], request.profile) : "–",
      several && html("div", { class: "quiet" }, request.model),
    ],
    [
      count(request.context),
      html("span", { class: "quiet" }, request.content && ` ${request.content}`),
    ],
    count(request.generated_tokens),
    speed(request.tokens_per_second),
    percent(request.acceptance),
    seconds(request.seconds),
    why(request),
  ];
  const headings = ["Time", "Profile", "Context", "Tokens", "tok/s", "Accepted", "Took", "Why"];
  return table("requests", headings, requests.map(row));
}
