// What stands beside a frame: each agent's action and reward, and the rounds in which it came to that action.
"use strict";

const VOTES = { accepts: "accepts", refuses: "refuses", forbidden: "cannot do that", lost: "is out of touch" };
const MOST_NAMES = 6; // of those that an agent heard in one round

function nameTag(agent) {
  return element("span.name", element("i", { style: { background: agent.colour } }), agent.name);
}

// A click on a row shows or hides that agent's rounds.
function agentTable(agents, scene, shown, onToggle) {
  const rows = agents.map((agent, seat) => {
    const own = scene.agents?.[seat];
    const doing = own ? ("action" in own ? inWords(own.action) : "waits") : scene.agents ? "absent" : "";
    return element(
      shown.has(seat) ? "tr.shown" : "tr",
      { onpointerdown: () => onToggle(seat) },
      element("td", nameTag(agent), own?.end && element("span.chip.bad", own.end)),
      element("td.values", doing),
      element(own?.reward < 0 ? "td.number.loss" : "td.number", number(own?.reward)),
      element("td.number", number(own?.return)),
    );
  });
  const headings = [element("th", "agent"), element("th", "action")];
  headings.push(element("th.number", "reward"), element("th.number", "return"));
  return element("table", element("thead", element("tr", headings)), element("tbody", rows));
}

function agentCard(agent, own) {
  const talk = own.talk;
  return element(
    ".card",
    nameTag(agent),
    own.observation && element("p.values", element("small", "saw "), inWords(own.observation)),
    talk && element("table.rounds", talk.proposals.map((_, round) => roundRow(agent, talk, round))),
    talk && "granted" in talk && element("p.claims", claimInWords(talk)),
    own.claimed?.length > 0 && element("p.values", element("small", "claimed "), inWords(own.claimed)),
    talk && "deal" in talk && dealInWords(agent, talk.deal),
    infoList(own.info),
  );
}

function roundRow(agent, talk, round) {
  const isLast = round === talk.proposals.length - 1;
  const label = element("th", isLast ? "commits" : `round ${round + 1}`);
  const proposal = element("td", bars(talk.proposals[round], agent.continuous));
  if (isLast) return element("tr", label, proposal);
  const message = talk.sent[round] ? cells(talk.messages[round]) : element("small", "silent");
  const news = [names("heard", talk.heard[round], "good"), names("lost", talk.lost[round], "bad")];
  return element("tr", label, proposal, element("td", message), element("td", news));
}

// The first so many are values from -1 to 1, and the rest are the chances of choices.
function bars(values, continuous) {
  const highest = Math.max(...values.slice(continuous));
  const each = values.map((value, entry) => {
    const isChance = entry >= continuous;
    const height = (isChance ? 100 : 50) * Math.abs(value);
    const bottom = isChance ? 0 : 50 + 50 * Math.min(value, 0);
    const title = isChance ? `choice ${entry - continuous}: ${Math.round(100 * value)}%` : `value ${entry}: ${inWords(value)}`;
    const kind = isChance ? (value === highest ? "b.likeliest" : "b") : value < 0 ? "b.low" : "b.high";
    return element("span", { title }, element(kind, { style: { height: `${height}%`, bottom: `${bottom}%` } }));
  });
  return element("span.bars", each);
}

function cells(values) {
  const each = values.map((value) => element(value < 0 ? "b.low" : "b.high", { style: { opacity: 0.15 + Math.abs(value) } }));
  return element("span.cells", { title: `message: ${inWords(values)}` }, each);
}

function names(verb, agents, mood) {
  const listed = agents.length > MOST_NAMES ? `${agents.length} agents` : agents.join(", ");
  return agents.length > 0 && element(`span.chip.${mood}`, { title: agents.join(", ") }, `${verb} ${listed}`);
}

function claimInWords(talk) {
  const outcome = `Liked option ${talk.proposed}, asked for ${talk.asked_for}, and was granted ${talk.granted}. `;
  return [outcome, talk.yielded_to && element("span.chip.bad", `yielded to ${talk.yielded_to}`)];
}

function dealInWords(agent, deal) {
  if (!deal) return element("p.deal", "No party to a deal.");
  const whose = deal.chair === agent.name ? "Its own terms" : `Terms from ${deal.chair}`;
  const payment = deal.payment ? `, and ${deal.payment > 0 ? "receive" : "pay"} ${inWords(Math.abs(deal.payment))}` : "";
  const terms = `${whose}: play ${inWords(deal.action)}${payment}. It ${VOTES[deal.vote]}. `;
  return element("p.deal", terms, element(deal.binds ? "span.chip.good" : "span.chip.bad", deal.binds ? "agreed" : "no deal"));
}

function infoList(info = {}) {
  const pairs = Object.entries(info).map(([name, value]) => element("span", element("small", `${name} `), value));
  return pairs.length > 0 && element("p.info", pairs);
}
