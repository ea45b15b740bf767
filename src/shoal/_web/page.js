// Draws what view.py sends. Names come from the user's program, so they enter the page only as text nodes.
"use strict";

const REFRESH_MS = 1000;
const LARGE = 64; // ranks: past this the grid's cells are small, and have no number
const STACKS_SHOWN = 50;
const ROW_GAP = 4, AXIS = 22, NAMES = 84; // of the timeline, in pixels

const $ = (id) => document.getElementById(id);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
let seen = { live: true, jobs: [] };
let chosen = null; // the id of the job that the user picked
let job = null;
let callAt = () => null; // describes the timeline's call at a point
let pointer = {}; // its last move
let opened = 0; // counts the times that the details were opened, so that a late answer is dropped

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child != null));
  return node;
}

// Leaves a part alone while its data stays the same, which keeps the focus and the selection in it.
function update(id, data, draw) {
  const key = JSON.stringify(data);
  if ($(id).drawnFrom !== key) $(id).replaceChildren(...draw(data));
  $(id).drawnFrom = key;
}

async function ask(path) {
  const reply = await fetch(path + location.search);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

async function refresh() {
  try {
    seen = await ask("jobs");
  } catch {
    say("ended", "This page is out of date: its server has stopped, or has a new address.");
    return setTimeout(refresh, 3 * REFRESH_MS);
  }
  if (seen.live) setTimeout(refresh, REFRESH_MS);
  draw();
}

function say(state, text) {
  $("verdict").className = state;
  update("health", text, () => [text]);
  document.title = `${state} · shoal`;
}

function draw() {
  job = seen.jobs.find((each) => each.id === chosen) ?? seen.jobs[0];
  $("job").hidden = !job;
  $("error").hidden = !job?.error;
  update("jobs", seen.jobs.length > 1 ? seen.jobs.map((each) => [each.id, each.health.state, each === job]) : [], (tabs) =>
    tabs.map(([id, state, current]) =>
      element("button", { ariaCurrent: current || null, onclick: () => { chosen = id; draw(); } }, dot(state), `job ${id}`)));
  if (!job) $("about").textContent = "";
  if (!job) return say("ended", "No job of yours uses shoal on this host; one will appear here when it starts.");

  say(job.health.state, job.health.text);
  const hosts = new Set(job.ranks.map((rank) => rank.host)).size;
  const when = !seen.live ? "from a trace" : job.ended ? "ended" : `live, ${new Date().toLocaleTimeString()}`;
  const about = [`job ${job.id}`, `${count(job.ranks.length, "rank")} on ${count(hosts, "host")}`, when, job.command];
  $("about").textContent = about.filter(Boolean).join("  ·  ");
  update("error", job.error, (error) => (error ? [(error.kind && `${error.kind}: `) + error.text] : []));
  $("job").className = job.ranks.length > LARGE ? "large" : "";
  $("all-stacks").hidden = !hasStacks();
  drawRanks();
  update("waits", job.waits, drawWaits);
  drawTimeline();
  showTip();
  update("shares", job.time, (time) => [
    element("p", {}, time?.text ?? "No rank has finished a call."), time?.shares ? bar(time.shares) : ""]);
  update("lines", job.time?.lines ?? [], (lines) => lines.map((line) =>
    element("tr", {}, ...[...line.cells, bar(line.shares)].map((cell) => element("td", {}, cell)))));
}

const hasStacks = () => seen.live && !job.ended;
const dot = (state) => element("i", { className: state });

function bar(shares) {
  const parts = ["transfer", "waiting"].map((className) => element("span", { className }));
  parts.forEach((part, index) => { part.style.width = `${100 * shares[index]}%`; });
  return element("div", { className: "bar" }, ...parts);
}

function groupBy(items, keyOf) {
  const groups = new Map();
  items.forEach((item, place) => groups.set(keyOf(item), groups.get(keyOf(item)) ?? []).get(keyOf(item)).push(place));
  return [...groups];
}

function drawRanks() {
  const states = groupBy(job.ranks, (rank) => rank.state).map(([state, places]) => [state, `${places.length} ${state}`]);
  if (job.ranks.some((rank) => rank.blamed)) states.push(["blamed", "look here first"]);
  update("states", states.sort(), () => states.map(([state, text]) => element("span", {}, dot(state), text)));
  update("hosts", job.ranks.map((rank) => [rank.host, rank.name]), () =>
    groupBy(job.ranks, (rank) => rank.host).map(([host, places]) =>
      element("div", { className: "host" }, element("small", { title: host }, host), element("div", {}, ...places.map((place) =>
        element("button", { place, onclick: () => showDetails(place) }, job.ranks[place].name.replace(/^rank /, "")))))));
  for (const cell of $("hosts").querySelectorAll("button")) {
    const rank = job.ranks[cell.place];
    cell.className = `cell ${rank.state}${rank.blamed ? " blamed" : ""}`;
    cell.ariaLabel = `${rank.name}: ${rank.state}`;
  }
}

function describe(rank) {
  const state = `${rank.name} (pid ${rank.pid} on ${rank.host}): ${rank.state}${rank.since ? ` for ${rank.since}` : ""}`;
  return [state, rank.call && `${rank.call} at ${rank.line}`, rank.detail].filter(Boolean);
}

function drawWaits({ shown, more }) {
  const chip = (place, state, ...text) =>
    element("button", { className: `chip ${state ?? ""}`, onclick: () => place === null || showDetails(place) }, ...text);
  const rows = shown.map((wait) => element("div", { className: "wait" },
    chip(wait.place, "waiting", wait.who, element("small", {}, wait.since)),
    element("div", { className: `arrow ${wait.in_cycle ? "stuck" : ""}` },
      element("code", { title: wait.line }, wait.line), element("hr"), element("span", { title: wait.call }, wait.call)),
    chip(wait.whom_place, wait.whom_state, wait.whom, element("small", {}, wait.whom_state ?? ""))));
  const note = more ? `And ${count(more, "other wait")}.` : rows.length ? "" : "No rank waits for another to arrive.";
  return [...rows, element("p", { className: "note" }, note)];
}

function duration(seconds) {
  const [unit, length] = seconds >= 120 ? ["min", 60] : seconds >= 1 ? ["s", 1] : seconds >= 1e-3 ? ["ms", 1e-3] : ["µs", 1e-6];
  return `${Number((seconds / length).toPrecision(3))} ${unit}`;
}

function drawTimeline() {
  const { rows, labels, of } = job.timeline, canvas = $("timeline");
  $("timeline-note").textContent = !rows.length ? "No rank has made a call."
    : rows.length < of ? `${rows.length} of ${count(of, "rank")}: those to look at first, and an even sample.` : "";
  canvas.hidden = !rows.length;
  if (!rows.length) return;

  const pitch = rows.length > 8 ? 17 : 22, height = rows.length * pitch + AXIS, width = canvas.clientWidth;
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
  const paint = (name) => { pen.fillStyle = style.getPropertyValue(`--${name}`); };
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.textBaseline = "middle";

  const span = Math.max(1e-6, ...rows.map(({ calls }) => -(calls.at(-$("depth").value) ?? calls[0])[0]));
  const xOf = (time) => NAMES + Math.max(0, 1 + time / span) * (width - NAMES - 2);
  rows.forEach(({ place, calls }, index) => {
    const rank = job.ranks[place], y = index * pitch;
    const fill = (tone, from, to, least) => {
      paint(tone);
      pen.fillRect(xOf(from), y, Math.max(least, xOf(to) - xOf(from)), pitch - ROW_GAP);
    };
    paint(rank.blamed ? "ink" : "faint");
    pen.font = `${rank.blamed ? "bold " : ""}12px ${style.fontFamily}`;
    pen.fillText(rank.name.length > 11 ? `${rank.name.slice(0, 10)}…` : rank.name, 0, y + (pitch - ROW_GAP) / 2, NAMES - 6);
    fill("track", -span, 0, 0);
    const inView = calls.filter(([start, seconds]) => start + seconds >= -span);
    for (const [start, , waited] of inView) fill("waiting", start, start + waited, 0);
    for (const [start, seconds, waited, state] of inView) fill(state === "done" ? "transfer" : state, start + waited, start + seconds, 1.5);
  });

  const decade = 10 ** Math.floor(Math.log10(span / 2));
  const step = [1, 2, 5].map((factor) => factor * decade).find((each) => span / each <= width / 120) ?? 10 * decade;
  pen.font = `11px ${style.fontFamily}`;
  paint("faint");
  for (let tick = 0; tick * step < 0.97 * span; tick++) {
    pen.textAlign = tick ? "center" : "right";
    pen.fillRect(xOf(-tick * step), height - AXIS - 2, 1, 5);
    pen.fillText(tick ? `−${duration(tick * step)}` : "latest", xOf(-tick * step), height - 9);
  }

  callAt = (x, y) => {
    const row = rows[Math.floor(y / pitch)];
    const call = x >= NAMES && row?.calls.findLast(([start, seconds]) => xOf(start) - 2 <= x && x <= xOf(start + seconds) + 3);
    if (!call) return null;
    const [, seconds, waited, state, label] = call;
    const time = seconds ? `: ${duration(seconds)}${waited ? `, with ${duration(waited)} of waiting` : ""}` : "";
    return [...labels[label], `${state}${time}`];
  };
}

// Of one rank, or with no place, of all.
async function showDetails(place) {
  const rank = job.ranks[place], id = job.id, turn = ++opened;
  const status = element("p", { className: "note" }, hasStacks() ? "Asking for the stacks…" : "Only a running job has stacks.");
  $("details-title").textContent = rank?.name ?? "All stacks";
  $("details-body").replaceChildren(...(rank ? describe(rank) : []).map((text) => element("p", {}, text)), status);
  $("details").showModal();
  if (!hasStacks()) return;
  const all = (await ask("stacks").catch(() => ({})))[id] ?? [];
  if (turn !== opened) return;
  // The main threads first, and the rarest stacks, which are likeliest to show the fault.
  const stacks = all.filter((each) => !rank || each.ranks.includes(place))
    .sort((a, b) => (b.thread === "MainThread") - (a.thread === "MainThread") || a.ranks.length - b.ranks.length);
  const frame = ([text, isUsers]) => element(isUsers ? "strong" : "span", {}, text);
  status.before(...stacks.slice(0, STACKS_SHOWN).flatMap((each) =>
    [element("h3", {}, `${each.who} · ${each.thread}`), element("pre", {}, ...each.frames.map(frame))]));
  status.textContent = !stacks.length ? "No stack: it does not answer."
    : stacks.length > STACKS_SHOWN ? `And ${count(stacks.length - STACKS_SHOWN, "more stack")}.` : "";
}

function showTip() {
  const { target, clientX, clientY, offsetX, offsetY } = pointer;
  const rank = job?.ranks[target?.place];
  const lines = target === $("timeline") ? callAt(offsetX, offsetY) : rank && describe(rank);
  $("tip").hidden = !lines;
  if (!lines) return;
  $("tip").textContent = lines.join("\n");
  $("tip").style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - 480))}px`;
  $("tip").style.top = `${clientY + 16}px`;
}

$("all-stacks").onclick = () => showDetails(undefined);
$("depth").onchange = window.onresize = () => job && drawTimeline();
document.onmousemove = document.documentElement.onmouseleave = (event) => { pointer = event; showTip(); };
refresh();
