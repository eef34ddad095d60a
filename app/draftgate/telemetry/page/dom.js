// Elements are built from nodes and never from markup, so that names and errors stay text.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** A table whose cells know their heading, which a phone shows beside each. */
export function table(kind, headings, rows) {
  const cell = (content, column) => html("td", { "data-heading": headings[column] }, content);
  return html(
    "table",
    { class: kind },
    html("thead", {}, html("tr", {}, headings.map((heading) => html("th", {}, heading)))),
    html("tbody", {}, rows.map((row) => html("tr", {}, row.map(cell)))),
  );
}

export function meter(value, max, label) {
  return html("progress", { value, max, "aria-label": label });
}

/** Replace an element's content, unless that would change nothing or drop a selection. */
export function update(element, ...children) {
  const next = fill(element.cloneNode(false), {}, children);
  const selection = document.getSelection();
  const selecting = !selection.isCollapsed && element.contains(selection.anchorNode);
  if (!selecting && !next.isEqualNode(element)) element.replaceChildren(...next.childNodes);
}
