// Numbers as people read them. A missing one is a dash.

const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const count = orDash((value) => value.toLocaleString("en"));
export const speed = orDash((value) => (value < 100 ? value.toFixed(1) : count(Math.round(value))));
export const percent = orDash((value) => `${Math.round(value * 100)}%`);
export const times = (ratio) => `${ratio.toFixed(ratio < 2 ? 2 : 1)}×`;
export const band = (tokens) => (tokens < 1024 ? `${tokens}` : `${tokens / 1024}k`);
export const depth = (edge) => (edge > 512 ? `${band(edge / 2)}–${band(edge)}` : "up to 512");

export const bytes = orDash((value) =>
  value < 2 ** 30 ? `${Math.round(value / 2 ** 20)} MiB` : `${(value / 2 ** 30).toFixed(1)} GiB`,
);

export const seconds = orDash((value) => {
  if (value < 100) return `${value.toFixed(value < 1 ? 2 : 1)} s`;
  if (value < 2 * 3600) return `${Math.round(value / 60)} min`;
  if (value < 2 * 86400) return `${Math.round(value / 3600)} h`;
  return `${Math.round(value / 86400)} days`;
});

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
