// Asks the gateway how it is doing every two seconds, and for the key when it wants one.

import { update } from "./dom.js";
import { seconds } from "./format.js";
import { memoryBars, modelCard } from "./model.js";
import { requestTable } from "./requests.js";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 10000;
const REQUESTS_SHOWN = 30;
const STORED_KEY = "draftgate-key";

const find = (selector) => document.querySelector(selector);
const cards = [];
let timer;
let latest = 0;

class KeyNeeded extends Error {}

function authorised(key) {
  // A header cannot carry such a key, so it cannot be the gateway's.
  if (key && /[^\x20-\xff]/.test(key)) throw new KeyNeeded();
  return key ? { Authorization: `Bearer ${key}` } : {};
}

async function get(path, key) {
  const response = await fetch(path, {
    headers: authorised(key),
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.status === 401) throw new KeyNeeded();
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

/** No time limit: the gateway answers once the running answers have ended. */
async function unload(model) {
  const fault = find("#unload-fault");
  fault.hidden = true;
  try {
    const response = await fetch("unload", {
      method: "POST",
      headers: { ...authorised(sessionStorage.getItem(STORED_KEY)), "Content-Type": "application/json" },
      body: JSON.stringify({ model }),
    });
    if (!response.ok) throw new Error((await response.json()).error.message);
  } catch (error) {
    fault.textContent = `${model} was not unloaded: ${error.message}`;
    fault.hidden = false;
  }
  await refresh();
}

function show(status, requests) {
  const models = Object.entries(status.models);
  while (cards.length > models.length) cards.pop().element.remove();
  while (cards.length < models.length) {
    cards.push(modelCard(unload));
    find("#models").append(cards.at(-1).element);
  }
  models.forEach(([name, model], index) => cards[index].show(name, model));
  update(find("#about"), `version ${status.version} · up ${seconds(status.uptime_seconds)}`);
  update(find("#memory"), memoryBars(status));
  update(find("#requests"), requestTable(requests, status.models));
}

function setView({ signIn = false, refused = false, trouble = "" }) {
  find("#sign-in").hidden = !signIn;
  find("#refused").hidden = !refused;
  find("#forget").hidden = !sessionStorage.getItem(STORED_KEY);
  find("#trouble").hidden = !trouble;
  find("#trouble").textContent = trouble;
  find("main").hidden = signIn || !cards.length;
  find("main").classList.toggle("stale", Boolean(trouble));
}

async function refresh() {
  clearTimeout(timer);
  const round = ++latest;
  const key = sessionStorage.getItem(STORED_KEY);
  try {
    const status = await get("status", key);
    const { requests } = await get(`requests?limit=${REQUESTS_SHOWN}`, key);
    if (round !== latest) return;
    show(status, requests);
    setView({});
  } catch (error) {
    if (round !== latest) return;
    if (error instanceof KeyNeeded) {
      sessionStorage.removeItem(STORED_KEY);
      setView({ signIn: true, refused: Boolean(key) });
      find("#key").focus();
      return;
    }
    setView({ trouble: `No status from the gateway (${error.message}). Trying again.` });
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(STORED_KEY, find("#key").value.trim());
  find("#key").value = "";
  refresh();
});
find("#forget").addEventListener("click", () => {
  sessionStorage.removeItem(STORED_KEY);
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
