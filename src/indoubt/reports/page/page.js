"use strict";
const report = JSON.parse(document.getElementById("data").textContent);
const MARKS = { recovered: "✓", contained_failure: "■", unrecoverable: "✗", inconclusive: "?" };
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
const brokenBelow = run => run.deeper.reduce((sum, each) => sum + (each.verdict === "unrecoverable") + brokenBelow(each), 0);

function cell(run) {
  if (!run) return make("td", {});
  const hidden = run.verdict === "unrecoverable" ? 0 : brokenBelow(run);
  const label = `${run.strike} at ${run.point}: ${named(run.verdict)}` + (hidden ? `; ${hidden} deeper runs break a rule` : "");
  const link = { class: `cell ${run.verdict}`, href: `#run-${run.number}`, "aria-label": label, title: label };
  return make("td", {}, make("a", link, MARKS[run.verdict], hidden > 0 && make("small", {}, ` ${hidden}✗`)));
}

function matrix(parent) {
  const [points, strikes] = ["point", "strike"].map(name => [...new Set(parent.deeper.map(run => run[name]))]);
  const found = new Map(parent.deeper.map(run => [`${run.point}\n${run.strike}`, run]));
  const head = make("tr", {}, make("td", {}), strikes.map(strike => make("th", { scope: "col" }, strike)));
  const rows = points.map(point =>
    make("tr", {}, make("th", { scope: "row" }, point), strikes.map(strike => cell(found.get(`${point}\n${strike}`)))));
  return make("div", { class: "scroll" }, make("table", {}, make("thead", {}, head), make("tbody", {}, rows)));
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
    make("p", { class: "soft" }, "Open an event for its record. ", make("span", { class: "doubt key" }, "Shaded"), " is the window of doubt."),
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
    make("p", { class: "soft" }, `Seen in ${seen} ${seen === 1 ? "run" : "runs"}. `, make("a", { href: `#run-${run}` }, "Open the smallest")),
    make("ol", { class: "story" }, story.map(([actor, words, isBroken]) =>
      make("li", { class: isBroken ? "broken" : "" }, make("b", {}, actor), words, isBroken && " ✗ breaks the rule"))),
    site && make("p", {}, make("strong", {}, "Where "), make("code", {}, site)),
    make("p", {}, make("strong", {}, "Fix "), advice),
    parts.map(part => part.startsWith("\n") ? make("pre", {}, part.replaceAll("\n  ", "\n").slice(1)) : make("p", {}, part)),
    notes.map(text => make("pre", {}, text)),
    replay && [make("p", {}, make("strong", {}, "Replay")), make("pre", {}, replay)]);
}

document.title = `indoubt: ${report.title}`;
fill("summary",
  make("p", { class: "soft" }, `indoubt · ${report.title}`),
  make("h1", {}, report.headline),
  make("p", { class: "soft" }, report.coverage),
  make("p", {}, Object.entries(report.verdicts).filter(([, count]) => count).map(([verdict, count]) => badge(verdict, `${count} ${named(verdict)}`))));
fill("matrix",
  make("h2", {}, runs.some(run => run.deeper.length) ? "Every fault at every point" : "Runs"),
  make("div", { class: "card" }, runs.filter(run => run.parent === null).map(run => make("div", {},
    make("p", {}, badge(run.verdict), make("a", { href: `#run-${run.number}` }, run.point)),
    run.deeper.length > 0 && [matrix(run), make("p", { class: "soft" },
      "Each cell opens its run. ✓ recovered, ■ stopped safely, ✗ broke a rule, ? inconclusive. A number counts deeper runs that break one.")]))));
fill("findings", report.findings.length > 0 && make("h2", {}, "Findings"), report.findings.map(findingCard));
fill("remarks", report.remarks.length > 0 && [make("h2", {}, "Remarks"), make("div", { class: "card" }, report.remarks.map(text => make("pre", {}, text)))]);
addEventListener("hashchange", openRun);
openRun();
