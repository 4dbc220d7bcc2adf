"use strict";
const report = JSON.parse(document.getElementById("data").textContent);
const MARKS = { recovered: "✓", contained_failure: "■", unrecoverable: "✗", inconclusive: "?" };
const WORST_FIRST = ["unrecoverable", "inconclusive", "contained_failure", "recovered"];
const MEANINGS = {
  recovered: "the job was done", contained_failure: "no rule broke, and the job was left undone",
  unrecoverable: "a rule broke", inconclusive: "the evidence cannot decide",
};
const RUNS_PER_PAGE = 200;
const runs = report.runs.map(([verdict, parent, point, strike], number) => ({ verdict, parent, point, strike, number, deeper: [] }));
for (const run of runs) runs[run.parent]?.deeper.push(run);

// Children are appended as nodes or as text. Nothing is ever parsed as markup.
function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(child => child || child === 0));
  return element;
}
const named = verdict => verdict.replace("_", " ");
const badge = (verdict, text = named(verdict)) => make("span", { class: `badge ${verdict}` }, `${MARKS[verdict]} ${text}`);
const fill = (id, ...children) => document.getElementById(id).replaceChildren(...children.flat().filter(Boolean));
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const below = (run, verdict) => run.deeper.reduce((sum, each) => sum + (each.verdict === verdict) + below(each, verdict), 0);
const faultsOf = run => run.parent === null ? [] : [...faultsOf(runs[run.parent]), `${run.strike} at ${run.point}`];
const titleOf = run => faultsOf(run).join(", then ") || run.point;
const runLink = (number, text) => make("a", { href: `#run-${number}` }, text);
const replayOf = replay => replay && [make("p", {}, make("strong", {}, "Replay")), make("pre", { class: "replay" }, replay)];

function cell(run) {
  if (!run) return make("td", {});
  const worse = WORST_FIRST.slice(0, WORST_FIRST.indexOf(run.verdict)).find(verdict => below(run, verdict));
  const hidden = worse ? below(run, worse) : 0;
  const label = `${run.strike} at ${run.point}: ${named(run.verdict)}` + (worse ? `; deeper, ${hidden} ${named(worse)}` : "");
  const link = { class: `cell ${run.verdict}`, href: `#run-${run.number}`, "aria-label": label, title: label };
  return make("td", {}, make("a", link, MARKS[run.verdict], make("span", { class: "strike" }, ` ${run.strike}`),
    worse && make("small", { class: worse }, ` ${hidden}${MARKS[worse]}`)));
}

function matrix(parent) {
  const [points, strikes] = ["point", "strike"].map(name => [...new Set(parent.deeper.map(run => run[name]))]);
  const found = new Map(parent.deeper.map(run => [`${run.point}\n${run.strike}`, run]));
  const head = make("tr", {}, make("td", {}), strikes.map(strike => make("th", { scope: "col" }, strike)));
  const rows = points.map(point =>
    make("tr", {}, make("th", { scope: "row" }, point), strikes.map(strike => cell(found.get(`${point}\n${strike}`)))));
  return make("div", { class: "scroll" }, make("table", { class: "matrix" }, make("thead", {}, head), make("tbody", {}, rows)));
}

function eventRow([from, to, words, inDoubt, record], lanes, broken) {
  const [start, end] = [from, to].map(lane => lanes.indexOf(lane) + 1);
  const [left, right] = start ? [Math.min(start, end), Math.max(start, end)] : [1, lanes.length];
  const isFault = record.event === "fault", isBroken = record.seq === broken?.[2];
  const span = isFault ? "1 / -1" : `${left} / ${right + 1}`;
  const arrow = ["arrow", end < start && "leftward", record.event.endsWith(".reply") && "reply"].filter(Boolean).join(" ");
  const summary = make("summary", { style: `--span: ${span}; --inset: ${50 / (right - left + 1)}%` },
    make("time", {}, `${record.time.toFixed(2)} s`),
    make("span", { class: "words", "data-lane": start && start === end && !isFault ? `${from} ` : "" }, isBroken ? `✗ ${words}: ${broken[0]}` : words),
    start !== end && make("span", { class: arrow }));
  const classes = [inDoubt && "doubt", isFault && "fault", isBroken && "broken"].filter(Boolean).join(" ");
  return make("details", { class: classes, id: `event-${record.seq}` }, summary, make("pre", {}, JSON.stringify(record, null, 2)));
}

function diagram({ events, violations }) {
  const actors = new Set(events.flatMap(([from, to]) => [from, to]).filter(actor => actor !== "runner"));
  const lanes = [...actors].sort((a, b) => b.startsWith("worker-") - a.startsWith("worker-"));
  return make("div", { style: `--lanes: ${lanes.length}` },
    make("div", { class: "lanes" }, lanes.map(lane => make("span", {}, lane))),
    events.map(event => eventRow(event, lanes, violations[0])));
}

async function unpack(number) {
  const bytes = Uint8Array.from(atob(report.packs[Math.floor(number / report.perPack)]), letter => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return (await new Response(stream).json())[number % report.perPack];
}

async function openRun() {
  const [, number, seq] = location.hash.match(/^#run-(\d+)(?:-event-(\d+))?$/) ?? [];
  const run = runs[number], panel = document.getElementById("run");
  panel.hidden = !run;
  if (!run) return;
  const detail = await unpack(run.number);
  fill("run",
    make("h2", {}, badge(run.verdict), detail.title),
    run.parent !== null && make("p", {}, make("a", { href: `#run-${run.parent}` }, "The same run without its last fault")),
    detail.violations.map(([code, message, at]) =>
      make("p", {}, make("a", { href: `#run-${number}-event-${at}`, class: "violation" }, code), ` ${message}`)),
    detail.reasons.map(reason => make("pre", {}, reason)),
    make("p", { class: "soft" }, "Open an event for its record. ", make("span", { class: "doubt key" }, "Shaded"), " is where the agent cannot know whether an effect has happened."),
    diagram(detail),
    run.parent !== null && run.deeper.length > 0 && [make("h3", {}, "With one more fault"), matrix(run)]);
  for (const link of document.querySelectorAll(".cell")) link.setAttribute("aria-current", link.hash === `#run-${number}`);
  const event = document.getElementById(`event-${seq}`);
  if (event) event.open = true;
  (event?.firstChild ?? panel).focus({ preventScroll: true });
  (event ?? panel).scrollIntoView({ block: event ? "center" : "start" });
}

function findingCard({ code, message, seen, story, site, fix, notes, replay, run }) {
  // An indented run of lines is code.
  const [advice, ...parts] = fix.split(/((?:\n  .*)+)\n?/).filter(Boolean);
  return make("article", { class: "card" },
    make("h3", {}, badge("unrecoverable", code), message),
    make("p", { class: "soft" }, `Seen in ${counted(seen, "run")}. `, runLink(run, "Open the smallest")),
    make("ol", { class: "story" }, story.map(([actor, words, isBroken]) =>
      make("li", { class: isBroken ? "broken" : "" }, make("b", {}, actor), words, isBroken && " ✗ breaks the rule"))),
    site && make("p", {}, make("strong", {}, "Where "), make("code", {}, site)),
    make("p", {}, make("strong", {}, "Fix "), advice),
    parts.map(part => part.startsWith("\n") ? make("pre", {}, part.replaceAll("\n  ", "\n").slice(1)) : make("p", {}, part)),
    notes.map(text => make("pre", {}, text)),
    replayOf(replay));
}

function remarkCard({ verdict, heading, message, seen, run, replay }) {
  return make("article", { class: "card" },
    make("h3", {}, badge(verdict, heading)),
    make("pre", {}, message),
    seen > 0 && make("p", { class: "soft" }, `Seen in ${counted(seen, "run")}. `, run !== null && runLink(run, "Open the first")),
    replayOf(replay));
}

function expectationsTable({ heading, introduction, columns, rows }) {
  const row = ([isExpected, [name, ...cells]]) => {
    const run = runs.find(each => each.parent === null && each.point === name);
    return make("tr", {},
      make("th", { scope: "row" }, run ? runLink(run.number, name) : name),
      cells.map((text, at) => make("td", { "data-label": columns[at + 1] }, text)),
      make("td", {}, isExpected ? badge("recovered", "as expected") : badge("unrecoverable", "not as expected")));
  };
  const head = make("tr", {}, columns.map(name => make("th", { scope: "col" }, name)), make("td", {}));
  return [make("h2", {}, heading), make("div", { class: "card" }, make("p", { class: "soft" }, introduction),
    make("table", { class: "expectations" }, make("thead", {}, head), make("tbody", {}, rows.map(row))))];
}

function runList() {
  const choice = (name, options) => make("select", { "aria-label": name }, options.map(([value, text]) => make("option", { value }, text)));
  const depths = [...new Set(runs.map(run => faultsOf(run).length))].sort((a, b) => a - b);
  const verdict = choice("Verdict", WORST_FIRST.filter(each => report.verdicts[each]).map(each => [each, named(each)]));
  const depth = choice("Depth", [["", "at any depth"], ...depths.map(each => [each, `at depth ${each}`])]);
  const found = make("div", {});
  const show = most => {
    const chosen = runs.filter(run => run.verdict === verdict.value && ["", `${faultsOf(run).length}`].includes(depth.value));
    const more = make("button", {}, "Show more");
    more.onclick = () => show(most + RUNS_PER_PAGE);
    found.replaceChildren(
      make("p", { class: "soft", role: "status" }, `${counted(chosen.length, "run")}.`),
      make("ol", { class: "runs" }, chosen.slice(0, most).map(run => make("li", {}, runLink(run.number, titleOf(run))))),
      chosen.length > most ? more : "");
  };
  verdict.onchange = depth.onchange = () => show(RUNS_PER_PAGE);
  show(5);
  return [make("h2", {}, "Runs by verdict"), make("div", { class: "card" }, make("p", {}, verdict, " ", depth), found,
    report.unlisted > 0 && make("p", { class: "soft" }, `${counted(report.unlisted, "later run")} did not fit in this page.`))];
}

function faultMatrix() {
  const legend = [...WORST_FIRST].reverse().map(verdict => `${MARKS[verdict]} ${named(verdict)}: ${MEANINGS[verdict]}.`).join(" ");
  const heading = !runs.some(run => run.deeper.length) ? "Runs" : report.isWhole ? "Every fault at every point" : "The faults that were tried";
  return [make("h2", {}, heading), make("div", { class: "card" }, runs.filter(run => run.parent === null).map(run => make("div", {},
    make("p", {}, badge(run.verdict), runLink(run.number, run.point)),
    run.deeper.length > 0 && [matrix(run), make("p", { class: "soft" },
      `Each cell opens its run. ${legend} A number counts the deeper runs that end worse.`)])))];
}

const isStudy = report.expectations.length > 0;
document.title = `indoubt: ${report.title}`;
fill("summary",
  make("p", { class: "soft" }, `indoubt · ${report.title}`),
  make("h1", {}, report.headline),
  make("p", { class: "soft" }, report.coverage),
  !isStudy && make("p", {}, Object.entries(report.verdicts).filter(([, count]) => count).map(([verdict, count]) => badge(verdict, `${count} ${named(verdict)}`))));
fill("matrix", ...isStudy ? report.expectations.map(expectationsTable) : faultMatrix());
fill("list", !isStudy && runs.length > 1 && runList());
fill("findings", report.findings.length > 0 && make("h2", {}, "Findings"), report.findings.map(findingCard));
fill("remarks", report.remarks.length + report.notes.length > 0 && make("h2", {}, "Remarks"), report.remarks.map(remarkCard),
  report.notes.length > 0 && make("div", { class: "card" }, report.notes.map(text => make("pre", {}, text))));
addEventListener("hashchange", openRun);
openRun();
