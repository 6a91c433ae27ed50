// Ties the page together. All that it shows follows from its address, so any view and any step can be linked to.
"use strict";

const REFRESH_MS = 3000; // while a run is still training
const WAIT_MS = 60; // between requests for more of an episode that is being drawn, or of a log that is being read
const byId = (id) => document.getElementById(id);
const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

let runs = [];
let view = null;
let films = [];
const overviews = new Map();
const player = new Player(byId("player"), (step) => go({ step }, { isAside: true }));
const curves = new Curves(byId("curves"), (kind, first, last) =>
  go({ kind, sort: "return", order: "ascending", first: 0, filters: { step: [first, last] } }),
);
const episodes = new Episodes(
  byId("episodes"),
  (changes) => go({ first: 0, ...changes }),
  (episode, isBeside) => play([...view.play.slice(0, +isBeside), `${view.run}/${episode}`]),
);

// The server and the address

async function ask(what, query = {}) {
  const response = await fetch(`api/${what}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error("The server does not answer. Is marl browse still running?");
  });
  if (response.ok) return response;
  throw new Error(response.status === 400 ? (await response.json()).error : `The server failed: ${response.statusText}.`);
}

const data = async (what, query) => (await ask(what, query)).json();

function viewInAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const count = (name) => Math.max(0, parseInt(given.get(name)) || 0);
  let filters = {};
  try {
    filters = { ...JSON.parse(given.get("filters")) };
  } catch {
    // A link that was cut short still opens, without its filters.
  }
  return {
    run: given.get("run") ?? runs[0],
    kind: given.get("kind") ?? "training",
    sort: given.get("sort") ?? "episode",
    order: given.get("order") ?? "descending",
    filters,
    first: count("first"),
    play: given.getAll("play").slice(0, 2),
    step: count("step"),
  };
}

function tableQuery({ run, kind, sort, order, filters, first }) {
  return { run, kind, sort, order, filters: JSON.stringify(filters), first };
}

// A change that `isAside` is already on the screen, and is not worth a place in the browser's history.
function go(changes, { isAside = false } = {}) {
  const next = { ...view, ...changes };
  const query = new URLSearchParams(tableQuery(next));
  for (const name of next.play) query.append("play", name);
  query.set("step", next.step);
  if (isAside) {
    view = next;
    history.replaceState(null, "", `#${query}`);
  } else {
    history.pushState(null, "", `#${query}`);
    follow();
  }
}

function follow() {
  const before = view;
  view = viewInAddress();
  byId("run").value = view.run;
  if (JSON.stringify(view.play) !== JSON.stringify(before?.play)) openFilms();
  else if (view.step !== before.step) player.seek(view.step);
  if (view.run !== before?.run) showRun();
  showEpisodes();
}

// The run

async function showRun() {
  const { run } = view;
  try {
    const overview = await data("overview", { run });
    if (run !== view.run) return;
    const isNew = curves.overview !== overviews.get(run) || JSON.stringify(overview) !== JSON.stringify(curves.overview);
    if (isNew) {
      overviews.set(run, overview);
      curves.show(overview);
    }
    document.title = `${run} · marl`;
    fill(byId("about"), overview.about);
    fill(byId("status"), `${overview.is_finished ? "finished" : "not finished"} at step ${number(overview.steps.at(-1) ?? 0)}`);
    fill(byId("problems"), notices(overview.problems));
  } catch (error) {
    fill(byId("problems"), notices([error.message]));
  }
}

let shownPage = "";
let isPartial = false; // the server reads more of a long log with each request

async function showEpisodes() {
  const query = tableQuery(view);
  try {
    const page = await data("episodes", query);
    isPartial = page.is_partial;
    const wanted = JSON.stringify([page, query, view.play]);
    if (JSON.stringify(query) === JSON.stringify(tableQuery(view)) && wanted !== shownPage) {
      shownPage = wanted;
      episodes.show(page, view, view.play);
    }
  } catch (error) {
    shownPage = "";
    isPartial = false;
    fill(byId("episodes"), notices([error.message]));
  }
}

// The player

function play(names) {
  go({ play: names, step: 0 });
  if (names.length > 0) {
    player.toggle();
    scrollTo({ top: 0 });
  }
}

function openFilms() {
  films = view.play.map((name) => films.find((film) => film.name === name && !film.problem) ?? { name, scenes: [] });
  player.open(films, view.step, toolsFor);
  for (const film of films) film.loading ??= load(film);
}

async function load(film) {
  while (!film.is_over && films.includes(film)) {
    const part = await data("scenes", { play: film.name, first: film.scenes.length }).catch((error) => ({
      scenes: [],
      is_over: true,
      problem: error.message,
    }));
    Object.assign(film, part, { about: part.about ?? film.about, scenes: film.scenes.concat(part.scenes) });
    player.show();
    await pause(WAIT_MS);
  }
}

function toolsFor(film) {
  const others = view.play.filter((name) => name !== film.name);
  const stem = film.name.replace(/\W+/g, "_");
  const busy = (label, work) => element("button", { onclick: (event) => whileBusy(event.target, work) }, label);
  return [
    checkpointMenu("Beside it, on its seed…", (name) => film.about && play([film.name, `${name}@${film.about.seed}`])),
    busy("Copy link", () => {
      player.seek(player.step);
      return navigator.clipboard.writeText(location.href);
    }),
    busy("GIF", () => download("gif", [film.name], `${stem}.gif`)),
    busy("HTML", () => download("html", view.play, `${stem}.html`)),
    element("button", { ariaLabel: "Close", onclick: () => go({ play: others, step: 0 }) }, "✕"),
  ];
}

// Every run's checkpoints, as RUN/CHECKPOINT.
function checkpointMenu(label, onChoose) {
  const select = menu(label, [["", label]], "", onChoose);
  for (const run of runs) {
    const group = select.appendChild(element("optgroup", { label: run }));
    checkpointsOf(run).then((names) => fill(group, names.map((name) => element("option", { value: `${run}/${name}` }, name))));
  }
  return select;
}

async function checkpointsOf(run) {
  const overview = overviews.get(run) ?? (await data("overview", { run }).catch(() => ({ checkpoints: [] })));
  return overview.checkpoints;
}

async function whileBusy(button, work) {
  button.disabled = true;
  await work().catch((error) => fill(byId("problems"), notices([error.message])));
  button.disabled = false;
}

async function download(what, names, fileName) {
  const response = await ask(what, names.map((name) => ["play", name]));
  const href = URL.createObjectURL(await response.blob());
  element("a", { href, download: fileName }).click();
  URL.revokeObjectURL(href);
}

async function start() {
  runs = await data("runs");
  fill(byId("run"), runs.map((run) => element("option", { value: run }, run)));
  byId("run").onchange = (event) => go({ run: event.target.value, filters: {}, first: 0 });
  const playing = checkpointMenu("Play a checkpoint…", (name) => {
    playing.value = "";
    play([`${name}@0`]);
  });
  byId("status").before(playing);
  addEventListener("popstate", follow);
  follow();
  while (true) {
    await pause(isPartial ? WAIT_MS : REFRESH_MS);
    const isTyping = document.activeElement.matches("#finder input, #finder select");
    if (isTyping) continue;
    if (isPartial) await showEpisodes();
    else if (!overviews.get(view.run)?.is_finished) await Promise.all([showRun(), showEpisodes()]);
  }
}

start().catch((error) => fill(byId("problems"), notices([error.message])));
