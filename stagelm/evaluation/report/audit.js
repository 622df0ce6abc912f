// The report of `audit`.

const MOST_BARS = 12;

// The browser keeps a review that is half done, if it allows that for a file.
const accepted = new Set();
try {
  JSON.parse(localStorage.getItem(data.key) ?? "[]").forEach((i) => accepted.add(i));
} catch {}

function accept(entries, isAccepted) {
  for (const entry of entries.filter(({ finding }) => finding.fix)) accepted[isAccepted ? "add" : "delete"](entry.number);
  try {
    localStorage.setItem(data.key, JSON.stringify([...accepted]));
  } catch {}
  byId("download").textContent = `Download ${whole(accepted.size)} accepted`;
  byId("download").disabled = !accepted.size;
}

// `groups` has a name, a count and a filter for each bar.
function bars(title, groups) {
  const trace = {
    type: "bar", orientation: "h", x: groups.map(([, count]) => count), y: groups.map((_, i) => i), marker: { color: series(0) },
    text: groups.map(([, count]) => whole(count)), textposition: "outside", cliponaxis: false,
    hovertext: groups.map(([name]) => plain(name)), hoverinfo: "text",
  };
  const layout = { height: 40 + 26 * groups.length, margin: { t: 10, r: 50, b: 10, l: 10 }, hovermode: "y", x: { visible: false }, y: named(groups.map(([name]) => name)) };
  return groups.length ? [chart(title, [trace], layout, (point) => groups[point.pointIndex][2])] : [];
}

function showOverview() {
  const counts = new Map();
  for (const { finding } of data.entries) if (finding.kind === "label") counts.set(finding.label, (counts.get(finding.label) ?? 0) + 1);
  const classes = [...counts].sort((a, b) => b[1] - a[1]).slice(0, MOST_BARS);
  fill("overview", [
    ...bars("By kind", data.kinds.map(([kind, name, count]) => [name, count, { kind }])),
    ...bars("The classes with most wrong labels", classes.map(([label, count]) => [label, count, { kind: "label", label }])),
  ]);
}

const texts = (pairs) => pairs.map(([name, text]) => html("div", {}, html("span", { class: "quiet" }, `${name}: `), text));

function cellsOf(entry) {
  const { finding } = entry;
  const box = Object.assign(html("input", { type: "checkbox" }), { checked: accepted.has(entry.number) });
  box.onchange = () => accept([entry], box.checked);
  const change = finding.fix === "relabel" ? [" Change the label to ", html("b", {}, finding.suggested)] : [" Remove the row"];
  const place = [`${finding.line}${finding.item ? `, row ${finding.item}` : ""}`];
  return [
    data.files.length > 1 ? [...place, html("div", { class: "quiet", title: finding.file }, finding.file.split(/[\\/]/).at(-1))] : place,
    texts(entry.texts),
    [html("b", {}, `${entry.name}. `), finding.reason, ...(entry.other.length ? [html("blockquote", {}, ...texts(entry.other))] : [])],
    finding.fix ? html("label", {}, box, ...change) : [],
  ];
}

function listFindings() {
  const isInView = ({ finding }) => ["all", finding.kind].includes(view.kind) && (!("label" in view) || finding.label === view.label);
  const entries = searched(data.entries.filter(isInView), (entry) => [entry.finding.reason, ...entry.texts.map(([, text]) => text)]);
  list(entries, "finding", ["Line", "Row", "Finding", "Change"], cellsOf, { label: "label:" });
  for (const id of ["accept", "reject"]) byId(id).onclick = () => (accept(entries, id === "accept"), listFindings());
}

data.entries.forEach((entry, number) => (entry.number = number));
byId("outcome").textContent = data.outcome[0];
byId("details").textContent = data.outcome.slice(1).join(" ");
byId("command").textContent = data.command;
byId("listing").hidden = !data.entries.length;
for (const id of ["applying", "accept", "reject", "download"]) byId(id).hidden = !data.entries.some(({ finding }) => finding.fix);
byId("download").onclick = () => {
  const lines = data.entries.filter(({ number }) => accepted.has(number)).map(({ finding }) => `${JSON.stringify(finding)}\n`);
  download("accepted.jsonl", "application/jsonl", lines.join(""));
};
options("kind", [["all", "all kinds"], ...data.kinds.map(([kind, name, count]) => [kind, `${name} (${whole(count)})`])]);
accept([], true);
start({ kind: "all" }, () => sync("kind", "search"), () => null, showOverview, listFindings);
