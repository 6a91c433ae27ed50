// A run's curves. A click on one, or a drag across it, picks the episodes there.
"use strict";

const CHART_HEIGHT = 190;
const SECOND_METRIC = "episode_length";

class Curves {
  // `onPick(kind, first, last)` is given a kind of episode, and a range of steps.
  constructor(root, onPick) {
    this.root = root;
    this.onPick = onPick;
    this.metrics = ["return", SECOND_METRIC];
    this.charts = [];
    let width = 0;
    new ResizeObserver(() => {
      if (this.overview && width !== (width = root.clientWidth)) this.show(this.overview);
    }).observe(root);
  }

  show(overview) {
    this.overview = overview;
    for (const chart of this.charts) chart.destroy();
    const names = [...new Set(Object.keys(overview.curves).map((name) => name.replace(/^eval_/, "")))].sort();
    const figures = this.metrics.map((metric, place) => {
      const choose = (name) => {
        this.metrics[place] = name;
        this.show(this.overview);
      };
      return element("figure", menu("Metric", names, metric, choose));
    });
    const hint = "Click a dip, or drag across some steps, to list the episodes there.";
    fill(this.root, names.length ? [figures, element("small", hint)] : element("p", "There are no curves yet."));
    this.charts = names.length ? figures.map((figure, place) => this.chart(figure, this.metrics[place])) : [];
  }

  chart(figure, metric) {
    const { steps, curves } = this.overview;
    const colour = (name) => getComputedStyle(figure).getPropertyValue(name);
    const lines = [
      { label: "training", values: curves[metric], stroke: colour("--low"), points: { show: steps.length < 30 } },
      { label: "evaluation", values: curves[`eval_${metric}`], stroke: colour("--high"), points: { show: true, size: 7 } },
    ].filter((line) => line.values);
    const axis = { stroke: colour("--faint"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
    const compact = (_, ticks) => ticks.map((tick) => tick.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 }));
    const common = { width: 2, spanGaps: true, value: (_, y) => number(y) };
    const options = {
      width: figure.clientWidth,
      height: CHART_HEIGHT,
      scales: { x: { time: false } },
      axes: [{ ...axis, size: 28, values: compact }, { ...axis, size: 52, values: compact }],
      series: [{ label: "step" }, ...lines.map(({ values, ...look }) => ({ ...look, ...common }))],
      cursor: { y: false, drag: { setScale: false, dist: 6 } },
      hooks: { setSelect: [(chart) => this.pickRange(chart, lines)] },
    };
    const chart = new uPlot(options, [steps, ...lines.map((line) => line.values)], figure);
    chart.over.onclick = (event) => this.pickPoint(chart, lines, event);
    return chart;
  }

  pickRange(chart, lines) {
    const { left, width } = chart.select;
    if (width > 0) this.onPick(lines[0].label, ...[left, left + width].map((x) => Math.round(chart.posToVal(x, "x"))));
  }

  // A point of training is the mean of the episodes since the point before it.
  pickPoint(chart, lines, event) {
    const box = chart.over.getBoundingClientRect();
    const points = lines.flatMap(({ label, values }) => {
      const rows = [...values.keys()].filter((row) => values[row] !== null);
      return rows.map((row, place) => {
        const last = this.overview.steps[row];
        const across = chart.valToPos(last, "x") - (event.clientX - box.left);
        const down = chart.valToPos(values[row], "y") - (event.clientY - box.top);
        const first = label === "evaluation" ? last : place ? this.overview.steps[rows[place - 1]] + 1 : 0;
        return { label, first, last, distance: Math.hypot(across, down) };
      });
    });
    const [nearest] = points.sort((a, b) => a.distance - b.distance);
    if (nearest) this.onPick(nearest.label, nearest.first, nearest.last);
  }
}
