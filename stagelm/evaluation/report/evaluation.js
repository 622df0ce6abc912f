// The report of `evaluate`.

const MOST_DIFFED = 4e6; // pairs of words
const hasSeveral = data.models.length > 1;
const file = () => data.files[view.file];
const model = () => file().models[view.model];
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function showScores() {
  const metrics = [...new Set(file().results.map((result) => result.metric))];
  const charts = metrics.map((metric) => {
    const results = file().results.filter((result) => result.metric === metric);
    const reach = (end) => results.map((result) => Math.abs((result[end] ?? result.value) - result.value));
    const trace = {
      x: results.map((result) => result.value), y: results.map((_, i) => i), mode: "markers",
      marker: { size: 10, color: results.map((result) => series(result.model)) },
      error_x: { array: reach("high"), arrayminus: reach("low"), color: colour("quiet"), width: 4 },
      hovertext: results.map((result) => `${result.shown} (${result.interval})`), hoverinfo: "text",
    };
    const layout = { height: 50 + 30 * results.length, y: named(results.map((result) => data.models[result.model])) };
    const title = `${metric} (${results[0].is_higher_better ? "higher" : "lower"} is better)`;
    return chart(title, [trace], { ...layout, x: { tickformat: results[0].is_share ? ".4~%" : "" } },
      (point) => ({ model: results[point.pointIndex].model, show: hasVerdicts() ? "wrong" : "all" }));
  });
  fill("intervals", hasSeveral ? charts : []);
  const against = hasSeveral ? [`Against ${data.models[data.baseline]}`] : [];
  const rows = file().results.map((result) => [
    result.metric, data.models[result.model], html("b", {}, result.shown), result.interval, whole(result.rows),
    result.trained ? link(whole(result.trained), { model: result.model, show: "trained" }) : result.trained === 0 ? "0" : "unknown",
    ...against.map(() => (result.verdict ? html("span", { class: /better|worse/.exec(result.verdict) ?? "" }, result.verdict) : [])),
  ]);
  fill("scores", [table(["Metric", "Model", "Score", "95% interval", "Rows", "Also trained on", ...against], rows)]);
}

function showCurves() {
  const { unit, lines = {}, stages = [], saved = null, shares = [] } = data.curves[view.model] ?? {};
  const names = [...new Set(Object.keys(lines).map((tag) => tag.split("/")[1]))];
  const marks = [...stages.map(([at, number]) => [at, `stage ${number}`, "dot", 1]), ...(saved === null ? [] : [[saved, "saved", "dash", 0.88]])];
  const layout = {
    shapes: marks.map(([at, , dash]) => ({ type: "line", x0: at, x1: at, y0: 0, y1: 1, yref: "paper", line: { color: colour("quiet"), width: 1, dash } })),
    annotations: marks.map(([x, text, dash, y]) => ({ x, y, text, yref: "paper", xanchor: dash === "dot" ? "left" : "right", showarrow: false })),
    showlegend: true, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" }, hovermode: "x", x: { title: { text: unit }, rangemode: "tozero" },
  };
  fill("curves", names.map((name) => {
    const format = shares.includes(name) ? ".1%" : ".4~g";
    const traces = ["train", "valid"].flatMap((use, i) => {
      const points = lines[`${use}/${name}`];
      return !points ? [] : {
        name: use === "train" ? "training" : "validation", x: points.map(([x]) => x), y: points.map(([, y]) => y), cliponaxis: false,
        mode: points.length > 30 ? "lines" : "lines+markers", line: { color: series(i), width: 2 }, hovertemplate: `%{y:${format}}`,
      };
    });
    const y = shares.includes(name) ? { range: [0, 1.02], tickformat: ".0%" } : { rangemode: "tozero" };
    return chart(name, traces, { ...layout, y }, () => ({}));
  }));
}

function showClasses() {
  const { classes = [], confusions = [] } = model();
  const scrolling = (title, header, rows) => (rows.length ? [titled(title, html("div", { class: "scrolling" }, table(header, rows)))] : []);
  fill("classes", [
    ...scrolling(`All ${whole(classes.length)}`, ["Class", "Rows", "Precision", "Recall", "F1"],
      classes.map(([name, rows, ...scores]) => [link(name, { class: name }), whole(rows), ...scores.map((value) => value.toFixed(2))])),
    ...scrolling("Confusions", ["Expected, and given", "Rows"],
      confusions.map(([expected, given, rows]) => [link(`${expected} → ${given}`, { expected, given }), whole(rows)])),
  ]);
}

function showConfidence() {
  const { bins, thresholds } = model();
  if (!bins) return fill("confidence", []);
  const shares = { tickformat: ".0%", range: [0, 1.02] };
  const edge = (i) => Number((i / bins.length).toFixed(6));
  const reliability = [
    { type: "bar", x: bins.map((_, i) => (i + 0.5) / bins.length), y: bins.map(([, , right]) => right), marker: { color: series(0) },
      hovertext: bins.map(([count, sure, right]) => `${counted(count, "answer")}: ${percent(sure)} sure, ${percent(right)} right`), hoverinfo: "text" },
    { x: [0, 1], y: [0, 1], mode: "lines", line: { color: colour("ink"), dash: "dash", width: 1 }, hoverinfo: "skip" },
  ];
  const curve = (side, name) => ({
    name, x: thresholds.map(([, , threshold]) => threshold), y: thresholds.map((point) => point[side]), mode: "lines",
    line: { color: series(1 - side), width: 2 }, hovertemplate: "%{y:.1%}",
  });
  const legend = { showlegend: true, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" }, hovermode: "x" };
  fill("confidence", [
    chart("What a threshold gives", [curve(1, "right, of those answered"), curve(0, "answered")],
      { ...legend, x: { title: { text: "min_confidence" }, hoverformat: ".4f" }, y: shares }, (point) => ({ least: point.x })),
    chart("How often it is right, by how sure it is", reliability, { x: { ...shares, title: { text: "confidence" } }, y: shares },
      (point) => ({ least: edge(point.pointIndex), below: point.pointIndex + 1 < bins.length ? edge(point.pointIndex + 1) : undefined })),
  ]);
}

function showThreshold() {
  const [answered, right, least] = model().thresholds?.findLast(([, own]) => 100 * own >= Number(view.wanted)) ?? [];
  byId("threshold").replaceChildren(...(least === undefined ? ["no threshold is high enough."] : [
    "it needs ", html("code", {}, `--min_confidence ${least}`), ". It then answers ",
    link(`${percent(answered)} of these rows`, { least }), `, and ${percent(right)} of those are right.`,
  ]));
}

// Each text with its own words marked where they are not in the longest common subsequence.
function differences(expected, given) {
  const [a, b] = [expected, given].map((text) => text.match(/(?:[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}]|[\p{L}\p{M}\p{N}_]+(?:[.,:/-]\p{N}+)*|[^])\s*/gu) ?? []);
  const [left, right] = [a, b].map((words) => words.map((word) => word.trim()));
  if (a.length * b.length > MOST_DIFFED) return [[expected], [given]];
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--)
    for (let j = b.length - 1; j >= 0; j--)
      common[i][j] = left[i] === right[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
  const sides = [[], []];
  const add = (side, tag, word) => (sides[side].at(-1)?.[0] === tag ? (sides[side].at(-1)[1] += word) : sides[side].push([tag, word]));
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (i < a.length && left[i] === right[j]) add(0, "span", a[i++]), add(1, "span", b[j++]);
    else if (j === b.length || (i < a.length && common[i + 1][j] >= common[i][j + 1])) add(0, "del", a[i++]);
    else add(1, "ins", b[j++]);
  }
  return sides.map((stretches) => stretches.map(([tag, text]) => html(tag, {}, text)));
}

function cellsOf(row) {
  const marked = row.answers.map((answer) =>
    answer?.right === false && row.expected && !answer.preferred ? differences(row.expected, answer.text) : [[row.expected], [answer?.text]]);
  const others = row.others.map(([label, text]) => html("div", {}, html("b", { class: "quiet" }, `${label}: `), text));
  const answers = row.answers.map((answer, i) => {
    if (!answer) return [];
    const verdict = answer.right === null ? "" : answer.right ? "right" : "wrong";
    const said = answer.preferred ? `prefers the ${answer.preferred} answer` : verdict;
    const notes = [said && answer.notes && ", ", answer.notes, answer.trained ? ", also in the training data" : ""];
    return [html("span", { class: "answer" }, ...marked[i][1]), html("div", { class: "quiet" }, html("b", { class: verdict }, said), ...notes)];
  });
  return [row.place, row.prompt, [...marked[view.model][0], ...others], ...answers];
}

const hasVerdicts = () => file().rows.some((row) => typeof row.answers[view.model]?.right === "boolean");

// For each: its words, whether it is on offer, and whether a row passes, by this model's answer and the baseline's.
const FILTERS = {
  all: ["all rows", () => true, () => true],
  wrong: ["wrong", hasVerdicts, (own) => own?.right === false],
  fixed: ["right, where the baseline is wrong", () => hasSeveral && hasVerdicts(), (own, base) => own?.right && base?.right === false],
  broken: ["wrong, where the baseline is right", () => hasSeveral && hasVerdicts(), (own, base) => own?.right === false && base?.right],
  flagged: ["flagged as out of scope", () => model().bins, (own) => own?.flagged],
  trained: ["also in the training data", () => true, (own) => own?.trained],
};
const NARROWED = { class: "expected or given:", expected: "expected:", given: "given:", least: "confidence from", below: "below" };

function isInView(row) {
  const own = row.answers[view.model];
  const [expected, given] = own?.classes ?? [];
  const holds = {
    class: (name) => name === expected || name === given, expected: (name) => name === expected, given: (name) => name === given,
    least: (value) => own?.confidence >= Number(value), below: (value) => own?.confidence < Number(value),
  };
  return FILTERS[view.show][2](own, row.answers[data.baseline]) && Object.keys(holds).every((name) => !(name in view) || holds[name](view[name]));
}

// A spreadsheet would run a cell that begins like a formula.
const csvCell = (text) => `"${text.replace(/^(?=\s*[=+\-@＝＋－＠]|[\t\r\n])/, "'").replaceAll('"', '""')}"`;

function listRows() {
  const textsOf = (row) => [row.prompt, row.expected, ...row.answers.map((answer) => answer?.text ?? "")];
  const rows = searched(file().rows.filter(isInView), (row) => [...textsOf(row), ...row.others.map(([, text]) => text)]);
  const header = ["Line", "Prompt", "Expected", ...data.models];
  list(rows, "row", header, cellsOf, NARROWED);
  showThreshold();
  byId("download").onclick = () => {
    const lines = [header, ...rows.map((row) => [row.place, ...textsOf(row)])].map((cells) => `${cells.map(csvCell).join(",")}\r\n`);
    download("rows.csv", "text/csv", `\ufeff${lines.join("")}`);
  };
}

options("file", data.files.map((own, i) => [i, own.name]));
options("model", data.models.map((name, i) => [i, name]));
byId("file").parentElement.hidden = data.files.length < 2;
byId("model").closest("div").hidden = !hasSeveral;
start(
  { file: "0", model: String(Math.max(data.models.findIndex((_, i) => i !== data.baseline), 0)), show: "all", wanted: "95" },
  () => {
    sync("file", "model", "search", "wanted");
    options("show", Object.entries(FILTERS).filter(([, [, isOffered]]) => isOffered()).map(([name, [text]]) => [name, text]));
    sync("show");
  },
  () => [view.file, view.model],
  () => {
    byId("outcome").textContent = file().outcome[0];
    byId("details").textContent = file().outcome.slice(1).join(" ");
    for (const show of [showScores, showCurves, showClasses, showConfidence]) show();
  },
  listRows,
);
