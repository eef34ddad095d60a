// A profile keeps one colour all over the page. Grey means that speculation is off.

import { html } from "./dom.js";

const COLOURS = 6;

export function colourOf(model, name) {
  const drafting = Object.entries(model?.profiles ?? {}).filter(([, profile]) => !profile.baseline);
  const index = drafting.findIndex(([other]) => other === name);
  return index < 0 ? "colour-off" : `colour-${index % COLOURS}`;
}

export function chip(model, name) {
  return html("span", { class: `chip ${colourOf(model, name)}` }, name);
}
