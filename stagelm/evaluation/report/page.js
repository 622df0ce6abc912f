// What both reports share. The address holds the whole view, so that a link or Back brings it up again.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 50;
const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const series = (i) => colour("series").split(" ").at(i % 6);
const whole = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

// A child that is a string becomes a text node, and so is never read as HTML.
function html(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function table(header, rows) {
  const body = html("tbody", {});
  for (const row of rows)
    body.append(html("tr", {}, ...row.map((cell, i) => html("td", { "data-name": header[i] }, ...[cell].flat()))));
  return html("table", {}, html("thead", {}, html("tr", {}, ...header.map((name) => html("th", {}, name)))), body);
}

const titled = (title, ...children) => html("div", {}, html("h3", {}, title), ...children);
const options = (id, pairs) => byId(id).replaceChildren(...pairs.map(([value, text]) => html("option", { value }, text)));

// A section with nothing to show is left out.
function fill(id, parts) {
  for (const old of byId(id).querySelectorAll(".chart")) Plotly.purge(old);
  byId(id).replaceChildren(...parts);
  byId(id).closest("section").hidden = !parts.length;
  for (const node of byId(id).querySelectorAll(".chart")) node.draw();
}

function download(name, type, text) {
  html("a", { href: URL.createObjectURL(new Blob([text], { type })), download: name }).click();
}

// Charts

// Plotly reads a few tags in its labels, links among them.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const tick = (text) => `${plain(text.replace(/^([^]{11})[^]{3,}([^]{14})$/u, "$1…$2"))} `;
const named = (names) => ({ tickvals: names.map((_, i) => i), ticktext: names.map(tick), range: [names.length - 0.5, -0.5], showgrid: false });

// A click on a point leads to the rows that `leadsTo` gives for it.
function chart(title, traces, { x = {}, y = {}, ...layout }, leadsTo) {
  const node = html("div", { class: "chart", role: "img", "aria-label": title });
  const axis = { automargin: true, fixedrange: true, gridcolor: colour("line"), zeroline: false };
  const style = {
    height: 250, margin: { t: 20, r: 20, b: 10, l: 10 }, showlegend: false, hovermode: "closest", hoverdistance: 40,
    paper_bgcolor: colour("paper"), plot_bgcolor: colour("paper"), font: { color: colour("ink"), family: "system-ui, sans-serif" },
    xaxis: { ...axis, ...x }, yaxis: { ...axis, ...y },
  };
  node.draw = () => {
    Plotly.newPlot(node, traces, { ...style, ...layout }, { displayModeBar: false, responsive: true });
    node.on("plotly_click", ({ points }) => showRows(leadsTo(points[0])));
  };
  return titled(title, node);
}

// The view

let view, defaults, draw;
const KEPT = ["file", "model", "wanted"]; // when a link leads to other rows

function address(changes, base = view) {
  const wanted = Object.entries({ ...base, page: undefined, ...changes });
  return `#${new URLSearchParams(wanted.filter(([name, value]) => value !== undefined && String(value) !== defaults[name]))}`;
}

function render() {
  view = { ...defaults, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  draw();
}

function go(changes, base = view, how = "pushState") {
  history[how](null, "", address(changes, base));
  render();
}

const kept = () => Object.fromEntries(KEPT.map((name) => [name, view[name]]));

function showRows(filter) {
  go(filter, kept());
  byId("listing").scrollIntoView();
}

function link(text, filter) {
  const node = html("a", { href: address(filter, kept()) }, text);
  node.onclick = (event) => (event.preventDefault(), showRows(filter));
  return node;
}

// A value of the address that a control does not offer gives way to the default.
function sync(...ids) {
  for (const id of ids) {
    if (byId(id).options && ![...byId(id).options].some((option) => option.value === view[id])) view[id] = defaults[id];
    if (byId(id).value !== view[id]) byId(id).value = view[id];
    byId(id).oninput = () => go({ [id]: byId(id).value }, view, byId(id).options ? "pushState" : "replaceState");
  }
}

// The rows that have each word, or each phrase in quotes, in any order.
function searched(rows, textsOf) {
  const folded = (text) => text.normalize("NFKC").toLowerCase().replace(/\s+/g, " ");
  const terms = [...folded(view.search).matchAll(/"([^"]+)"|[^ ]+/g)].map((match) => match[1] ?? match[0]);
  return rows.filter((row) => terms.every((term) => (row.folded ??= folded(textsOf(row).join(" "))).includes(term)));
}

// `narrowed` says in words what a chart or a link has narrowed the rows down to, by each name in the address.
function list(rows, noun, header, cellsOf, narrowed) {
  const last = Math.max(Math.ceil(rows.length / PAGE) - 1, 0);
  const page = Math.min(Math.max(parseInt(view.page) - 1 || 0, 0), last);
  const shown = rows.slice(page * PAGE, (page + 1) * PAGE);
  byId("rows").replaceChildren(table(header, shown.map(cellsOf)));
  const range = shown.length ? `${whole(page * PAGE + 1)} to ${whole(page * PAGE + shown.length)} of ` : "";
  byId("count").textContent = range + counted(rows.length, noun);
  Object.assign(byId("previous"), { disabled: page === 0, onclick: () => go({ page }) });
  Object.assign(byId("next"), { disabled: page === last, onclick: () => go({ page: page + 2 }) });
  const names = Object.keys(narrowed).filter((name) => name in view);
  byId("narrowed").hidden = !names.length;
  byId("narrowed").textContent = `${names.map((name) => `${narrowed[name]} ${view[name]}`).join(", ")} ×`;
  byId("narrowed").onclick = () => go(Object.fromEntries(names.map((name) => [name, undefined])));
}

// `drawCharts` runs again only when `chartsKey` or the colour scheme has changed.
function start(ownDefaults, prepare, chartsKey, drawCharts, drawRows) {
  let drawn;
  defaults = { search: "", ...ownDefaults };
  draw = () => {
    prepare();
    const key = JSON.stringify([chartsKey(), colour("paper")]);
    if (key !== drawn) drawCharts();
    drawn = key;
    drawRows();
  };
  addEventListener("popstate", render);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
  render();
}
