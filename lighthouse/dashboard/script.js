"use strict";
// Names come from users, so they are only ever set as text.

const POLL_MS = 1000, SMOOTHING_SECONDS = 4;
const TONES = {
  good: ["training", "heal"],
  busy: ["healing", "joining", "spare", "join"],
  warn: ["waiting", "regrouping", "leaving", "barred", "discard", "wait"],
  bad: ["silent", "gone", "failure", "divergence", "fallback"],
};
const DEPARTED = ["gone", "left", "finished"];

const $ = id => document.getElementById(id);
const toneOf = word => Object.keys(TONES).find(tone => TONES[tone].includes(word)) ?? "plain";
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const living = job => job.replicas.filter(replica => !DEPARTED.includes(replica.state));
let jobs = [], chosen = null, timer = 0, noticeUntil = 0;

function duration(ms) {
  if (ms < 1000) return `${ms} ms`;
  if (ms < 90e3) return `${(ms / 1e3).toFixed(1)} s`;
  return ms < 90 * 60e3 ? `${Math.round(ms / 60e3)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

function put(element, text, word) {
  if (element.textContent !== String(text)) element.textContent = text;
  if (word) element.dataset.tone = toneOf(word);
}

// Rows are kept and filled again, so that focus and selections survive a refresh.
function fill(parent, template, items, show) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append($(template).content.firstElementChild.cloneNode(true));
  items.forEach((item, index) => show(parent.children[index], item));
}

// A header holds bytes, and the token is UTF-8.
function request(path, method) {
  const token = String.fromCharCode(...new TextEncoder().encode(sessionStorage.token ?? ""));
  return fetch(path, {method, headers: {Authorization: `Bearer ${token}`}, signal: AbortSignal.timeout(5000)});
}

async function act(action, job, replica) {
  const effect = action === "kill" ? "It stops at once." : "It leaves after its step.";
  if (!confirm(`${action === "kill" ? "Kill" : "Drain"} ${replica.name} of ${job.name}? ${effect}`)) return;
  const query = new URLSearchParams({job: job.name, replica: replica.name});
  const problem = await request(`${action}?${query}`, "POST").then(reply => reply.ok ? "" : reply.text(), String);
  put($("notice"), problem);
  noticeUntil = problem ? Date.now() + 8000 : 0;
  refresh();
}

function showChart(job) {
  const steps = job.recent_steps, seconds = Math.max(steps.length - 2, 10);
  const rates = steps.slice(1).map((step, index) => {
    const from = Math.max(0, index + 1 - SMOOTHING_SECONDS);
    return (step - steps[from]) / (index + 1 - from);
  });
  const top = Math.max(...rates, 1e-9), x = ago => 1000 * (1 - ago / seconds);
  const points = rates.map((rate, index) => `${x(rates.length - 1 - index)},${99 - 88 * rate / top}`).join("L");
  $("line").setAttribute("d", points && `M${points}`);
  $("area").setAttribute("d", points && `M${x(rates.length - 1)},100L${points}L1000,100Z`);
  put($("scale"), top > 1e-9 ? `peak ${Number(top.toPrecision(3))} a second` : "");
  put($("span"), `${seconds} s ago`);
  $("marks").replaceChildren(...job.events.filter(event => toneOf(event.kind) !== "plain").map(event => {
    const mark = document.createElementNS($("chart").namespaceURI, "line"), at = x(event.age_ms / 1000);
    Object.entries({x1: at, x2: at, y1: 0, y2: 100}).forEach(pair => mark.setAttribute(...pair));
    mark.dataset.tone = toneOf(event.kind);
    return mark;
  }));
}

function showReplica(job, row, replica) {
  const [name, state, step, compute, heard] = row.cells, [drain, kill] = row.querySelectorAll("button");
  put(name, replica.ranks > 1 ? `${replica.name} (${replica.ranks} ranks)` : replica.name);
  put(state.firstElementChild, replica.state, replica.state);
  put(step, replica.step.toLocaleString());
  put(compute, replica.step_ms ? duration(replica.step_ms) : "");
  put(heard, `${duration(replica.heartbeat_age_ms)} ago`);
  kill.disabled = DEPARTED.includes(replica.state);
  drain.disabled = kill.disabled || job.protocol === "torchft";
  drain.onclick = () => act("drain", job, replica);
  kill.onclick = () => act("kill", job, replica);
}

function showJob(job) {
  put($("name"), job.name);
  put($("state"), job.state, job.state);
  put($("waiting"), `Waiting for ${job.waiting_for}`);
  $("waiting").hidden = !job.waiting_for || job.state === "training";
  put($("step"), job.step.toLocaleString());
  put($("rate"), Number(job.steps_per_second.toPrecision(3)));
  put($("lost"), duration(job.lost_ms));
  put($("failures"), job.counts.failure);
  put($("discards"), `${plural(job.counts.discard, "step")} discarded`);
  put($("slowest"), job.slowest || "–");
  put($("count"), `${living(job).length} alive, ${job.min_replicas} needed`);
  showChart(job);
  const replicas = [...living(job), ...job.replicas.filter(replica => DEPARTED.includes(replica.state))];
  fill($("replicas"), "replica-row", replicas, (row, replica) => showReplica(job, row, replica));
  fill($("events"), "event-row", [...job.events].reverse(), (row, event) => {
    put(row.children[0], "", event.kind);
    put(row.children[1], event.text);
    put(row.children[2], `${duration(event.age_ms)} ago`);
  });
}

function show() {
  const keyOf = job => `${jobs.filter(other => other.name === job.name).reverse().indexOf(job)} ${job.name}`;
  const current = jobs.find(job => keyOf(job) === chosen) ?? jobs.find(job => living(job).length) ?? jobs[0];
  fill($("jobs"), "job-row", jobs, (row, job) => {
    put(row.children[0], "", job.state);
    put(row.children[1], job.name);
    put(row.children[2], `${job.state}, ${plural(living(job).length, "replica")}`);
    row.ariaCurrent = job === current;
    row.onclick = () => { chosen = keyOf(job); show(); };
  });
  $("none").hidden = Boolean(current);
  $("job").hidden = !current;
  if (current) showJob(current);
}

async function refresh() {
  let problem = "";
  try {
    const reply = await request("status");
    $("login").hidden = reply.status !== 401;
    $("app").hidden = reply.status === 401;
    if (reply.status === 401) return put($("notice"), sessionStorage.token ? "The token is wrong." : "");
    jobs = (await reply.json()).jobs;
    show();
  } catch {
    problem = "The lighthouse does not answer. This is what it said last.";
  }
  if (problem || Date.now() > noticeUntil) put($("notice"), problem);
  clearTimeout(timer);
  timer = setTimeout(refresh, POLL_MS);
}

$("login").onsubmit = event => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
  refresh();
};
refresh();
