// The table of episodes. The server sorts and filters them, and sends one page.
"use strict";

const MOST_AGENT_COLUMNS = 3; // with more agents, one column shows whichever is chosen

class Episodes {
  // `onChange` is given changes to the view. `onPlay` is given an episode, and whether it goes beside the first.
  constructor(root, onChange, onPlay) {
    this.root = root;
    this.onChange = onChange;
    this.onPlay = onPlay;
    this.agent = null;
    this.part = "sum";
  }

  // `view` has the kind, the sorting, the filters and the first row. `playing` are the episodes in the player.
  show(page, view, playing) {
    const again = () => this.show(page, view, playing);
    const agents = page.columns.filter((name) => name.startsWith("agent/"));
    const infos = page.columns.filter((name) => name.startsWith(`${this.part}/`));
    const hasMany = agents.length > MOST_AGENT_COLUMNS;
    if (!agents.includes(this.agent)) this.agent = agents[0];
    const byAgent = hasMany ? [this.agent] : agents.length > 1 ? agents : [];
    const envs = page.words.env.length > 1 ? ["env"] : [];
    const columns = ["episode", "step", "return", "length", "end", ...envs, ...infos, ...byAgent];

    const tabs = ["training", "evaluation"].map((kind) =>
      element(kind === view.kind ? "button.chosen" : "button", { onclick: () => this.onChange({ kind }) }, kind),
    );
    const choose = (property) => (value) => {
      this[property] = value;
      again();
    };
    const bar = element(
      ".heading",
      element(".tabs", tabs),
      element("span.facts", `${number(page.matching)} of ${number(page.total)} episodes`),
      element(
        ".tools",
        Object.keys(view.filters).length > 0 && element("button", { onclick: () => this.onChange({ filters: {} }) }, "Clear filters"),
        hasMany && menu("Agent", agents.map((name) => [name, labelOf(name)]), this.agent, choose("agent")),
        infos.length > 0 && menu("Info", [["sum", "info: sums"], ["final", "info: final values"]], this.part, choose("part")),
      ),
    );
    const head = element(
      "thead",
      element("tr", columns.map((name) => this.heading(name, view, page)), element("th")),
      element("tr.filters", columns.map((name) => element("td", this.filter(name, view, page))), element("td")),
    );
    const body = element("tbody", page.rows.map((row) => this.row(row, columns, view, playing)));

    const focused = this.root.contains(document.activeElement) && document.activeElement.ariaLabel;
    fill(this.root, bar, notices(page.problems), element(".scrolling", element("table", head, body)), this.pager(page, view));
    [...this.root.querySelectorAll("input")].find((input) => input.ariaLabel === focused)?.focus();
  }

  heading(name, view, page) {
    const isSorted = view.sort === name;
    const order = isSorted && view.order === "ascending" ? "descending" : "ascending";
    const arrow = isSorted ? (view.order === "ascending" ? " ↑" : " ↓") : "";
    const button = element("button", { onclick: () => this.onChange({ sort: name, order }) }, labelOf(name), arrow);
    return element(name in page.words ? "th" : "th.number", { ariaSort: isSorted ? view.order : null }, button);
  }

  filter(name, view, page) {
    const { [name]: wanted, ...others } = view.filters;
    const set = (value) => this.onChange({ filters: value ? { ...others, [name]: value } : others });
    if (name in page.words) return menu(name, [["", "any"], ...page.words[name]], wanted, set);
    const inputs = ["least", "most"].map((end, side) =>
      element("input", { inputMode: "decimal", placeholder: end, ariaLabel: `${end} ${labelOf(name)}`, value: wanted?.[side] ?? "" }),
    );
    for (const input of inputs) {
      input.onchange = () => {
        const ends = inputs.map(({ value }) => parseFloat(value.replaceAll(",", "")));
        set(ends.some(Number.isFinite) && ends);
      };
    }
    return inputs;
  }

  row(row, columns, view, playing) {
    const episode = (view.kind === "evaluation" ? "eval-" : "") + row.episode;
    const cells = columns.map((name) => {
      if (name === "episode") return element("td.number", element("button.link", episode));
      if (name === "step" && row.closing) return element("td.number", "closing");
      return typeof row[name] === "string" ? element("td", row[name]) : element("td.number", number(row[name]));
    });
    const beside = element("button.beside", { title: "Play it beside the first" }, "beside");
    const onclick = (event) => this.onPlay(episode, event.target === beside);
    const last = element("td", row.is_recorded ? playing.length > 0 && beside : element("small", "not recorded"));
    return element(playing.includes(`${view.run}/${episode}`) ? "tr.shown" : "tr", { onclick }, cells, last);
  }

  pager(page, view) {
    const turn = (label, first) =>
      element("button", { disabled: first <= -page.size || first >= page.matching, onclick: () => this.onChange({ first: Math.max(first, 0) }) }, label);
    const rows = `${number(view.first + 1)} to ${number(view.first + page.rows.length)}`;
    return page.matching > page.size && element(".pager", turn("Previous", view.first - page.size), rows, turn("Next", view.first + page.size));
  }
}

function labelOf(column) {
  return column.slice(column.indexOf("/") + 1);
}
