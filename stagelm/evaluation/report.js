
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 50;
const MOST_DIFFED = 250000; // pairs of words
const COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2"];
const byId = (id) => document.getElementById(id);
const fixed = (value) => (value === null ? "" : value.toFixed(4));
const short = (value) => String(Number(value.toPrecision(3)));
const file = () => data.files[byId("file").value];
let page = 0;

// A child that is a string becomes a text node, and so is never read as HTML.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function table(header, rows) {
  const line = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, ...[cell].flat())));
  return html("table", {}, html("thead", {}, line("th", header)), html("tbody", {}, ...rows.map((row) => line("td", row))));
}

function show(id, parts) {
  byId(id).replaceChildren(...parts);
  byId(id).parentElement.hidden = !parts.length;
}

function intervalBar(result, results) {
  const most = Math.max(1, ...results.map((own) => own.high ?? own.value));
  const least = Math.min(0, ...results.map((own) => own.low ?? own.value));
  const x = (value) => 5 + (190 * ((value ?? result.value) - least)) / (most - least);
  const colour = COLOURS[data.models.indexOf(result.model) % COLOURS.length];
  return svg("svg", { width: 200, height: 14, "aria-hidden": true },
    svg("line", { x1: 5, x2: 195, y1: 7, y2: 7, stroke: "#8884" }),
    svg("line", { x1: x(result.low), x2: x(result.high), y1: 7, y2: 7, stroke: colour, "stroke-width": 3 }),
    svg("circle", { cx: x(result.value), cy: 7, r: 4, fill: colour }));
}

function showScores() {
  const rows = file().results.map((result) => [
    result.metric, result.model, fixed(result.value),
    result.low === null ? "" : `${fixed(result.low)} to ${fixed(result.high)}`,
    intervalBar(result, file().results.filter((own) => own.metric === result.metric)),
    result.rows.toLocaleString("en"),
    result.trained?.toLocaleString("en") ?? "unknown",
    html("span", { class: /better|worse/.exec(result.verdict) ?? "" }, result.verdict),
  ]);
  const against = data.models.length > 1 ? `Against ${data.models[data.baseline]}` : "";
  show("scores", [table(["Metric", "Model", "Score", "95% interval", "", "Rows", "Trained on", against], rows)]);
}

// `lines` maps a name to its points. `marks` gets the two scales, and returns what to draw behind the lines.
function chart(title, unit, lines, marks = () => []) {
  const points = Object.values(lines).flat();
  const [xs, ys] = [0, 1].map((side) => points.map((point) => point[side]));
  const [left, right, bottom, top] = [Math.min(...xs), Math.max(...xs), Math.min(...ys), Math.max(...ys)];
  const x = (value) => 45 + (235 * (value - left)) / (right - left || 1);
  const y = (value) => 150 - (125 * (value - bottom)) / (top - bottom || 1);
  const label = (text, at, height, anchor, style = "") => svg("text", { x: at, y: height, "text-anchor": anchor, style }, text);
  const drawn = Object.entries(lines).flatMap(([name, own], i) => [
    svg("polyline", { points: own.map(([a, b]) => `${x(a)},${y(b)}`).join(" "), fill: "none", stroke: COLOURS[i], "stroke-width": 1.5 }),
    ...(own.length > 30 ? [] : own.map(([a, b]) => svg("circle", { cx: x(a), cy: y(b), r: 2.5, fill: COLOURS[i] }))),
    label(name, 280 - 55 * i, 14, "end", `fill: ${COLOURS[i]}`),
  ]);
  return svg("svg", { width: 290, height: 172, role: "img", "aria-label": title },
    ...marks(x, y), svg("polyline", { points: "45,25 45,150 280,150", fill: "none", stroke: "#888" }), ...drawn,
    label(title, 45, 14, "start", "font-weight: bold"), label(short(top), 41, 29, "end"), label(short(bottom), 41, 152, "end"),
    label(short(left), 45, 165, "start"), label(unit, 162, 165, "middle"), label(short(right), 280, 165, "end"));
}

function showCurves() {
  const parts = [];
  for (const [model, [unit, curves]] of Object.entries(data.curves)) {
    const charts = new Map();
    for (const [tag, points] of Object.entries(curves).filter(([, own]) => own.length)) {
      const [use, name] = tag.split("/");
      charts.set(name, { ...charts.get(name), [use]: points });
    }
    const drawn = [...charts].map(([name, lines]) => chart(name, unit, lines));
    if (drawn.length) parts.push(html("div", {}, html("h3", {}, model), html("div", { class: "tiles" }, ...drawn)));
  }
  show("curves", parts);
}

function reliabilityDiagram(bins) {
  const bars = (x, y) => bins.map(([count, , accuracy], i) =>
    svg("rect", { x: x(i / bins.length), width: x(1 / bins.length) - x(0) - 1, y: y(accuracy), height: y(0) - y(accuracy), fill: "#7aa6d6" },
      svg("title", {}, `${count} answers, ${short(100 * accuracy)}% right`)));
  return chart("Reliability: accuracy", "confidence", { ideal: [[0, 0], [1, 1]] }, bars);
}

function showClasses() {
  show("classes", Object.entries(file().classes).flatMap(([model, own]) => [
    html("h3", {}, model),
    html("div", { class: "tiles" },
      html("div", { class: "scrolling" }, table(["Class", "Rows", "Precision", "Recall", "F1"],
        own.scores.map(([name, rows, ...scores]) => [name, String(rows), ...scores.map((value) => value.toFixed(3))]))),
      ...(own.confusions.length ? [table(["Expected", "Confused with", "Rows"], own.confusions.map((row) => row.map(String)))] : []),
      ...(own.reliability ? [reliabilityDiagram(own.reliability)] : []),
      ...(own.coverage.length ? [chart("Abstaining", "coverage: the share answered", { accuracy: own.coverage })] : [])),
  ]));
}

// Word by word, along the longest common subsequence. Texts with little in common are easier to read as they are.
function diff(expected, given) {
  const [a, b] = [expected, given].map((text) => text.match(/[\p{L}\p{N}_]+\s*|[^]\s*/gu) ?? []);
  if (a.length * b.length > MOST_DIFFED) return [given];
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--)
    for (let j = b.length - 1; j >= 0; j--)
      common[i][j] = a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
  if (common[0][0] < Math.max(a.length, b.length) / 3) return [html("ins", {}, given)];
  const stretches = [];
  const add = (tag, word) => (stretches.at(-1)?.[0] === tag ? (stretches.at(-1)[1] += word) : stretches.push([tag, word]));
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (i < a.length && a[i] === b[j]) { add("span", a[i++]); j++; }
    else if (j === b.length || (i < a.length && common[i + 1][j] >= common[i][j + 1])) add("del", a[i++]);
    else add("ins", b[j++]);
  }
  return stretches.map(([tag, text]) => html(tag, {}, text));
}

function answerCell(row, answer) {
  if (!answer) return "";
  const verdict = answer.right === null ? "" : answer.right ? "right" : "wrong";
  const said = answer.preferred ? `prefers the ${answer.preferred} answer` : verdict;
  const notes = [said && " ", answer.notes, answer.trained ? ", also in the training data" : ""];
  const isDiffed = answer.right === false && row.expected && !answer.preferred;
  return [
    html("div", { class: "answer" }, ...(isDiffed ? diff(row.expected, answer.text) : [answer.text])),
    html("div", { class: "quiet" }, html("b", { class: verdict }, said), ...notes),
  ];
}

const expectedCell = (row) =>
  [row.expected, ...row.others.map(([label, text]) => html("div", {}, html("b", { class: "quiet" }, `${label}: `), text))];

const FILTERS = {
  all: () => true,
  wrong: (own) => own?.right === false,
  fixed: (own, baseline) => own?.right === true && baseline?.right === false,
  broken: (own, baseline) => own?.right === false && baseline?.right === true,
  trained: (own) => own?.trained,
};

function showRows(wanted = 0) {
  const sought = byId("search").value.toLowerCase();
  const [passes, model] = [FILTERS[byId("filter").value], byId("model").value];
  const rows = file().rows.filter((row) => {
    row.text ??= [row.prompt, row.expected, ...row.others.map(([, text]) => text), ...row.answers.map((own) => own?.text)].join("\n").toLowerCase();
    return passes(row.answers[model], row.answers[data.baseline]) && row.text.includes(sought);
  });
  page = wanted;
  const shown = rows.slice(page * PAGE, (page + 1) * PAGE);
  const cells = shown.map((row) => [row.place, row.prompt, expectedCell(row), ...row.answers.map((own) => answerCell(row, own))]);
  byId("rows").replaceChildren(table(["Line", "Prompt", "Expected", ...data.models], cells));
  const range = shown.length ? `${page * PAGE + 1} to ${page * PAGE + shown.length} of ` : "";
  byId("count").textContent = `${range}${rows.length.toLocaleString("en")} rows`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = (page + 1) * PAGE >= rows.length;
}

function showFile() {
  showScores();
  showClasses();
  showRows();
}

const options = (names) => names.map((name, value) => html("option", { value }, name));
byId("file").append(...options(data.files.map((own) => own.name)));
byId("model").append(...options(data.models));
byId("model").value = Math.max(data.models.findIndex((_, i) => i !== data.baseline), 0);
for (const name of data.models.length > 1 ? [] : ["fixed", "broken"]) document.querySelector(`option[value=${name}]`).remove();
byId("file").onchange = showFile;
for (const id of ["model", "filter", "search"]) byId(id).oninput = () => showRows();
byId("previous").onclick = () => showRows(page - 1);
byId("next").onclick = () => showRows(page + 1);
showCurves();
showFile();
