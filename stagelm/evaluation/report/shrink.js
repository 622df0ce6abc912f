// The report of `shrink`.

const [header, ...cells] = data.cells;
const [run] = data.candidates;

function scoresBy(title, key) {
  const each = (value) => data.candidates.map(value);
  const trace = {
    mode: "markers+text", x: each((one) => one[key]), y: each((one) => one.score), textposition: "top right", cliponaxis: false,
    text: each((one) => plain(one.name.replace("candidate ", ""))), hoverinfo: "x+y+text",
    marker: { size: 10, color: each((one) => series(one === run ? 0 : one.holds ? 2 : 1)), symbol: each((one) => (one.holds ? "circle" : "x")) },
    error_y: { array: each((one) => one.high - one.score), arrayminus: each((one) => one.score - (one.low ?? one.score)), color: colour("line") },
  };
  const layout = { x: { rangemode: "tozero" }, margin: { t: 20, r: 60, b: 10, l: 10 } };
  return chart(`${run.metric} by ${title}`, [trace], layout, (point) => ({ search: `"${data.candidates[point.pointIndex].name}"` }));
}

byId("outcome").textContent = data.outcome;
byId("details").textContent = "The bars are 95% intervals. A cross marks a model that lost too much.";
start(
  {},
  () => sync("search"),
  () => 0,
  () => fill("overview", [scoresBy("parameters", "parameters"), scoresBy("milliseconds", "milliseconds")]),
  () => list(searched(cells, (row) => row), "model", header, (row) => row, {}),
);
