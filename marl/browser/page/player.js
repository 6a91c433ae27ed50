// Plays one episode, or two side by side, under one set of controls.
"use strict";

const SPEEDS = [0.25, 0.5, 1, 2, 4];
const FIRST_SHOWN = 3; // of the agents that are there, whose rounds are open at first
const KEYS = "Space plays or pauses. ← and → take a step, or ten with Shift. Home and End go to the ends. + and - change the speed.";

// One episode's picture, rewards and agents. Its `film` fills up as the scenes arrive.
class Screen {
  constructor(film, tools, onSeek) {
    this.film = film;
    this.chosen = null; // the seats whose rounds are open, once the user has said
    this.facts = element("span.facts");
    this.notices = element("div");
    this.picture = element("img", { alt: "The environment at this step" });
    this.rewards = element("canvas.rewards", { title: "Each step's reward. A click goes there." });
    this.rewards.onclick = (event) => onSeek(Math.ceil((event.offsetX / this.rewards.clientWidth) * film.about.length));
    this.info = element("div");
    this.table = element(".agents");
    this.cards = element(".cards");
    this.stage = element(
      ".stage",
      element("div", this.picture, this.rewards, this.info),
      element("div", this.table, this.cards),
    );
    const heading = element(".heading", element("h2", film.name.replace("/", " · ")), this.facts, element(".tools", tools));
    this.root = element(".screen", heading, this.notices, this.stage);
  }

  show(step) {
    const { about, scenes, remark, problem } = this.film;
    const at = Math.min(step, scenes.length - 1);
    const scene = scenes[at];
    const isUnheard = about && !about.has_negotiation;
    fill(this.notices, notices([problem, remark, isUnheard && "Its negotiation was not kept. A checkpoint on its seed shows one."]));
    this.stage.hidden = !scene;
    if (!scene) {
      fill(this.facts, !problem && "Starting the environment…");
      return;
    }
    const summary = [`return ${number(about.return)}`, `length ${number(about.length)}`, about.end, `seed ${about.seed}`];
    fill(this.facts, summary.filter(Boolean).join(" · "));
    this.picture.hidden = !scene.picture;
    if (scene.picture) this.picture.src = scene.picture;
    this.drawRewards(at);
    fill(this.info, infoList({ "return so far": number(scene.score), ...scene.info }));

    const present = [...about.agents.keys()].filter((seat) => scene.agents?.[seat]);
    const shown = this.chosen ?? new Set(present.slice(0, FIRST_SHOWN));
    const toggle = (seat) => {
      if (!shown.delete(seat)) shown.add(seat);
      this.chosen = shown;
      this.show(step);
    };
    fill(this.table, agentTable(about.agents, scene, shown, toggle));
    const seats = present.filter((seat) => shown.has(seat));
    fill(this.cards, seats.map((seat) => agentCard(about.agents[seat], scene.agents[seat])));
  }

  drawRewards(at) {
    const { about, scenes } = this.film;
    const canvas = this.rewards;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    const rewards = scenes.slice(1).map((scene) => scene.reward);
    // By their square roots, so that one great loss does not flatten all the rest.
    const heights = rewards.map((reward) => Math.sign(reward) * Math.sqrt(Math.abs(reward)));
    const top = heights.reduce((a, b) => Math.max(a, b), 0);
    const span = top - heights.reduce((a, b) => Math.min(a, b), 0) || 1;
    const pitch = canvas.width / about.length;
    const colour = (name) => getComputedStyle(canvas).getPropertyValue(name);
    const [gain, loss] = [colour("--good"), colour("--bad")];
    pen.fillStyle = colour("--mark");
    pen.fillRect((at - 1) * pitch, 0, Math.max(pitch, 2), canvas.height);
    heights.forEach((height, step) => {
      pen.fillStyle = height < 0 ? loss : gain;
      const width = Math.max(pitch - (pitch > 4), 1.5);
      pen.fillRect(Math.min(step * pitch, canvas.width - width), (top / span) * canvas.height, width, (-height / span) * canvas.height);
    });
  }
}

class Player {
  // `onRest` is told each step at which it stands still.
  constructor(root, onRest) {
    this.root = root;
    this.onRest = onRest;
    this.screens = [];
    this.step = 0;
    this.speed = 1;
    this.timer = null;
    this.button = element("button.play", { onclick: () => this.toggle() });
    this.slider = element("input", { type: "range", min: 0, ariaLabel: "Step" });
    this.slider.oninput = () => this.seek(this.slider.valueAsNumber);
    this.counter = element("output");
    this.speeds = menu("Speed", SPEEDS.map((speed) => [speed, `${speed}×`]), 1, (speed) => (this.speed = +speed));
    this.controls = element(
      ".controls",
      { title: KEYS },
      element("button", { ariaLabel: "Step back", onclick: () => this.seek(this.step - 1) }, "‹"),
      this.button,
      element("button", { ariaLabel: "Step on", onclick: () => this.seek(this.step + 1) }, "›"),
      this.slider,
      this.counter,
      this.speeds,
    );
    addEventListener("keydown", (event) => this.onKey(event));
    addEventListener("resize", () => this.show());
  }

  get length() {
    return Math.max(0, ...this.screens.map(({ film }) => (film.is_over ? film.scenes.length - 1 : (film.about?.length ?? 0))));
  }

  get isLoading() {
    return this.screens.some(({ film }) => !film.is_over);
  }

  // `toolsFor(film)` gives the buttons in a screen's heading.
  open(films, step, toolsFor = () => []) {
    this.stop();
    this.step = step;
    this.screens = films.map((film) => new Screen(film, toolsFor(film), (to) => this.seek(to)));
    this.root.hidden = films.length === 0;
    fill(this.root, this.controls, element(".screens", this.screens.map((screen) => screen.root)));
    this.show();
  }

  show() {
    if (!this.isLoading) this.step = Math.min(this.step, this.length);
    this.slider.max = this.length;
    this.slider.value = this.step;
    fill(this.counter, `step ${this.step} of ${this.length}`);
    fill(this.button, this.timer ? "Pause" : "Play");
    for (const screen of this.screens) screen.show(this.step);
  }

  seek(step) {
    this.stop();
    this.step = Math.max(0, Math.min(step, this.length));
    this.show();
    this.onRest(this.step);
  }

  toggle() {
    if (this.timer) return this.seek(this.step);
    if (this.step >= this.length) this.step = 0;
    let due = 0; // steps
    let before = performance.now();
    const tick = () => {
      const now = performance.now();
      due += ((now - before) / 1000) * this.speed * (this.screens[0].film.about?.fps ?? 0);
      before = now;
      const arrived = this.screens.map(({ film }) => (film.is_over ? this.length : film.scenes.length - 1));
      const step = Math.max(this.step, Math.min(this.step + Math.floor(due), ...arrived));
      due %= 1;
      if (step >= this.length && !this.isLoading) return this.seek(step);
      this.timer = requestAnimationFrame(tick);
      if (step > this.step) {
        this.step = step;
        this.show();
      }
    };
    this.timer = requestAnimationFrame(tick);
    this.show();
  }

  stop() {
    cancelAnimationFrame(this.timer);
    this.timer = null;
  }

  changeSpeed(by) {
    this.speed = SPEEDS[SPEEDS.indexOf(this.speed) + by] ?? this.speed;
    this.speeds.value = this.speed;
  }

  onKey(event) {
    const isTyping = event.target.matches("select, input:not([type=range])");
    if (isTyping || this.root.hidden || event.ctrlKey || event.metaKey || event.altKey) return;
    const stride = event.shiftKey ? 10 : 1;
    const action = {
      " ": () => this.toggle(),
      ArrowLeft: () => this.seek(this.step - stride),
      ArrowRight: () => this.seek(this.step + stride),
      Home: () => this.seek(0),
      End: () => this.seek(this.length),
      "+": () => this.changeSpeed(1),
      "-": () => this.changeSpeed(-1),
    }[event.key];
    if (action) {
      event.preventDefault();
      action();
    }
  }
}
